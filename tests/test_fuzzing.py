"""A mutated text file loads or raises ValueError. tests/lm covers KenLM's binaries."""

import json
import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fltop
from fltop.options import TOKEN_SCHEMES
from reference import BackoffLM, make_peaked_emissions

NAMES = ["-", "|", "a", "b"]
EMISSIONS = make_peaked_emissions(NAMES, "a b | a |")
SAMPLES = {  # File name: (Decoder argument, content).
    "tokens.txt": ("tokens", "-\n|\na\nb\n"),
    "table.txt": ("tokens", "<blk> 0\n| 1\na 2\nb 3\n#0 4\n"),
    "vocab.json": ("tokens", json.dumps({name: index for index, name in enumerate(NAMES)})),
    "dict.ltr.txt": ("tokens", "| 30\na 20\nb 10\n"),
    "alphabet.txt": ("tokens", "# One on each line.\n \na\n\\#\n"),
    "encoder.txt": ("tokens", "'-' => 0\n' ' => 1\n'a' => 2\n====\n'blank_label' => '-'\n"),
    "alphabet.json": ("tokens", '{"labels": ["", "\\u2581a", "<0xC3>", "##b"], "is_bpe": true}'),
    "mms.json": ("tokens", '{"eng": {"<pad>": 0, "|": 1, "a": 2}}'),
    "tokenizer.json": (
        "tokens",
        '{"model": {"vocab": [["a", 0]]}, "added_tokens": [{"id": 1, "content": "<pad>"}]}',
    ),
    "words.txt": ("lexicon", "ab\nA\nb\n"),
    "kaldi.txt": ("lexicon", "!SIL SIL\n<space> |\nab 1.0 a b #1\na a\na(2) b # rare\n"),
    "lexicon.txt": ("lexicon", "ab a b |\na a |\nb b |\n"),
    "lm.arpa": ("lm", None),
    "hotwords.txt": ("hotwords", "ab a: 3\nb\t-1\nba\n"),
    "settings.json": ("settings", '{"version": 1, "top_n": 2, "beam_size": 9, "blank": "-"}'),
}
REPLACEMENTS = [
    b"",
    b"\0",
    b"\n",
    b"\r",
    b"\t",
    b" ",
    b"\\",
    b"-",
    b"\xff",
    "▁".encode(),
    b"<unk>",
    b"|",
]
REPLACEMENTS += [
    b"nan",
    b"inf",
    b"e99",
    b"9" * 6,
    b"9" * 30,
    b"9" * 5000,
    b"[" * 5000,
    b"null",
    b"true",
]
EDITS = st.lists(
    st.tuples(
        st.floats(0, 1), st.integers(0, 9), st.sampled_from(REPLACEMENTS) | st.binary(max_size=3)
    ),
    min_size=1,
    max_size=3,
)


@pytest.mark.parametrize("name", SAMPLES)
@settings(max_examples=150)
@example(edits=[(0, 0, b"")])
@given(edits=EDITS)
def test_mutated_file_decodes_or_raises_value_error(scratch_directory, name, edits):
    (argument, text), path = SAMPLES[name], scratch_directory / name
    if text is None:
        text = BackoffLM(np.random.default_rng(0), ["ab", "aa"], 3).write(path).read_text()
    content = bytearray(text.encode())
    for position, length, replacement in edits:
        start = int(position**2 * len(content))  # Biased towards the header.
        content[start : start + length] = replacement
    path.write_bytes(content)
    is_intact = content == text.encode()
    if not is_intact:
        tracemalloc.start()
    try:
        decoder = fltop.Decoder(**{"tokens": NAMES, argument: path})
        [best] = decoder.decode(np.resize(EMISSIONS, (len(EMISSIONS), len(decoder.tokens))))
        assert math.isfinite(best.score)
    except ValueError:
        assert not is_intact
    finally:
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < 20_000_000


EDGE_CASES = [
    *"aB |-_#@'.&(\0\nßİé你ก한▁Ġ\u0301\u00ad\u00a8\ufdfa",
    "##",
    "@@",
    "<0xC3>",
    "<s>",
    "</w>",
]
EDGE_CASE_WORDS = st.lists(
    st.lists(st.sampled_from(EDGE_CASES), max_size=3).map("".join), min_size=1, max_size=8
)


@settings(max_examples=300)
@given(
    EDGE_CASE_WORDS,
    EDGE_CASE_WORDS,
    st.sampled_from([None, *TOKEN_SCHEMES]),
    st.sets(st.integers(0, 2)),
)
def test_arbitrary_tokens_and_words_decode_or_raise_value_error(
    scratch_directory, names, words, scheme, selected
):
    names, words = list(dict.fromkeys(["<blk>", *names])), words + names
    rng, entries = np.random.default_rng(0), sorted(set(" ".join(words).split()) - {"<s>"})
    lm = BackoffLM(rng, entries, 1).write(scratch_directory / "fuzzed.arpa")
    arguments = [("lm", lm), ("lexicon", entries), ("hotwords", words)]
    try:
        decoder = fltop.Decoder(
            names, token_scheme=scheme, **dict(arguments[index] for index in selected)
        )
    except ValueError as error:
        assert not isinstance(error, UnicodeError)
        assert any(word in str(error) for word in ("token", "lexicon", "fuzzed.arpa", "model"))
        return
    [best] = decoder.decode(rng.normal(0, 3, (9, len(names))))
    assert math.isfinite(best.score + best.acoustic_score)
    text = "".join([best.text, *(word.text for word in best.words)])
    assert text.encode(errors="replace").decode() == text  # No escaped byte remains.
