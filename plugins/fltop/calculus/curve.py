"""The measurements at each vocabulary size, and the smooth functions that are fitted to them.

    quadratic   p2·n² + p1·n + p0
    poly-exp    p2·n² + p1·n + p0 + p3·exp(1/n)

Both forms are linear in their coefficients, so least squares needs no initial value. But exp(1/n)
is nearly the constant 1, and n² is far larger. With s the largest size, the basis
1, n/s, (n/s)², s·expm1(1/n) spans the same functions and is well conditioned.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

DEFAULT_MAX_SIZE = 5_000  # The papers' range.
MAX_SIZE_LIMIT = 50_000
MIN_NUM_SIZES = 6  # Poly-exp has four coefficients, and would interpolate any four points.
MAX_UNALIGNABLE_FRACTION = 0.001

_NUM_COEFFICIENTS = {"quadratic": 3, "poly-exp": 4}


@dataclass(frozen=True)
class Curve:
    """The measurements at each vocabulary size. All arrays have one entry per size.

    Args:
        sizes: the sizes, in ascending order. They include the special symbols.
        delta: the imbalance, which is the mean of the five largest token counts divided by the
            mean of the five smallest non-zero counts.
        theta: the number of tokens that encode the corpus.
        unalignable: the fraction of utterances that CTC cannot align, if there is a frame rate.

    Example:
        curve = BpeSweep(corpus).curve
        print(curve.theta[curve.find_nearest_index(500)])
    """

    sizes: np.ndarray
    delta: np.ndarray
    theta: np.ndarray
    unalignable: np.ndarray | None = None

    @property
    def is_alignable(self) -> np.ndarray:
        if self.unalignable is None:
            return np.ones(len(self.sizes), bool)
        return self.unalignable <= MAX_UNALIGNABLE_FRACTION

    def find_best_alignable_index(self, costs: np.ndarray) -> int | None:
        """Return the index of the alignable size with the lowest of `costs`, if there is one."""
        indices = np.flatnonzero(self.is_alignable)
        return int(indices[np.argmin(costs[indices])]) if len(indices) else None

    def find_nearest_index(self, size: float) -> int:
        return int(np.argmin(np.abs(self.sizes - size)))


def compute_imbalance(token_counts: np.ndarray) -> float:
    """Return Δ: the mean of the 5 largest `token_counts` over that of the 5 smallest above 0."""
    counts = token_counts[token_counts > 0]
    k = min(5, len(counts))
    return float(np.partition(counts, -k)[-k:].sum() / np.partition(counts, k - 1)[:k].sum())


def check_size_range(min_size: int, max_size: int) -> None:
    if not min_size + MIN_NUM_SIZES - 1 <= max_size <= MAX_SIZE_LIMIT:
        raise ValueError(
            f"the largest size must be from {min_size + MIN_NUM_SIZES - 1} to {MAX_SIZE_LIMIT:,}, "
            f"not {max_size}: the alphabet and the special symbols alone take {min_size} pieces"
        )


def get_num_coefficients(form: str) -> int:
    if form not in _NUM_COEFFICIENTS:
        raise ValueError(f"the fit must be {' or '.join(_NUM_COEFFICIENTS)}, not {form!r}")
    return _NUM_COEFFICIENTS[form]


@dataclass(frozen=True)
class Fit:
    """A smooth function of the size n. It and its derivatives accept scalars and arrays.

    Build one with `Fit.from_points`. The form "poly-exp" is p2·n² + p1·n + p0 + p3·exp(1/n), and
    "quadratic" lacks the last term.

    Args:
        coefficients: the coefficients of 1, n/s, (n/s)² and s·expm1(1/n).
        scale: s, the largest size fitted.
        r_squared: the fraction of the values' variance that the fit explains.

    Example:
        fit = Fit.from_points(curve.sizes, curve.theta, "poly-exp")
        print(fit(100), fit.compute_slope(100), fit.r_squared)
    """

    coefficients: tuple[float, ...]
    scale: float
    r_squared: float

    @classmethod
    def from_points(cls, sizes: np.ndarray, values: np.ndarray, form: str = "poly-exp") -> "Fit":
        """Fit `values` at `sizes` by least squares. `form` is "poly-exp" or "quadratic"."""
        num_terms = get_num_coefficients(form)
        if len(sizes) <= num_terms:
            raise ValueError(f"a {form} fit needs at least {num_terms + 1} sizes, not {len(sizes)}")
        scale = float(np.max(sizes))
        x = sizes / scale
        basis = np.column_stack([np.ones_like(x), x, x * x, scale * np.expm1(1 / sizes)])
        coefficients = np.linalg.lstsq(basis[:, :num_terms], values, rcond=None)[0]
        residuals = basis[:, :num_terms] @ coefficients - values
        r_squared = 1 - np.mean(residuals**2) / np.var(values) if np.var(values) else 1
        return cls((*coefficients.tolist(), 0.0)[:4], scale, float(r_squared))

    def __call__(self, n: Any) -> Any:
        (c0, c1, c2, c3), s = self.coefficients, self.scale
        return c0 + c1 * n / s + c2 * (n / s) ** 2 + c3 * s * np.expm1(1 / n)

    def compute_slope(self, n: Any) -> Any:
        (_, c1, c2, c3), s = self.coefficients, self.scale
        return c1 / s + 2 * c2 * n / s**2 - c3 * s * np.exp(1 / n) / n**2

    def compute_curvature(self, n: Any) -> Any:
        (_, _, c2, c3), s = self.coefficients, self.scale
        return 2 * c2 / s**2 + c3 * s * np.exp(1 / n) * (2 + 1 / n) / n**3
