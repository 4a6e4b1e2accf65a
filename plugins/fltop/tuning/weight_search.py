"""The search for the LM weight, the word score and the unknown-word score, for any decoder.

A dev set's WER is piecewise constant in the weights, and its minimum is partly noise. So a pattern
search only samples the region around the minimum. The optimum is estimated as the mean, over
bootstrap resamples of the utterances, of each resample's best point. Each such point is also scored
on the utterances that its resample omits. The estimate is shrunk towards the initial weights by the
confidence level at which this out-of-bag gain is significant.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from fltop.evaluation.bootstrap import (
    compute_bootstrap_sums,
    compute_out_of_bag_means,
    count_errors_per_utterance,
)
from fltop.options import LM_WEIGHT, MAX_WEIGHT, WORD_SCORE
from fltop.runtime.validation import check_number
from fltop.search.ctc.model import UNKNOWN_WORD_LOG10, WEIGHT_NAMES

DecodeFunction = Callable[..., Sequence[str] | Sequence[int] | np.ndarray]
# The arguments of a DecodeFunction: lm_weight, word_score and, only if it is varied, unk_score.
WeightTuple = tuple[float, ...]
# Steps from the initial weights, in the order of WEIGHT_NAMES.
_Point = tuple[int, ...]

_LM_WEIGHT_STEP = 2**0.25  # A factor.
_WORD_SCORE_STEP = 0.5
_UNKNOWN_LOG10_STEP = 0.5  # In LM scores, so that unk_score follows the other two weights.
_MAX_STEPS = 20, 40, 20
# Wide enough to escape a plateau.
_INITIAL_POINTS = list(product((-8, -4, 0, 4, 8), (-4, 0, 4), (0,)))
_STRIDES = 4, 2, 1
# Diagonals are included because a higher word score offsets a higher LM weight.
_DIRECTIONS = np.array([*product((-1, 0, 1), (-1, 0, 1), (0,)), (0, 0, -1), (0, 0, 1)])
# In errors per squared step. It keeps the search from drifting along a plateau.
_L2_PENALTY = 1 / 256
_MIN_CONFIDENCE = 0.95  # At which the minimum replaces a worse estimate.
_MIN_VARIANCE = 1  # Of a gain in errors. A few utterances can have equal gains by chance.


@dataclass(frozen=True, eq=False)
class Weights:
    """The weights that `search_weights` selected, and the errors at all that it evaluated.

    Example:
        decoder.with_options(lm_weight=weights.lm_weight, word_score=weights.word_score)
    """

    initial: WeightTuple
    selected: WeightTuple
    errors_by_weights: dict[WeightTuple, np.ndarray]  # Each array has one count per utterance.

    @property
    def lm_weight(self) -> float:
        return self.selected[0]

    @property
    def word_score(self) -> float:
        return self.selected[1]

    @property
    def errors(self) -> np.ndarray:
        return self.errors_by_weights[self.selected]

    @property
    def best(self) -> WeightTuple:
        """The evaluated weights with the fewest errors. `selected` wins a tie."""
        candidates = self.selected, *self.errors_by_weights
        return min(candidates, key=lambda weights: self.errors_by_weights[weights].sum())


def name_weights(weights: WeightTuple) -> dict[str, float]:
    """Return `weights` as keyword arguments of `Decoder`."""
    return dict(zip(WEIGHT_NAMES, weights, strict=False))


def search_weights(
    decode: DecodeFunction,
    references: Sequence[str] | None = None,
    *,
    lm_weight: float = LM_WEIGHT,
    word_score: float = WORD_SCORE,
    vary: Iterable[str] = ("lm_weight", "word_score"),
) -> Weights:
    """Find the weights at which `decode(lm_weight, word_score)` should make the fewest errors.

    Args:
        decode: returns one transcript, or one error count, per utterance.
        references: the reference transcripts. Required if `decode` returns transcripts.
        lm_weight, word_score: the initial weights, towards which the result is shrunk.
        vary: the names of the weights that the search may change. With "unk_score", `decode` gets
            that as a third argument, starting from the default of an open vocabulary.

    Example:
        weights = search_weights(transcribe_dev_set, references)
    """
    names = {vary} if isinstance(vary, str) else set(vary)
    if unknown := names - set(WEIGHT_NAMES):
        raise ValueError(f"vary may name {', '.join(WEIGHT_NAMES)}, not {unknown.pop()!r}")
    check_number("word_score", word_score, -MAX_WEIGHT, MAX_WEIGHT)
    if "lm_weight" in names and not lm_weight > 0:
        raise ValueError(f"lm_weight must be positive to be varied, not {lm_weight}")
    surface = _ErrorSurface(decode, references, (lm_weight, word_score), names)
    minimum = surface.find_minimum(_INITIAL_POINTS)
    for stride in _STRIDES:
        while (neighbor := surface.find_minimum(minimum + stride * _DIRECTIONS)) != minimum:
            minimum = neighbor
    initial, best = surface.get_weights((0, 0, 0)), surface.get_weights(minimum)
    selected = surface.compute_shrunken_optimum()
    # A point between two separate minima can be much worse than either.
    gains = surface.get_errors(selected) - surface.get_errors(best)
    if _compute_confidence(gains) > _MIN_CONFIDENCE:
        selected = best
    return Weights(initial, selected, surface.errors_by_weights)


class _ErrorSurface:
    """The errors per utterance as a memoized function of the weights."""

    def __init__(
        self,
        decode: DecodeFunction,
        references: Sequence[str] | None,
        initial: tuple[float, float],
        varied_names: set[str],
    ) -> None:
        self._decode, self._references, self._initial = decode, references, initial
        self._max_steps = np.multiply(_MAX_STEPS, [name in varied_names for name in WEIGHT_NAMES])
        self._errors_by_point: dict[_Point, np.ndarray] = {}
        self.errors_by_weights: dict[WeightTuple, np.ndarray] = {}

    def find_minimum(self, candidates: Sequence[_Point] | np.ndarray) -> _Point:
        """Evaluate `candidates`, and return the point with the fewest penalized errors so far."""
        for point in np.clip(candidates, -self._max_steps, self._max_steps).tolist():
            self._errors_by_point[tuple(point)] = self.get_errors(self.get_weights(point))
        errors = self._errors_by_point
        return min(errors, key=lambda point: errors[point].sum() + _compute_penalty(point))

    def compute_shrunken_optimum(self) -> WeightTuple:
        """Return the mean of each resample's best point, scaled by the confidence in its gain."""
        points = np.array(list(self._errors_by_point))
        errors = np.array(list(self._errors_by_point.values()), float)
        objectives = compute_bootstrap_sums(errors) + _compute_penalty(points)[:, None]
        best_indices = objectives.argmin(axis=0)
        gains = self._errors_by_point[0, 0, 0] - errors
        confidence = _compute_confidence(compute_out_of_bag_means(gains, best_indices))
        return self.get_weights((confidence * points[best_indices].mean(axis=0)).tolist())

    def get_weights(self, steps: Sequence[float]) -> WeightTuple:
        """Return the rounded weights at `steps` from the initial ones."""
        (lm_weight, word_score), (lm_steps, word_steps, unknown_steps) = self._initial, steps
        if lm_steps:
            lm_weight = float(f"{lm_weight * _LM_WEIGHT_STEP**lm_steps:.3g}")
        if word_steps:  # Adding 0.0 turns -0.0 into 0.0.
            word_score = round(word_score + _WORD_SCORE_STEP * word_steps, 2) + 0.0
        if not self._max_steps[-1]:
            return lm_weight, word_score
        unknown_log10 = UNKNOWN_WORD_LOG10 + _UNKNOWN_LOG10_STEP * unknown_steps
        return lm_weight, word_score, round(word_score + lm_weight * unknown_log10, 2) + 0.0

    def get_errors(self, weights: WeightTuple) -> np.ndarray:
        if weights not in self.errors_by_weights:
            self.errors_by_weights[weights] = self._count_errors(self._decode(*weights))
        return self.errors_by_weights[weights]

    def _count_errors(self, results: Sequence[str] | Sequence[int] | np.ndarray) -> np.ndarray:
        is_list = isinstance(results, Sequence | np.ndarray) and not isinstance(results, str)
        if not (is_list and len(results)):
            raise ValueError("decode must return a list with one result for each utterance")
        if texts := [result for result in results if isinstance(result, str)]:
            if self._references is None:
                raise ValueError("decode returned transcripts, so pass references")
            return count_errors_per_utterance(self._references, texts)
        errors = np.array(results)
        if errors.ndim != 1 or errors.dtype.kind not in "iuf" or not np.isfinite(errors).all():
            raise ValueError("decode must return a transcript or an error count for each utterance")
        if len(errors) != (count := len(next(iter(self.errors_by_weights.values()), errors))):
            raise ValueError(f"decode must return {count} results each time, not {len(errors)}")
        return errors.astype(np.int64 if errors.dtype.kind == "u" else errors.dtype)


def _compute_penalty(points: _Point | np.ndarray) -> np.ndarray:
    """Return the L2 penalty, in errors, of one point or of (K, 3) `points`."""
    return _L2_PENALTY * np.square(points).sum(axis=-1)


def _compute_confidence(gains: np.ndarray) -> float:
    """Return the two-sided confidence level at which the utterances' `gains` sum to more than 0."""
    if len(gains) < 2:
        return 0.0
    variance = len(gains) * gains.var(ddof=1) + _MIN_VARIANCE
    return math.erf(max(gains.sum(), 0) / math.sqrt(2 * variance))
