"""Hotword files in each toolkit's format, and hotwords that could never match."""

from string import ascii_lowercase, digits

import pytest

import fltop
from fltop.options import MAX_HOTWORDS
from fltop.vocabulary.hotwords import load_hotwords, resolve_hotword_weights
from fltop.vocabulary.token_formats import load_tokens

LETTERS = ["<blk>", "|", *ascii_lowercase]
TOKENS = load_tokens([*LETTERS, *digits, *"长江大桥"])


@pytest.mark.parametrize("newline", ["\n", "\r\n\r\n"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at 10:30\nroute 66: 3\ncat:\t5\n", {"at 10:30": None, "route 66": 3, "cat": 5}),
        ("route 66\ncat\n", {"route 66": None, "cat": None}),
        ("长江大桥 20\niphone 15 30\n", {"长江大桥": 20, "iphone 15": 30}),
        ("长江大桥\u300020\n大桥\uff1a2\n", {"长江大桥": 20, "大桥": 2}),
        ("深 度 学 习 :3.5\n长江 大桥\nA B :2\n", {"深度学习": 3.5, "长江 大桥": None, "A B": 2}),
        ("▁HE LL O ▁WORLD :1.5\n", {"HELLO WORLD": 1.5}),
    ],
)
def test_load_hotwords_reads_each_toolkit_format(write_file, newline, text, expected):
    assert load_hotwords(write_file(text.replace("\n", newline)), TOKENS) == expected


def test_final_number_is_a_weight_if_tokens_have_no_digits(write_file):
    path = write_file("hello world 20\n")
    assert load_hotwords(path, load_tokens(LETTERS)) == {"hello world": 20}


@pytest.mark.parametrize("text", ["\nroute 66\nwindows 11\n", "cat\n长江大桥 20\n"])
def test_load_hotwords_rejects_ambiguous_number(write_file, text):
    with pytest.raises(ValueError, match=r"line 2: \d+ could be a weight or part of the phrase"):
        load_hotwords(write_file(text), TOKENS)


def test_blank_lines_do_not_count_towards_the_limit(write_file):
    path = write_file("".join(f"{index}\n" for index in range(MAX_HOTWORDS)))
    assert len(resolve_hotword_weights(load_hotwords(path, TOKENS), 7)) == MAX_HOTWORDS


@pytest.mark.parametrize("text", ["大 桥 :3.5", "大桥 20"])
def test_hotword_file_changes_chinese_transcript(decode_text, write_file, text):
    names = ["<blk>", *"大桥乔20"]
    assert decode_text(names, "大 乔/桥", hotwords=write_file(text)) == "大桥"


def test_phrase_matches_tokens_without_word_boundaries(decode_text):
    assert decode_text(["<blk>", *"abc"], "a c/b", hotwords=["a b"]) == "ab"


@pytest.mark.parametrize("lexicon", [None, ["cat"]])
def test_hotword_without_words_is_reported(caplog, lexicon):
    fltop.Decoder(LETTERS, lexicon=lexicon, hotwords=["cat", "?!"])
    assert "there is no word in the hotword '?!'" in caplog.text
    with pytest.raises(ValueError, match="there is no word"):
        fltop.Decoder(LETTERS, lexicon=lexicon, hotwords=["..."])
