from string import ascii_uppercase

import pytest

from fltop.evaluation.references import References
from fltop.vocabulary.token_formats import load_tokens


@pytest.mark.parametrize(
    ("extra_tokens", "reference", "hypothesis", "error_count", "word_count"),
    [
        ("'", "\u2018Well-known,\u2019 he said \u2014 don't.", "WELL KNOWN HE SAID DON'T", 0, 5),
        ("", "Don't go, café!", "DONT GO CAFE", 0, 3),
        (",É", "Go, café!", "GO CAFE", 2, 2),
        ("", "in 1984 he [noise] left", "IN NINETEEN EIGHTY FOUR HE LEFT", 0, 3),
        ("", "in 1984 he left", "IN EIGHTY FOUR WE LEFT NOW", 2, 3),
        ("", "12 34 go", "GO", 2, 3),  # Mostly unspellable, so every word is scored.
        ("你好", "你好。", "你", 1, 2),
    ],
)
def test_what_the_tokens_cannot_write_is_no_error(
    extra_tokens, reference, hypothesis, error_count, word_count
):
    references = References([reference], load_tokens(["<b>", "|", *ascii_uppercase, *extra_tokens]))
    assert references.count_errors([hypothesis]).tolist() == [error_count]
    assert references.word_counts.tolist() == [word_count]


def test_lexicon_words_are_scored_even_if_the_tokens_cannot_spell_them():
    references = References(["a b 2nd"], load_tokens(["<b>", "|", "a", "b"]), ["2ND"])
    assert references.count_errors(["a b"]).tolist() == [1]
