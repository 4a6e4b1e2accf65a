"""Matching the names in an LM to the tokens."""

from string import ascii_lowercase

import pytest

LETTERS = ["<blk>", "|", *ascii_lowercase, "é"]
PIECES = ["<blk>", "▁he", "llo", "▁c", "at", "ot", "▁", *"helocat"]
LM_SCORES = {"cat": -1, "dog": -1, "cot": -4}


@pytest.mark.parametrize("separator", ["<sp>", "<SPACE>", "space", "_"])
def test_word_lm_works_with_any_separator_name(decode_text, write_unigram_lm, separator):
    names = ["<blk>", separator, *ascii_lowercase]
    assert (
        decode_text(names, f"c o/a t {separator} d o g", write_unigram_lm(LM_SCORES)) == "cat dog"
    )


def test_word_lm_without_separator_raises(decode_text, write_unigram_lm):
    lm = write_unigram_lm(LM_SCORES | dict.fromkeys(["a", "i", "o", "an", "at"], -2))
    with pytest.raises(ValueError, match="pass separator="):
        decode_text(["<blk>", "~", *ascii_lowercase], "c a t", lm)


def test_character_lm_may_differ_in_case_and_separator(decode_text, write_unigram_lm):
    lm = write_unigram_lm({"<space>": -1, "C": -1, "A": -1, "T": -1, "O": -4})
    assert decode_text(LETTERS, "c o/a t o/| a", lm) == "cat a"


def test_nemo_token_id_lm_is_detected(decode_text, write_unigram_lm):
    names = [*PIECES[1:], "<blk>"]
    lm = write_unigram_lm(
        {chr(100 + index): -4 if name == "ot" else -1 for index, name in enumerate(PIECES[1:])}
    )
    assert decode_text(names, "▁c ot/at", lm) == "cat"


def test_ambiguous_lm_is_token_level_unless_lm_unit_is_token_id(decode_text, write_unigram_lm):
    lm = write_unigram_lm(
        {"h": -1, "f": -1, "t": -4, "y": -1, "o": -1}
    )  # The ids of c, a, o, t and j.
    assert decode_text(LETTERS, "c o/a t", lm) == "cot"
    assert decode_text(LETTERS, "c o/a t", lm, lm_unit="token_id") == "cat"
