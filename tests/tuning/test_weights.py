import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fltop.tuning import compute_paired_interval, count_errors_per_utterance, search_weights


def make_quadratic_decode(best_weight, best_score):
    """Return a `decode` whose errors are a clipped quadratic with correlated weights."""

    def decode(lm_weight, word_score):
        weight_offset = math.log2(lm_weight / best_weight)
        score_offset = word_score - best_score - 2 * weight_offset
        return [round(min(40 * weight_offset**2 + 5 * score_offset**2, 900))] * 5

    return decode


@settings(max_examples=25)
@given(st.floats(0.1, 10), st.floats(-8, 8))
def test_search_weights_finds_a_quadratic_minimum_in_few_trials(best_weight, best_score):
    weights = search_weights(make_quadratic_decode(best_weight, best_score))
    assert weights.errors.mean() <= 2 and len(weights.errors_by_weights) < 80


def test_search_weights_moves_gradually_from_the_default_as_the_evidence_grows():
    def select_weight(copies):
        def decode(lm_weight, word_score):
            assert word_score == 0.25
            return [abs(math.log2(lm_weight / 4)) / 2] * copies + [1] * 100

        return search_weights(decode, word_score=0.25, vary=["lm_weight"]).lm_weight

    weights = [select_weight(copies) for copies in range(12)]
    assert weights == sorted(weights) and weights[1] == 1 and weights[-1] > 3.8
    assert len({weight for weight in weights if 1 < weight < 3.8}) >= 3


def test_search_weights_varies_unk_score_and_counts_errors_in_transcripts():
    def decode(lm_weight, word_score, unk_score):
        return ["a b" if unk_score < -2 else "a", "", "C"] * 20

    weights = search_weights(decode, ["A B", "", "c"] * 20, vary=["unk_score"])
    assert weights.initial == (1, 0, -1) and weights.selected[:2] == (1, 0)
    assert weights.selected[2] < -2 and not weights.errors.any()


def test_search_weights_discounts_a_minimum_caused_by_one_utterance():
    def decode(lm_weight, word_score):
        slope = np.full(20, 0.15 * abs(math.log2(lm_weight)))
        return slope + (np.arange(20) == 0) * (lm_weight != 2) * 4

    weights = search_weights(decode, lm_weight=0.5, vary=["lm_weight"])
    assert min(
        weights.errors_by_weights, key=lambda pair: weights.errors_by_weights[pair].sum()
    ) == (2, 0)
    assert 1 < weights.lm_weight < 1.8


def test_search_weights_does_not_average_two_separate_minima():
    def decode(lm_weight, word_score):
        return {0.25: [0, 1] * 9, 4: [1, 0] * 9}.get(lm_weight, [9] * 18)

    assert search_weights(decode, vary=["lm_weight"]).lm_weight in (0.25, 4)


def test_search_weights_stops_on_constant_and_on_unbounded_errors():
    weights = search_weights(lambda *_: [7, 7], lm_weight=0.8, word_score=1.0)
    assert (weights.lm_weight, weights.word_score) == (0.8, 1.0)
    assert search_weights(lambda weight, score: [weight - score] * 9).word_score == 20


@pytest.mark.parametrize(
    ("results", "arguments", "message"),
    [
        (["a"], {}, "pass references"),
        (["a"], {"references": ["a", "b"]}, "1 hypotheses for 2"),
        (12.5, {}, "one result for each"),
        ([math.nan], {}, "an error count"),
        ([1], {"lm_weight": 0}, "must be positive to be varied, not 0"),
        ([1], {"vary": ["lm_scale"]}, "not 'lm_scale'"),
    ],
)
def test_search_weights_rejects_invalid_arguments(results, arguments, message):
    with pytest.raises(ValueError, match=message):
        search_weights(lambda *_: results, **arguments)


def test_compute_paired_interval_matches_scipy():
    rng = np.random.default_rng(1)
    word_counts = rng.integers(0, 40, 700)
    baseline = rng.binomial(word_counts, 0.1)
    errors = baseline + rng.binomial(word_counts, 0.01)
    expected = stats.bootstrap(
        (errors - baseline, word_counts),
        lambda differences, word_counts, axis: 100 * differences.sum(axis) / word_counts.sum(axis),
        paired=True,
        method="percentile",
        random_state=rng,
    ).confidence_interval
    assert compute_paired_interval(errors, baseline, word_counts)[1:] == pytest.approx(
        tuple(expected), abs=0.015
    )


def test_count_errors_per_utterance_ignores_letter_case():
    assert count_errors_per_utterance(["a b", "", "C"], ["a", "x y", "c"]).tolist() == [1, 2, 0]
