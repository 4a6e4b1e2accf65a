"""N-best lists from the lattice, on problems too long for brute force."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fltop
from fltop.search.ctc import nbest
from problems import SEARCHES, TOKENS, WordProblem
from reference import make_peaked_emissions

SEEDS = st.integers(0, 2**32)
LETTERS = ["-", "|", *"abcdefghijklmnopqrstuvwxyz"]


def find_best_texts(emissions, texts, count):
    """Return scores by text, keeping `count` prefixes for each (last token, ends with space)."""
    beams = {(0, True): {"": 0.0}}
    for frame in emissions.tolist():
        next_beams = {}
        for (last_token, _), prefixes in beams.items():
            for token in (token for token, score in enumerate(frame) if score > -math.inf):
                for prefix, score in prefixes.items():
                    suffix = "" if token == last_token else texts[token]
                    text = (prefix + suffix).lstrip().replace("  ", " ")
                    text_scores = next_beams.setdefault((token, text[-1:] in " "), {})
                    text_scores[text] = max(text_scores.get(text, -math.inf), score + frame[token])
        beams = {
            key: dict(sorted(text_scores.items(), key=lambda item: -item[1])[:count])
            for key, text_scores in next_beams.items()
        }
    final_texts = sorted(
        (s, text.strip()) for text_scores in beams.values() for text, s in text_scores.items()
    )
    return {text: score for score, text in final_texts}


@pytest.mark.parametrize("names", [["-", "|", "a", "b"], ["-", "▁", "▁a", "a", "b", "ab"]])
@settings(max_examples=25)
@given(seed=SEEDS, count=st.sampled_from([3, 40, 200]))
def test_decode_nbest_matches_reference_search(names, seed, count):
    emissions = np.random.default_rng(seed).normal(0, 2, (20, len(names))).astype(np.float32)
    texts = ["", *(name.replace("|", " ").replace("▁", " ") for name in names[1:])]
    expected = find_best_texts(emissions, texts, count)
    options = {"top_n": None, "relative_threshold": 0, "beam_size": 100}
    actual = fltop.Decoder(names, nbest=count, **options).decode(emissions)
    scores = [hypothesis.score for hypothesis in actual]
    assert scores == pytest.approx(sorted(expected.values(), reverse=True)[:count], abs=1e-3)
    assert scores == pytest.approx([expected[hypothesis.text] for hypothesis in actual], abs=1e-3)
    assert len({hypothesis.text for hypothesis in actual}) == count


@pytest.mark.parametrize("search", SEARCHES)
@settings(max_examples=15)
@given(seed=SEEDS, tokens=st.sampled_from(list(TOKENS)))
def test_decode_nbest_is_independent_of_lattice_beam_and_block_size(
    scratch_directory, search, seed, tokens
):
    problem = WordProblem(seed, tokens, search, scratch_directory)
    decoder, emissions = problem.make_decoder(nbest=30), problem.make_emissions(40, std=3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nbest, "_SIDETRACKS_PER_TEXT", 10**9)
        expected = decoder.decode(emissions)
        patch.setattr(nbest, "_SIDETRACKS_PER_TEXT", 2)
        patch.setattr("fltop.alignment.tokens._TOKENS_PER_BLOCK", 50)
        actual = decoder.decode(emissions)
    assert [hypothesis.score for hypothesis in actual] == pytest.approx(
        [hypothesis.score for hypothesis in expected]
    )
    assert actual[::-1] == expected[::-1]


def test_nbest_words_stay_valid_after_later_decode():
    decoder = fltop.Decoder(LETTERS, nbest=5)
    emissions = make_peaked_emissions(LETTERS, "- c a t | s a - t", 0.9)
    expected = [(hypothesis.tokens, hypothesis.words) for hypothesis in decoder.decode(emissions)]
    actual = decoder.decode(emissions)
    decoder.decode(make_peaked_emissions(LETTERS, "d d d - - o g g -", 0.7))
    assert [(hypothesis.tokens, hypothesis.words) for hypothesis in actual] == expected


def test_decode_fills_nbest_list_for_peaked_emissions():
    words = ["".join(letters) for letters in itertools.combinations("abcdefgh", 4)]
    decoder = fltop.Decoder(LETTERS, lexicon=words, nbest=50, relative_threshold=0, top_n=None)
    actual = decoder.decode(make_peaked_emissions(LETTERS, "- a - b - c - d - | -", 0.99999))
    assert actual[0].text == "abcd"
    assert len({hypothesis.text for hypothesis in actual}) == 50


def test_decode_with_max_nbest_has_bounded_peak_memory(data):
    with np.load(data / "wav2vec2/test-other.npz") as archive:
        emissions = np.concatenate([archive[key] for key in list(archive)[:10]])[:3000]
    paths = data / "wav2vec2/tokens.txt", data / "lm/3gram-pruned.arpa.gz"
    decoder = fltop.Decoder(*paths, nbest=10_000)
    decoder.with_options(nbest=2).decode(emissions[:50])
    tracemalloc.start()
    actual = decoder.decode(emissions)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len({hypothesis.text for hypothesis in actual}) == 10_000
    assert peak_bytes < 60e6
    assert [word.text for word in actual[-1].words] == actual[-1].text.split()
