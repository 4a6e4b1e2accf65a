import string

import pytest

from fltop.lm.training import read_corpus
from fltop.vocabulary.token_formats import load_tokens
from fltop.vocabulary.training_text import transliterate_corpus

LOWER = ["|", "'", *string.ascii_lowercase]
UPPER = [name.upper() for name in LOWER]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def transliterate_text(directory, names, text):
    (directory / "text").write_text(text, encoding="utf-8")
    corpus = transliterate_corpus(read_corpus([directory / "text"]), load_tokens(["<blk>", *names]))
    return " ".join(corpus.words[index] for index in corpus.ids[1:-1])


@pytest.mark.parametrize(
    ("names", "text", "expected"),
    [
        (UPPER, "“Don\u2019t,” said Zoë—twice.", "DON'T SAID ZOE TWICE"),
        (LOWER, "A well-known 'fact' (or not)...", "a well known fact or not"),
        ([*LOWER, "-"], "A well-known - fact", "a well-known fact"),
        (LOWER, "In 1999 [noise] we met again", "in <unk> <unk> we met again"),
        (LOWER, "***\nOne.\n?!\nTwo.", "one </s> <s> two"),
        ([*LOWER, *UPPER[2:], ",", "."], "Hello, World.", "Hello World"),
        ([*LOWER, "é", "ß"], "CAFE\u0301 Straße", "café straße"),
        ([*LOWER, "\u0131"], "KIL K\u0130L", "k\u0131l kil"),
        ([*UPPER, "\u0130"], "k\u0131l kil", "KIL K\u0130L"),
        (["|", *"οδός"], "Οδός.", "οδός"),
        (["▁", "▁the", "at", *"cs"], "The cat's...", "the cats"),
        (["▁", "▁caf", *BYTES], "Café!", "café"),
        ([*"你好吗"], "你好。好吗", "你 好 好 吗"),
    ],
)
def test_transliterate_corpus_matches_characters_and_case_of_tokens(
    tmp_path, names, text, expected
):
    assert transliterate_text(tmp_path, names, text) == expected


def test_transliterate_corpus_reports_unspellable_words_once(tmp_path, caplog):
    transliterate_text(tmp_path, LOWER, "it is 7 or 42 or 42 I think so")
    assert caplog.messages == [
        "left out 30.0% of the words, which the tokens cannot spell: '42', '7'"
    ]


def test_transliterate_corpus_rejects_another_script(tmp_path):
    with pytest.raises(ValueError, match="cannot spell most of the text"):
        transliterate_text(tmp_path, LOWER, "привет ok мир")
