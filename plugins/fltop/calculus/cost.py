"""The cost of a vocabulary size, its fitted minimum, and the choice of a size.

    paper 1:  C = a1·n                     + a2·(Δ - 1) + a3·(Θ/w_u - 1)
    paper 2:  C = a1·(n - c_u)/(w_u - c_u) + a2·Δ/f_c   + a3·Θ/c

The corpus has w_u distinct words and c characters, of which c_u are distinct. The most frequent
character occurs f_c times.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.optimize

from fltop.calculus.corpus import Corpus
from fltop.calculus.curve import MAX_UNALIGNABLE_FRACTION, MIN_NUM_SIZES, Curve, Fit

SCALINGS = ("paper1", "paper2")
COST_TOLERANCE = 0.02  # Relative to the lowest measured cost.

_WINDOW_RATIO = 3  # The default fit covers n / 3 to 3 * n, where n is the measured minimum.
_NUM_ROOT_BRACKETS = 64

Basis = Literal["stationary point", "measured minimum", "edge", "alignment"]


class CostTerms(NamedTuple):
    size: float
    delta: float
    theta: float


@dataclass(frozen=True)
class Cost:
    """The weighted sum of the size n, the imbalance Δ and the number of tokens Θ.

    Each term is `weight * (value - offset) / scale`. Build one with `Cost.from_corpus`.

    Args:
        scaling: "paper1" or "paper2", the paper that defines the offsets and scales.
        weights: the weight of each term.
        offsets: the offset of each term.
        scales: the scale of each term.

    Example:
        cost = Cost.from_corpus(corpus, "paper1", weights=(1, 1, 2))
        print(cost.evaluate_curve(BpeSweep(corpus).curve))
    """

    scaling: str
    weights: CostTerms
    offsets: CostTerms
    scales: CostTerms

    @classmethod
    def from_corpus(
        cls, corpus: Corpus, scaling: str = "paper1", weights: Sequence[float] = (1, 1, 1)
    ) -> "Cost":
        """Compute the offsets and scales for a corpus.

        Args:
            corpus: the counted transcripts.
            scaling: "paper1" or "paper2".
            weights: the weights of n, Δ and Θ. Only their ratios matter.
        """
        if len(weights) != 3 or min(weights) < 0 or not 0 < sum(weights) < math.inf:
            raise ValueError(f"weights must be three numbers, >= 0 and not all 0, not {weights}")
        w_u, c_u = corpus.num_distinct_words, len(corpus.character_counts)
        if scaling == "paper1":
            offsets, scales = CostTerms(0, 1, w_u), CostTerms(1, 1, w_u)
        elif scaling == "paper2":
            f_c = max(corpus.character_counts.values())
            offsets, scales = CostTerms(c_u, 0, 0), CostTerms(w_u - c_u, f_c, corpus.num_characters)
        else:
            raise ValueError(f"the scaling must be {' or '.join(SCALINGS)}, not {scaling!r}")
        return cls(scaling, CostTerms(*(w / sum(weights) for w in weights)), offsets, scales)

    def __call__(self, n: Any, delta: Any, theta: Any) -> Any:
        offsets = self.offsets
        return self.combine_terms(n - offsets.size, delta - offsets.delta, theta - offsets.theta)

    def combine_terms(self, n: Any, delta: Any, theta: Any) -> Any:
        """Return C without its offsets. C is linear, so this also combines derivatives."""
        terms = zip(self.weights, self.scales, (n, delta, theta), strict=True)
        return sum(weight / scale * value for weight, scale, value in terms)

    def evaluate_curve(self, curve: Curve) -> np.ndarray:
        return np.asarray(self(curve.sizes, curve.delta, curve.theta))


@dataclass(frozen=True)
class Solution:
    """The cost as a smooth function of the size. `solve` returns one.

    Args:
        cost: the cost that was fitted.
        form: "poly-exp" or "quadratic"; see `Fit`.
        window: the first and last size that was fitted.
        delta: the fit of the imbalance.
        theta: the fit of the number of tokens.

    Example:
        solution = solve(BpeSweep(corpus).curve, Cost.from_corpus(corpus))
        print(solution.find_optimum(), solution(300))
    """

    cost: Cost
    form: str
    window: tuple[int, int]
    delta: Fit
    theta: Fit

    def __call__(self, n: Any) -> Any:
        return self.cost(n, self.delta(n), self.theta(n))

    def compute_slope(self, n: Any) -> Any:
        return self.cost.combine_terms(1, self.delta.compute_slope(n), self.theta.compute_slope(n))

    def compute_curvature(self, n: Any) -> Any:
        return self.cost.combine_terms(
            0, self.delta.compute_curvature(n), self.theta.compute_curvature(n)
        )

    def find_roots(self) -> list[float]:
        """Return every root of dC/dn in the window. Bracketing keeps the solver inside it."""
        grid = np.geomspace(*self.window, _NUM_ROOT_BRACKETS + 1)
        crossings = np.flatnonzero(np.diff(self.compute_slope(grid) > 0))
        return [scipy.optimize.brentq(self.compute_slope, grid[i], grid[i + 1]) for i in crossings]

    def find_optimum(self) -> float | None:
        """Return n*, the lowest local minimum in the window, or None if there is none."""
        minima = (n for n in self.find_roots() if self.compute_curvature(n) > 0)
        return min(minima, key=self, default=None)


def solve(
    curve: Curve, cost: Cost, form: str = "poly-exp", window: tuple[int, int] | None = None
) -> Solution:
    """Fit smooth functions to the imbalance and the number of tokens, and so to the cost.

    Args:
        curve: the measurements.
        cost: the cost that combines them.
        form: "poly-exp" or "quadratic"; see `Fit`.
        window: the first and last size to fit. By default it extends from a third of the size with
            the lowest cost to three times that size.

    Example:
        print(solve(BpeSweep(corpus).curve, Cost.from_corpus(corpus)).find_optimum())
    """
    if window is None:
        best_size = curve.sizes[np.argmin(cost.evaluate_curve(curve))]
        distances = np.abs(np.log(curve.sizes / best_size))
        min_radius = np.sort(distances)[:MIN_NUM_SIZES][-1]  # A sparse curve needs a wider window.
        in_window = distances <= max(math.log(_WINDOW_RATIO), min_radius)
    else:
        in_window = (window[0] <= curve.sizes) & (curve.sizes <= window[1])
    sizes = curve.sizes[in_window]
    fits = [Fit.from_points(sizes, y[in_window], form) for y in (curve.delta, curve.theta)]
    return Solution(cost, form, (int(sizes[0]), int(sizes[-1])), *fits)


@dataclass(frozen=True)
class Choice:
    """A vocabulary size, and the reason for it. `choose` returns one.

    Args:
        size: the selected size.
        basis: the rule that selected it. "stationary point" is the minimum of the fitted cost, and
            "measured minimum" that of the measured cost. "edge" is the first or last size of the
            range. "alignment" is the size with the lowest cost among those that CTC can align.
        reason: the same, as a phrase for the user.
        solution: the fitted cost.
        measured_minimum: the size with the lowest measured cost, alignable or not.
        band: the first and last size whose cost is within 2% of that lowest cost.

    Example:
        choice = recommend("data/train/text").choice
        print(choice.size, choice.reason, choice.band)
    """

    size: int
    basis: Basis
    reason: str
    solution: Solution
    measured_minimum: int
    band: tuple[int, int]


def choose(curve: Curve, solution: Solution) -> Choice:
    """Select the fitted minimum if its measured cost is within 2% of the lowest, else the lowest.

    If CTC cannot align more than 0.1% of the utterances at that size, select the size with the
    lowest cost at which it can. If there is none, raise ValueError.

    Args:
        curve: the measurements.
        solution: the cost as `solve` fitted it to them.

    Example:
        curve = BpeSweep(corpus).curve
        print(choose(curve, solve(curve, Cost.from_corpus(corpus))).size)
    """
    costs = solution.cost.evaluate_curve(curve)
    best_index = int(np.argmin(costs))
    max_cost = costs[best_index] + COST_TOLERANCE * abs(costs[best_index])
    index, basis, reason = _choose_by_cost(curve, solution, best_index, costs <= max_cost)
    if curve.unalignable is not None and not curve.is_alignable[index]:
        alignable_index = curve.find_best_alignable_index(costs)
        if alignable_index is None:
            raise ValueError(
                f"no size up to {curve.sizes[-1]} can align {1 - MAX_UNALIGNABLE_FRACTION:.1%} of "
                f"the utterances (at best {curve.unalignable.min():.2%} are unalignable); raise "
                "the frame rate or the largest size, or remove utterances that are too short for "
                "their text"
            )
        reason = (
            f"the cheapest size that loses at most {MAX_UNALIGNABLE_FRACTION:.1%} of the "
            f"utterances; CTC could not align {curve.unalignable[index]:.2%} of them at "
            f"{curve.sizes[index]}"
        )
        index, basis = alignable_index, "alignment"
    all_sizes = np.arange(curve.sizes[0], curve.sizes[-1] + 1)
    band = all_sizes[np.interp(all_sizes, curve.sizes, costs) <= max_cost].tolist()
    size, measured_minimum = curve.sizes[[index, best_index]].tolist()
    return Choice(size, basis, reason, solution, measured_minimum, (band[0], band[-1]))


def _choose_by_cost(
    curve: Curve, solution: Solution, best_index: int, in_band: np.ndarray
) -> tuple[int, Basis, str]:
    """Return an index into `curve.sizes`, its basis and its reason, ignoring CTC alignment."""
    if best_index in (0, len(curve.sizes) - 1):
        edge = "smallest size there is" if best_index == 0 else "largest size measured"
        return best_index, "edge", f"an edge of the range, not an optimum: the {edge} costs least"
    optimum = solution.find_optimum()
    if optimum is None:
        detail = "through the costs has no minimum between {} and {}".format(*solution.window)
    elif curve.sizes[index := curve.find_nearest_index(optimum)] != round(optimum):
        detail = f"through the costs is lowest at {optimum:.0f}, which was not measured"
    elif not in_band[index]:
        detail = f"is lowest at {optimum:.0f}, which costs over {COST_TOLERANCE:.0%} more"
    else:
        return index, "stationary point", "a smooth curve through the costs is lowest there"
    reason = f"the size with the lowest measured cost; a smooth curve {detail}"
    return best_index, "measured minimum", reason


@dataclass(frozen=True)
class Spread:
    """The sensitivity of the fitted minimum to the cost's weights. `spread` returns one.

    Args:
        draws: the number of random weight vectors.
        seed: the seed of those vectors.
        optima: the fitted minimum n*, for each vector that has one.

    Example:
        low, median, high = recommend("data/train/text").spread.percentiles.values()
    """

    draws: int
    seed: int
    optima: np.ndarray

    @property
    def edge_fraction(self) -> float:
        """The fraction of the draws that have no fitted minimum."""
        return 1 - len(self.optima) / self.draws

    @property
    def percentiles(self) -> dict[int, int]:
        """The 5th, 50th and 95th percentile of `optima`, or nothing if it is empty."""
        levels = (5, 50, 95) if len(self.optima) else ()
        return {level: round(float(np.percentile(self.optima, level))) for level in levels}


def spread(
    curve: Curve,
    cost: Cost,
    form: str = "poly-exp",
    window: tuple[int, int] | None = None,
    *,
    draws: int = 500,
    seed: int = 0,
) -> Spread:
    """Call `solve` with weights that are drawn uniformly from the simplex.

    Args:
        curve: the measurements.
        cost: the cost whose weights are replaced.
        form: as in `solve`.
        window: as in `solve`.
        draws: the number of random weight vectors.
        seed: the seed of those vectors.

    Example:
        print(spread(BpeSweep(corpus).curve, Cost.from_corpus(corpus), draws=100).percentiles)
    """
    if draws < 1 or seed < 0:
        raise ValueError(f"draws must be at least 1 and the seed at least 0, not {draws}, {seed}")
    optima = (
        solve(curve, replace(cost, weights=CostTerms(*weights)), form, window).find_optimum()
        for weights in np.random.default_rng(seed).dirichlet(np.ones(3), draws).tolist()
    )
    return Spread(draws, seed, np.array([n for n in optima if n is not None]))
