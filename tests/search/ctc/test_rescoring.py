import itertools
import math
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fltop
from problems import SEARCHES, TOKENS, WordProblem
from reference import collapse_alignment, make_peaked_emissions


def compute_acoustic_scores(emissions, blank, separator, sil_score):
    """Return each token sequence's emission sum along its best alignment, given `sil_score`."""
    best, frames = defaultdict(lambda: (-math.inf, 0)), emissions.tolist()
    for alignment in itertools.product(range(emissions.shape[1]), repeat=len(frames)):
        tokens = collapse_alignment(alignment, blank)
        score = sum(map(list.__getitem__, frames, alignment))
        best[tokens] = max(best[tokens], (score + sil_score * alignment.count(separator), score))
    return {tokens: score for tokens, (_, score) in best.items()}


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("tokens", TOKENS)
@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**32), has_hotwords=st.booleans(), sil_score=st.sampled_from([0, -2, 3])
)
def test_acoustic_and_lm_scores_match_reference(
    scratch_directory, tokens, search, seed, has_hotwords, sil_score
):
    problem = WordProblem(seed, tokens, search, scratch_directory, has_hotwords=has_hotwords)
    emissions, names = problem.make_emissions(5 if tokens == "letters" else 4), problem.names
    separator = names.index("|") if "|" in names else None
    expected = compute_acoustic_scores(emissions, names.index("-"), separator, sil_score)
    stream = problem.make_exhaustive_decoder(nbest=5, sil_score=sil_score).stream()
    stream.feed(emissions)
    offline = problem.make_exhaustive_decoder(sil_score=sil_score).decode(emissions)
    for actual in stream.finish() + offline:
        assert actual.acoustic_score == pytest.approx(expected[tuple(actual.tokens)], abs=1e-3)
        lm_score = 0 if search == "no LM" else problem.lm(actual.text.split())
        assert actual.lm_score == pytest.approx(lm_score, abs=1e-3)


def test_lm_score_comes_from_callback_lm():
    class CountingLM:
        def start(self, start_with_nothing):
            return 0

        def score(self, state, index):
            return state + 1, -0.1 * (state + 1)

        def finish(self, state):
            return state, -0.05

    names = ["-", "a", "b"]
    [best] = fltop.Decoder(names, CountingLM(), lm_weight=2).decode(
        make_peaked_emissions(names, "a b a")
    )
    assert (best.lm_score, best.acoustic_score) == pytest.approx((-0.65, 3 * np.log(0.97)))
