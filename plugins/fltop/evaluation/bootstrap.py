"""Paired bootstrap over utterances, for the confidence interval of a WER difference."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fltop.evaluation.wer import count_utterance_errors, separate_unspaced_characters

RESAMPLE_COUNT = 2000
MIN_UTTERANCES = 20  # With fewer, the bootstrap underestimates the interval's width.


class Interval(NamedTuple):
    """A WER difference `value` and its 95% confidence interval [`low`, `high`], in points.

    Example:
        is_significant = compute_paired_interval(errors, baseline_errors, word_counts).high < 0
    """

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:+.2f} [{self.low:+.2f}, {self.high:+.2f}]"


def count_errors_per_utterance(references: Sequence[str], hypotheses: Sequence[str]) -> np.ndarray:
    """Count the word errors of each of `hypotheses` against `references`, ignoring letter case.

    In an unspaced script, each character counts as a word.

    Example:
        count_errors_per_utterance(["a b", "c"], ["a", "C"])  # array([1, 0])
    """
    if len(references) != len(hypotheses):
        raise ValueError(f"got {len(hypotheses)} hypotheses for {len(references)} references")
    return np.array(
        [
            count_utterance_errors(*map(separate_unspaced_characters, pair)).errors
            for pair in zip(references, hypotheses, strict=True)
        ]
    )


def compute_bootstrap_sums(rows: np.ndarray) -> np.ndarray:
    """Sum (K, utterances) `rows` over each resample, to (K, RESAMPLE_COUNT). The seed is fixed."""
    return np.column_stack([rows @ counts for counts in _draw_resample_counts(rows.shape[1])])


def compute_out_of_bag_means(rows: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    """Return each utterance's mean value over the resamples that omit it, or 0 if none does.

    Args:
        rows: (K, utterances) values.
        row_indices: (RESAMPLE_COUNT,) the row that each resample of `compute_bootstrap_sums` uses.
    """
    is_omitted = np.array(_draw_resample_counts(rows.shape[1])) == 0
    sums = sum(row * is_omitted[row_indices == index].sum(axis=0) for index, row in enumerate(rows))
    return sums / np.maximum(is_omitted.sum(axis=0), 1)


@lru_cache(maxsize=1)
def _draw_resample_counts(utterance_count: int) -> list[np.ndarray]:
    """Return, for each resample, the number of times that each utterance was drawn."""
    rng = np.random.default_rng(0)
    draws = (rng.integers(utterance_count, size=utterance_count) for _ in range(RESAMPLE_COUNT))
    return [np.bincount(draw, minlength=utterance_count).astype(np.uint8) for draw in draws]


def compute_paired_interval(
    errors: np.ndarray, baseline_errors: np.ndarray, word_counts: np.ndarray
) -> Interval:
    """Return the WER of one system minus the WER of a baseline.

    Args:
        errors, baseline_errors: the two systems' word errors per utterance.
        word_counts: the number of words in each reference.

    Example:
        print(compute_paired_interval(errors, baseline_errors, word_counts))  # -0.31 [-0.52, -0.09]
    """
    differences = np.subtract(errors, baseline_errors)
    difference_sums, word_sums = compute_bootstrap_sums(np.array([differences, word_counts], float))
    low, high = np.percentile(100 * difference_sums / np.maximum(word_sums, 1), [2.5, 97.5])
    return Interval(float(100 * differences.sum() / np.sum(word_counts)), float(low), float(high))
