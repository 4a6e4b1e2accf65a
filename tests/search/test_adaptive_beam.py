"""Restoring pruned tokens, and adapting the beam to the uncertainty of the emissions."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fltop
from fltop.pruning.emissions import CudaBatch
from fltop.search import beam
from problems import SEARCHES, TOKENS, WordProblem
from reference import make_peaked_emissions

SEEDS = st.integers(0, 2**32)
LETTERS = ["-", "|", *"abcdefghijklmnopqrstuvwxyz"]


def make_lexicon(*words):
    return {word: [[*word, "|"]] for word in words}


@pytest.mark.parametrize("options", [{}, {"top_n": 1}, {"top_n": 4, "relative_threshold": 0.007}])
def test_decode_restores_tokens_to_replace_out_of_lexicon_word(options):
    emissions = make_peaked_emissions(LETTERS, "t h e | h o u s e | i s |", 0.9999)
    decoder = fltop.Decoder(LETTERS, lexicon=make_lexicon("the", "horse", "is"), **options)
    [actual] = decoder.decode(emissions)
    assert actual.text == "the horse is"
    assert actual.score == pytest.approx(12 * emissions.max() + emissions.min(), abs=1e-3)
    assert [(word.start, word.end) for word in actual.words] == [(0, 3), (4, 9), (10, 12)]
    assert "horse" not in decoder.with_options(strict_pruning=True).decode(emissions)[0].text


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("tokens", TOKENS)
@settings(max_examples=30)
@given(seed=SEEDS)
def test_decode_score_lies_between_strict_pruning_and_no_pruning(
    scratch_directory, tokens, search, seed
):
    problem = WordProblem(seed, tokens, search, scratch_directory)
    emissions, rule = problem.make_emissions(12, std=4), {"top_n": 2, "relative_threshold": 0.1}
    # nbest=2 disables the pruning of dominated candidates.
    strict, adaptive, unpruned = (
        problem.make_exhaustive_decoder(nbest=2, **options).decode(emissions)[0].score
        for options in (rule, rule | {"strict_pruning": False}, {})
    )
    assert strict - 1e-3 <= adaptive <= unpruned + 1e-3


@pytest.mark.parametrize("search", SEARCHES)
@settings(max_examples=15)
@given(seed=SEEDS, tokens=st.sampled_from(list(TOKENS)), has_hotwords=st.booleans())
def test_stream_matches_offline_decode_after_buffer_growth(
    scratch_directory, tokens, search, seed, has_hotwords
):
    problem = WordProblem(seed, tokens, search, scratch_directory, has_hotwords=has_hotwords)
    emissions = problem.make_emissions(80, std=5)
    expected = problem.make_decoder(top_n=2).decode(emissions)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(beam, "_INITIAL_CANDIDATES", 2)
        patch.setattr(beam, "_INITIAL_BACKPOINTERS", 4)
        stream = problem.make_decoder(top_n=2).stream()
        for chunk in np.array_split(emissions, 1 + seed % 40):
            stream.feed(chunk)
        assert stream.finish() == expected


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From NumPy in Triton's interpreter.
def test_decode_restores_the_same_tokens_from_cuda_batch():
    emissions = make_peaked_emissions(LETTERS, "t h e | h o u s e | i s |", 0.9999)
    emissions = np.concatenate([emissions, np.full((2, len(LETTERS)), -100, np.float32)])
    decoder = fltop.Decoder(LETTERS, lexicon=make_lexicon("the", "horse", "is"))
    batch = torch.from_numpy(emissions)[None].to("cuda" if torch.cuda.is_available() else "cpu")
    engine = decoder._engine
    actual = engine.decode_validated_batch(
        CudaBatch(batch, None, len(LETTERS)), 1, engine.results.build_hypotheses
    )
    assert actual == [decoder.decode(emissions[:-2])]


@pytest.mark.parametrize("log_add", [False, True])
def test_decode_treats_frames_of_minus_100_as_padding(log_add):
    emissions = make_peaked_emissions(LETTERS, "t h e | h o r s e")
    padded = np.concatenate([emissions, np.full((30, len(LETTERS)), -100, np.float32)])
    decoder = fltop.Decoder(LETTERS, lexicon=make_lexicon("the", "horse", "a"), log_add=log_add)
    decoder = decoder.with_options(word_score=2)
    assert decoder.decode(padded) == decoder.decode(emissions)


def test_beam_size_grows_with_uncertainty_unless_fixed():
    rng = np.random.default_rng(0)
    words = {"".join(rng.choice(LETTERS[2:], 5)) for _ in range(50_000)}
    decoder = fltop.Decoder(LETTERS, lexicon=make_lexicon(*words))
    uncertain, flat = rng.normal(0, 5, (200, 28)), rng.normal(0, 0.5, (200, 28))
    assert decoder.profile(uncertain).hypotheses.max() > 400
    assert decoder.with_options(beam_size=40).profile(uncertain).hypotheses.max() <= 41
    assert decoder.profile(flat).hypotheses[100:].max() < 40
    peaked_emissions = make_peaked_emissions(
        LETTERS, " | ".join(map(" - ".join, sorted(words)[::2000])), 0.9999
    )
    unlimited = decoder.with_options(beam_threshold=math.inf)
    assert unlimited.profile(peaked_emissions).hypotheses[-1] < 40
