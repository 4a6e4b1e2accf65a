"""Variants of token and lexicon files, and invalid ones."""

import json

import pytest

from fltop.vocabulary.lexicon_formats import load_lexicon
from fltop.vocabulary.token_formats import load_tokens

NAMES = ["<blk>", "|", "a", "é", "1"]
TOKEN_FILES = {
    "plain.txt": "\n".join(NAMES) + "\n",
    "symbols.txt": "".join(f"{name} {index}\n" for index, name in enumerate([*NAMES, "#0", "#1"])),
    "pieces.vocab": "".join(f"{name}\t-{index}.5\n" for index, name in enumerate(NAMES)),
    "vocab.json": json.dumps({name: NAMES.index(name) for name in sorted(NAMES)}, indent=0),
}
TEXT_VARIANTS = [
    lambda text: text,
    lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    lambda text: "\n" + text.replace("\n", " \n \n\n"),
    lambda text: text.replace(" ", "\t").rstrip(),
]


@pytest.mark.parametrize("make_variant", TEXT_VARIANTS)
@pytest.mark.parametrize("name", TOKEN_FILES)
def test_load_tokens_ignores_line_endings_and_white_space(write_file, name, make_variant):
    tokens = load_tokens(write_file(make_variant(TOKEN_FILES[name]), name))
    assert (tokens.names, tokens.blank, tokens.separator) == (NAMES, 0, 1)


def test_icefall_table_equals_its_sentencepiece_model(data):
    directory = data / "toolkits/icefall-lang_bpe_500"
    tokens = load_tokens(directory / "tokens.txt")
    assert tokens == load_tokens(directory / "bpe.model")
    assert (len(tokens.names), tokens.blank, tokens.separator) == (500, 0, None)


def test_load_tokens_reads_extra_fields_as_aliases(write_file):
    tokens = load_tokens(write_file("-\na A\nb\n"))
    assert tokens.names == ["-", "a", "b"] and tokens.ids["A"] == 1


@pytest.mark.parametrize("text", ["<blk>\n \na\n", "<blk> 0\n  1\na 2\n"])
def test_load_tokens_reads_space_as_separator(write_file, text):
    tokens = load_tokens(write_file(text), blank="0")
    lexicon = load_lexicon(write_file("A a |"), tokens, "<unk>")
    assert tokens.separator == 1 and lexicon.tokens.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("names", "blank"),
    [("a - [PAD]", 2), ("<pad> a <blank>", 2), ("- | a", 0), ("<pad> <s> -", 0)],
)
def test_load_tokens_detects_blank_by_name(names, blank):
    assert load_tokens(names.split()).blank == blank


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb", "pass blank="),
        ("<unk>\n-\n▁b", "pass blank="),
        ("<s>\n<pad>\n</s>\na", "'<s>' or '<pad>'; pass blank="),
        ("-\n|\n<space>", "pass separator="),
        ("- 0\na 1\nb 3", "'b' has id 3 instead of 2"),
        ("- 0\na 1\nb 2\nc", "line 4"),
        ("", "2 to"),
    ],
)
def test_load_tokens_rejects_invalid_file(write_file, text, message):
    with pytest.raises(ValueError, match=message):
        load_tokens(write_file(text))


@pytest.mark.parametrize("make_variant", TEXT_VARIANTS)
def test_load_lexicon_ignores_line_endings_and_white_space(write_file, make_variant):
    path = write_file(make_variant("A a |\n<unk>\nAÉ a é |\nA é |\n"))
    lexicon = load_lexicon(path, load_tokens(NAMES), "<unk>")
    assert lexicon.words == ["A", "AÉ"] and lexicon.word_ids.tolist() == [0, 1, 0]
    assert lexicon.tokens.tolist() == [2, 1, 2, 3, 1, 3, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A a |\n\nB b |", "line 3: 'B' is spelled with 'b', which is not a token"),
        ("A A |", "though 'a' is"),
        ("A a <blk> a", "the blank token"),
        ("A a\nB", "line 2: 'B' must be followed by its spelling"),
        ("\n", "no words"),
    ],
)
def test_load_lexicon_rejects_invalid_file(write_file, text, message):
    with pytest.raises(ValueError, match=message):
        load_lexicon(write_file(text), load_tokens(NAMES), "<unk>")


def test_torchaudio_compatible_lexicon_skips_spellings_with_blank(write_file):
    path = write_file("a-a a <blk> a |\na\xa0é a é\n")
    lexicon = load_lexicon(path, load_tokens(NAMES), "<unk>", torchaudio_compatible=True)
    assert (lexicon.words, lexicon.tokens.tolist()) == (["a\xa0é"], [2, 3])
