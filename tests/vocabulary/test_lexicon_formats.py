"""Loading lexicons in each toolkit's format, and spelling word lists."""

from itertools import pairwise
from string import ascii_lowercase

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fltop.vocabulary import lexicon_formats
from fltop.vocabulary.lexicon_formats import load_lexicon
from fltop.vocabulary.segmentation import segment_texts
from fltop.vocabulary.token_formats import load_tokens
from reference import list_segmentations

LETTERS = ["<blk>", "|", *ascii_lowercase, "é"]
PIECES = ["<blk>", "▁he", "llo", "▁c", "at", "ot", "▁", *"helocat"]


def load_entries(source, names=LETTERS, **options):
    tokens = load_tokens(names)
    lexicon = load_lexicon(source, tokens, "<unk>", **options)
    token_names = [tokens.names[token] for token in lexicon.tokens]
    return [
        " ".join([lexicon.words[word], *token_names[start:stop]])
        for word, (start, stop) in zip(lexicon.word_ids, pairwise(lexicon.starts), strict=True)
    ]


@pytest.mark.parametrize(
    "text",
    [
        "<blk> <blk>\ncat c a t |\ncafé c a f é |\n",
        "<blk> <blk>\n<space> <space>\ncat c a t\ncafé c a f é\n",
        "cat\tc a t\ncafé\tc a f é\n",
        ";;; A comment\ncat(2)  c a t | # the animal\ncafé c a f é |\n",
        "!SIL SIL\n<UNK> SPN\n[noise] NSN\ncat 1.0 c a t | #1\ncafé 0.5 c a f é |\n#0 #0\n",
        "cat c a t |\ncafé c a f e \u0301 |\n",
        "cat\n\ncafé\ncat\n",
        "<eps> 0\ncat 1\ncafé 2\n#0 3\n<s> 4\n",
    ],
)
def test_load_lexicon_reads_each_toolkit_format(write_file, text):
    assert load_entries(write_file(text)) == ["cat c a t |", "café c a f é |"]


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (LETTERS, ["a a |", "l l"]),
        (LETTERS, ["cat | c a t"]),
        (["<blk>", "<sp>", "K", "AE", "T"], ["cat K AE T"]),
        (["<blk>", "<space>", "你", "好"], ["你好 你 好"]),
        (["<blk>", "▁a", "你", "好"], ["你好 你 好"]),
        (["<blk>", *"f(1)"], ["f(1) f ( 1 )"]),
        (["<blk>", "1", "2"], ["one 1", "two 2"]),
        (PIECES, ["cat ▁ c a t"]),
    ],
)
def test_load_lexicon_leaves_complete_spellings_unchanged(write_file, names, rows):
    assert load_entries(write_file("\n".join(rows)), names) == rows


def test_load_lexicon_removes_stress_digits_that_tokens_lack(write_file):
    assert load_entries(write_file("CAT  K AE1 T"), ["<blk>", "K", "AE", "T"]) == ["CAT K AE T"]


def test_torchaudio_compatible_lexicon_adds_no_separators_and_merges_no_variants(write_file):
    rows = ["cat c a t", "cat(2) c o t"]
    assert load_entries(write_file("\n".join(rows)), torchaudio_compatible=True) == rows


def test_load_lexicon_restores_separators_of_real_lexicon(data, write_file):
    tokens, path = load_tokens(data / "wav2vec2/tokens.txt"), data / "wav2vec2/lexicon.txt"
    path_without_separators = write_file(path.read_text().replace(" |\n", "\n"))
    actual, expected = (
        load_lexicon(source, tokens, "<unk>") for source in (path_without_separators, path)
    )
    assert actual.words == expected.words and all(
        map(np.array_equal, actual[1:], expected[1:], strict=True)
    )


@pytest.mark.parametrize("model", ["parakeet", "weak"])
def test_word_list_spellings_include_those_of_real_tokenizer(data, model):
    rows = (data / model / "lexicon.txt").read_text().splitlines()[::20]
    actual = load_entries([row.split()[0] for row in rows], data / model / "tokens.txt")
    assert len(set(rows) & set(actual)) > 0.99 * len(rows)


@given(
    st.lists(st.text("ab", min_size=1, max_size=3), min_size=1, unique=True),
    st.text("ab", max_size=7),
)
def test_segment_texts_returns_all_segmentations_shortest_first(pieces, text):
    _, starts, tokens = segment_texts(
        [text], {piece: index for index, piece in enumerate(pieces)}, 64
    )
    actual = [[pieces[token] for token in tokens[start:stop]] for start, stop in pairwise(starts)]
    assert sorted(actual) == sorted(filter(None, list_segmentations(text, pieces)))
    assert not actual or len(actual[0]) == min(map(len, actual))


@pytest.mark.parametrize("text", ["hello h e l l o", "hello h e l l o |", "hello"])
def test_character_lexicon_is_resegmented_for_subword_model(decode_text, write_file, text):
    assert decode_text(PIECES, "▁he llo", None, write_file(text)) == "hello"


def test_single_case_word_list_matches_cased_model(decode_text):
    names = ["<blk>", "▁C", "▁c", "at"]
    assert decode_text(names, "▁C at ▁c at", None, ["cat"]) == "cat cat"
    assert decode_text(names, "▁C at ▁c at", None, ["CAT"]) == "CAT CAT"


def test_load_lexicon_reports_unspellable_words(caplog):
    assert load_entries(["Zoë", "AT&T", "o'de"]) == ["Zoë z o e |", "o'de o d e |"]
    assert ["'AT&T'" in record.message for record in caplog.records] == [True]
    with pytest.raises(ValueError, match="cannot spell most of the lexicon: 'да', 'нет'"):
        load_entries(["да", "нет", "a"])
    with pytest.raises(ValueError, match="word 3: expected one word"):
        load_entries(["a", "b", "new york"])


def test_pylaia_token_lexicon_decodes_as_lexicon_free(decode_text, write_file, write_unigram_lm):
    names = ["<ctc>", "<space>", *"cato"]
    lexicon = write_file("".join(f"{name} {name}\n" for name in names))
    lm = write_unigram_lm({"<space>": -1, "c": -1, "a": -1, "t": -1, "o": -4})
    assert decode_text(names, "c o/a t <space> a t", lm, lexicon) == "cat at"


@given(seed=st.integers(0, 2**32), block_size=st.sampled_from([1, 30, 1000]))
def test_lexicon_file_equals_mapping_for_any_block_size(scratch_directory, seed, block_size):
    rng, names = np.random.default_rng(seed), ["<blk>", "|", "a", "é", "\U00020000", "ab", "\xa0"]

    def choose_items(choices, min_count, max_count):
        return rng.choice(choices, rng.integers(min_count, max_count + 1)).tolist()

    rows = [
        ["".join(choose_items(names[2:], 1, 2)), *choose_items(names[2:], 1, 4), "|"]
        for _ in range(20)
    ]
    delimiters = [" ", "\t"]
    lines = [
        "".join(
            [
                *choose_items(delimiters, 0, 1),
                *(field + "".join(choose_items(delimiters, 1, 2)) for field in row),
            ]
        )
        + "\n" * rng.integers(2)
        for row in rows
    ]
    (scratch_directory / "lexicon.txt").write_text(
        "\n".join(lines).rstrip(" \t\n"), encoding="utf-8"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lexicon_formats, "_BLOCK_CHARACTERS", block_size)
        actual = load_entries(scratch_directory / "lexicon.txt", names, torchaudio_compatible=True)
    assert actual == [" ".join(row) for row in rows]
    mapping = {word: [row[1:] for row in rows if row[0] == word] for word, *_ in rows}
    assert sorted(load_entries(mapping, names, torchaudio_compatible=True)) == sorted(actual)


def test_lexicon_error_names_line_number_in_later_block(tmp_path):
    (tmp_path / "lexicon.txt").write_text("cat c a t |\n\n" * 20_000 + "dog d 0 g |\n")
    with pytest.raises(ValueError, match="line 40001: 'dog' is spelled with '0'"):
        load_entries(tmp_path / "lexicon.txt")
