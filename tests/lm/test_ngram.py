import bz2
import gzip
import lzma
import os
import pickle
import shutil
import threading
import tracemalloc
from compression import zstd

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fltop.files import compressed
from fltop.lm import load_lm
from problems import score_sentences
from reference import BackoffLM

LM_FILES = ["small.arpa", "small.probing.bin", "small.trie.bin", "small.quantized.bin"]


@settings(max_examples=40)
@given(seed=st.integers(0, 2**32), order=st.integers(1, 9), has_unknown=st.booleans())
def test_arpa_scores_match_reference_for_any_order_with_or_without_unk(
    scratch_directory, seed, order, has_unknown
):
    rng, words = np.random.default_rng(seed), ["a", "é", "a-longer-word"]
    lm = BackoffLM(rng, words, order, has_unknown)
    # The search overrides the score of a missing <unk>.
    unknown_words = ["other"] * has_unknown
    sentences = [rng.choice(words + unknown_words, 12).tolist() for _ in range(5)]
    sentences += [[w for w in ngram if w[0] != "<"] for ngram in list(lm.ngrams)[-20:]]
    actual = score_sentences(lm.write(scratch_directory / "lm.arpa"), sentences, words)
    assert actual == pytest.approx(list(map(lm, sentences)), abs=1e-4)


@pytest.fixture
def arpa_path(tmp_path):
    return BackoffLM(np.random.default_rng(0), ["a", "b", "c"], 3).write(tmp_path / "lm.arpa")


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\t", b"  "),
        lambda text: text.replace(b"\n", b" \t\n\n"),
        lambda text: text.replace(b"\n\n", b"\n").rstrip(),
        lambda text: b"Made by a toolkit that signs its work.\n\n" + text,
        lambda text: text.replace(b"\\data", b"\\DATA").replace(b"-grams", b"-Grams"),
        lambda text: text.replace(b"<unk>", b"<UNK>"),
        lambda text: text.replace(b"\t0.0\n", b"\n").replace(b"\ta\t", b"E+00\ta\t"),
        lambda text: b"# A comment.\n" * 2000 + text,
        gzip.compress,
        bz2.compress,
        lzma.compress,
        zstd.compress,
    ],
)
@pytest.mark.parametrize("block_bytes", [61, 1 << 22])
def test_arpa_scores_are_independent_of_formatting_and_compression(
    arpa_path, transform, block_bytes, monkeypatch
):
    sentences = [list("abcabxcc"), list("ccba")]
    expected = score_sentences(arpa_path, sentences)
    arpa_path.write_bytes(transform(arpa_path.read_bytes()))
    monkeypatch.setattr(compressed, "BLOCK_BYTES", block_bytes)
    assert score_sentences(arpa_path, sentences) == expected


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut off"),
        (lambda text: text.replace(b"\\end\\", b""), "cut off"),
        (lambda text: gzip.compress(text)[:-20], "cut off"),
        (lambda text: b"", "neither"),
        (lambda text: text.decode().encode("utf-16"), "neither"),
        (lambda text: text.replace(b"ngram 2=", b"ngram 2=99999999999"), "header counts"),
        (lambda text: text.replace(b"\tb\t", b"\tb\toops"), r"line \d+: expected a log10"),
        (lambda text: lzma.compress(text)[:-20], "cut off"),
        (lambda text: zstd.compress(text)[:-20], "cut off"),
        (lambda text: bz2.compress(text)[:-20], "cut off"),
        (lambda text: gzip.compress(text)[:-8] + bytes(8), "corrupt"),
        (lambda text: text + text, "second model"),
        (lambda text: bytes(1 << 25), "longer than 16 MB"),
        (lambda text: b"iARPA\n\n" + text, "IRSTLM"),
        (lambda text: b"qARPA 3 256 256 256\n\n" + text, "IRSTLM"),
        (lambda text: b"blmt 3 6 9 8\n" + bytes(range(256)), "IRSTLM"),
        (lambda text: b"SRILM_BINARY_NGRAM_002\nmaxorder 3\n", "SRILM"),
        (lambda text: b"\xd6\xfd\xb2\x7e\6\0\0\0vector", "OpenFst"),
        (lambda text: text.replace(b"\tb\t", b"\td\t"), r"line \d+: a word is missing .* b"),
        (lambda text: text.replace(b"grams:\n-", b"grams:\n"), "line 7: .* above 0"),
        (lambda text: text.replace(b"</s>", b"d"), "lack <s> or </s>"),
    ],
)
def test_load_lm_rejects_damaged_arpa(arpa_path, damage, message):
    arpa_path.write_bytes(damage(arpa_path.read_bytes()))
    with pytest.raises(ValueError, match=f"lm.arpa.*{message}"):
        load_lm(arpa_path)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_load_lm_does_not_allocate_for_false_header_counts(arpa_path, order):
    load_lm(arpa_path)
    arpa_path.write_text(arpa_path.read_text().replace(f"ngram {order}=", f"ngram {order}=9999999"))
    tracemalloc.start()
    with pytest.raises(ValueError, match="header counts"):
        load_lm(arpa_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5_000_000


@pytest.mark.parametrize("name", LM_FILES[:3])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("is_pipe", [False, True])
def test_load_lm_detects_format_from_content_of_file_or_pipe(
    data, tmp_path, name, compress, is_pipe
):
    path, content = tmp_path / "lm.xz", compress((data / "lm" / name).read_bytes())
    if is_pipe:
        os.mkfifo(path)
    writer = threading.Thread(target=path.write_bytes, args=[content], daemon=True)
    writer.start()
    writer.join(0 if is_pipe else None)
    sentences = [["IT", "WAS", "THE", "BEST", "OF", "TIMES"]]
    assert score_sentences(path, sentences) == score_sentences(data / "lm" / name, sentences)


@pytest.mark.parametrize("name", LM_FILES[1:])
@pytest.mark.parametrize("length", [40, 100, 5000, 200_000, -10])
def test_load_lm_rejects_truncated_binary(data, tmp_path, name, length):
    (tmp_path / name).write_bytes((data / "lm" / name).read_bytes()[:length])
    with pytest.raises(ValueError, match="damaged KenLM binary"):
        load_lm(tmp_path / name)


@pytest.mark.parametrize("name", LM_FILES)
def test_randomly_damaged_lm_is_rejected_or_gives_finite_scores(data, tmp_path, name):
    rng, original = np.random.default_rng(0), np.fromfile(data / "lm" / name, np.uint8)
    lines = (data / "text/dev-clean.txt").read_text().splitlines()[:10]
    sentences, rejection_count = [line.split()[1:] for line in lines], 0
    for _ in range(40):
        start = int(rng.integers(rng.choice([160, 120_000, len(original)])))
        damaged = original.copy()
        span = damaged[start : start + rng.choice([1, 8, 4096, 300_000])]
        span[:] = rng.integers(256, size=len(span))
        damaged.tofile(tmp_path / name)
        try:
            assert np.isfinite(score_sentences(tmp_path / name, sentences)).all()
        except ValueError:
            rejection_count += 1
    assert rejection_count > 10


@pytest.mark.parametrize(("name", "offset"), [(LM_FILES[1], 80_000), (LM_FILES[2], 200)])
def test_binary_is_pickled_by_path_and_rejected_if_modified(data, tmp_path, name, offset):
    path = shutil.copyfile(data / "lm" / name, tmp_path / "lm.bin")
    pickled = pickle.dumps(load_lm(path))
    assert len(pickled) < 1000
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"\1")
    with pytest.raises(ValueError, match="has changed"):
        pickle.loads(pickled)
