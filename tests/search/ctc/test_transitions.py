"""Edge cases of CTC, including each one that flashlight gets wrong."""

import math

import numpy as np
import pytest

import fltop
from reference import BackoffLM, make_peaked_emissions

LETTERS = ["-", "|", "a", "b", "c"]
PIECES = ["▁a", "▁b", "c", "d", "<blk>"]


def decode_best(names, lexicon, frame_tokens, peak=0.97, **options):
    lexicon = lexicon and {word: [spelling.split()] for word, spelling in lexicon.items()}
    emissions = make_peaked_emissions(names, frame_tokens, peak)
    return fltop.Decoder(names, lexicon=lexicon, **options).decode(emissions)[0]


def test_decode_allows_last_token_of_word_to_repeat():
    actual = decode_best(LETTERS, {"ab": "a b"}, "a b b b")
    assert (actual.text, actual.score) == ("ab", pytest.approx(4 * math.log(0.97)))


def test_decode_requires_blank_between_equal_tokens():
    lexicon = {"aa": "a a", "a": "a"}
    assert decode_best(LETTERS, lexicon, "a a", word_score=-1).text == "a"
    assert decode_best(LETTERS, lexicon, "a - a", word_score=-1).text == "aa"


def test_decode_allows_last_word_without_separator():
    assert decode_best(LETTERS, {"ab": "a b |", "c": "c |"}, "c | a b").text == "c ab"


def test_decode_survives_one_hot_frames_outside_lexicon():
    actual = decode_best(LETTERS, {"ab": "a b |"}, "b | a b |", peak=1)
    assert actual.text == "ab" and math.isfinite(actual.score)


def test_decode_recovers_after_unfinished_word():
    lexicon = {"acd": "▁a c d", "b": "▁b"}
    actual = decode_best(
        PIECES, lexicon, "▁a c" + " ▁b <blk>" * 5, 0.9999, beam_size=1, beam_threshold=1
    )
    assert actual.text.endswith(" b b b b")


def test_decode_loses_at_most_one_word_after_long_unfinished_word():
    lexicon = {"long": "a b a b a b a b a b a a |", "bb": "b b |"}
    actual = decode_best(LETTERS, lexicon, "a b a b a b a b a b |" + " b - b |" * 9, 0.9999)
    assert actual.text.count("bb") >= 8


def test_decode_selects_best_of_many_homophones(tmp_path):
    words = [f"w{index}" for index in range(2000)]
    lm = BackoffLM(np.random.default_rng(0), words, 1)
    actual = decode_best(
        LETTERS, dict.fromkeys(words, "a |"), "a |", lm=lm.write(tmp_path / "lm.arpa")
    )
    assert lm([actual.text]) == max(lm([word]) for word in words)


def test_decode_does_not_apply_sil_score_to_blank():
    actual = decode_best(LETTERS, None, "a - - b", separator="-", sil_score=-1)
    assert actual.score == pytest.approx(4 * math.log(0.97))


def test_decode_applies_sil_score_to_each_frame():
    actual = decode_best(LETTERS, {"a": "a |"}, "| a | | - |", sil_score=-0.5)
    assert actual.score == pytest.approx(6 * math.log(0.97) - 4 * 0.5)


@pytest.mark.parametrize(
    ("names", "lexicon", "frame_tokens", "text"),
    [
        (LETTERS, {"ab": "a b |"}, "c a c | a b | a | a b c", "<unk> ab <unk> <unk>"),
        (PIECES, {"acd": "▁a c d"}, "▁b c d ▁a c d ▁a c ▁a d c", "<unk> acd <unk> <unk>"),
    ],
)
def test_decode_maps_any_spelling_to_unknown_word(names, lexicon, frame_tokens, text):
    actual = decode_best(names, lexicon, frame_tokens, unk_score=-1, word_score=0.25)
    assert actual.text == text
    assert actual.score == pytest.approx(
        len(frame_tokens.split()) * math.log(0.97) - 3 + 0.25, abs=1e-5
    )


def test_log_add_does_not_sum_transcripts_with_equal_lm_state():
    # Three homophones at 0.2 each must not together beat one word at 0.4.
    lexicon = {"x": [["a"]], "y": [["a"]], "z": [["a"]], "right": [["b"]], "end": [["c"]]}
    emissions = np.log([[1e-9, 1e-9, 0.2, 0.4, 1e-9], [1e-9, 1e-9, 1e-9, 1e-9, 1]])
    decoder = fltop.Decoder(LETTERS, lexicon=lexicon, log_add=True)
    assert decoder.decode(emissions)[0].text == "right end"


def test_nbest_texts_differ_by_more_than_spacing():
    emissions = np.random.default_rng(0).normal(size=(6, 5))
    texts = [actual.text for actual in fltop.Decoder(LETTERS, nbest=50).decode(emissions)]
    assert len(set(texts)) == 50


def test_nbest_distinguishes_suffix_with_and_without_leading_space():
    emissions = np.random.default_rng(4459).normal(0, 2, (5, 4))
    results = fltop.Decoder(LETTERS[:4], relative_threshold=0, nbest=5).decode(emissions)
    scores = {actual.text: actual.score for actual in results}
    assert scores["aa"] == pytest.approx(emissions[range(5), [1, 2, 0, 0, 2]].sum())


def test_decode_of_uniform_emissions_has_finite_score():
    decoder = fltop.Decoder(LETTERS, log_add=True, top_n=None, beam_size=5)
    assert math.isfinite(decoder.decode(np.full((2000, 5), -math.log(5)))[0].score)


def test_log_add_sums_token_sequences_with_equal_text():
    emissions = np.log([[1e-9, 1e-9, 1, 1e-9, 1e-9], [0.3, 0.3, 1e-9, 0.4, 1e-9]])
    (actual,) = fltop.Decoder(LETTERS, log_add=True).decode(emissions)
    assert (actual.text, actual.score) == ("a", pytest.approx(math.log(0.6)))
