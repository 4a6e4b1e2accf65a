"""Scores of ARPA files and of each type of KenLM binary, compared with the kenlm package."""

import contextlib
import copy
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fltop.files import compressed
from fltop.lm import load_lm
from problems import score_sentences
from reference import BackoffLM

pytestmark = pytest.mark.peer

BINARY_TYPES = {
    "probing": "-p {load} probing",
    "probing with rest costs": "probing",
    "trie": "trie",
    "quantised": "-q {bits} -b {backoff_bits} trie",
    "compressed": "-a {pointer_bits} trie",
    "both": "-q {bits} -a {pointer_bits} trie",
}


def build_binary(arpa, *options):
    binary = arpa.with_suffix(".bin")
    binary.unlink(missing_ok=True)  # An earlier example may still have it mapped.
    command = Path(sys.executable).with_name("build_binary"), "-S", "10M", "-w", "mmap"
    subprocess.run([*command, *options, arpa, binary], check=True, capture_output=True)
    return binary


def score_with_kenlm(path, sentences):
    import kenlm

    model = kenlm.Model(str(path))
    return [sum(score for score, *_ in model.full_scores(" ".join(s))) for s in sentences]


def write_lower_order_arpas(lm, scratch_directory):
    for order in range(1, lm.order):
        lower = copy.copy(lm)
        lower.order = order
        yield str(lower.write(scratch_directory / f"{order}.arpa"))


@pytest.mark.parametrize("binary_type", BINARY_TYPES)
@settings(max_examples=20)
@given(seed=st.integers(0, 2**32), order=st.integers(2, 6), size=st.sampled_from([2, 7, 8, 60]))
def test_random_binary_scores_match_kenlm(scratch_directory, binary_type, seed, order, size):
    rng, words = np.random.default_rng(seed), [f"w{number}é" for number in range(size)]
    has_rest_costs = "rest" in binary_type
    lm = BackoffLM(rng, words, order, has_unknown=has_rest_costs or rng.random() < 0.7)
    bits, backoff_bits, pointer_bits = rng.integers([1, 2, 0], [14, 14, 30])
    options = BINARY_TYPES[binary_type].format(
        load=rng.uniform(40, 50),
        bits=bits + 1,
        backoff_bits=backoff_bits,
        pointer_bits=pointer_bits,
    )
    # KenLM inserts the suffixes that the model lacks, which need buckets too.
    rest_options = (
        ["-p", "40", "-r", " ".join(write_lower_order_arpas(lm, scratch_directory))]
        if has_rest_costs
        else []
    )
    binary = build_binary(lm.write(scratch_directory / "lm.arpa"), *rest_options, *options.split())

    ngrams = [[word for word in ngram if word[0] != "<"] for ngram in lm.ngrams]
    sentences = [ngrams[a] + ngrams[b] for a, b in rng.integers(len(ngrams), size=(40, 2))]
    sentences += [rng.choice([*words, "other"], 9).tolist() for _ in range(10)]
    expected = np.maximum(score_with_kenlm(binary, sentences), -1e3)  # An unused code is -inf.
    model = load_lm(binary)  # Bypasses the search, which rescores a missing <unk>.
    actual = np.maximum(
        [model.score_sentence(model.get_word_ids(s)).sum() for s in sentences], -1e3
    )
    assert actual == pytest.approx(expected, abs=1e-4)
    assert sorted(model.list_words()) == sorted(["<s>", "</s>", "<unk>", *words])


@pytest.fixture(scope="module")
def sentences(data):
    lines = (data / "text/dev-clean.txt").read_text().splitlines()[:60]
    lines += (data / "text/train-clean-100.txt").read_text().splitlines()[:30]
    return [line.split()[1:12] for line in lines]


@pytest.mark.parametrize(
    "name", ["small.arpa", "small.probing.bin", "small.trie.bin", "small.quantized.bin"]
)
def test_stored_lm_scores_match_kenlm(data, sentences, name):
    path = data / "lm" / name
    assert score_sentences(path, sentences) == pytest.approx(
        score_with_kenlm(path, sentences), abs=1e-4
    )


@pytest.mark.parametrize("options", [None, "-a 255 trie", "-q 10 -b 7 -a 4 -v trie"])
def test_pruned_3gram_scores_match_kenlm(data, sentences, tmp_path, options):
    path = tmp_path / "lm.arpa.gz"
    path.symlink_to(data / "lm/3gram-pruned.arpa.gz")
    if options:
        path = build_binary(path, *options.split())
    assert score_sentences(path, sentences) == pytest.approx(
        score_with_kenlm(path, sentences), abs=1e-4
    )


@pytest.mark.parametrize("binary_type", ["probing", "trie"])
@pytest.mark.parametrize("similar_word", ["<UNK>", "not<unk>"])
def test_binary_with_word_similar_to_unk_matches_kenlm(tmp_path, binary_type, similar_word):
    lm = BackoffLM(np.random.default_rng(0), ["a", "b", "c"], 3)
    lm.ngrams[similar_word,] = -2.0, 0.0
    binary, sentences = (
        build_binary(lm.write(tmp_path / "lm.arpa"), "-p", "9", binary_type),
        ["abxc", "ca"],
    )
    assert score_sentences(binary, sentences) == pytest.approx(score_with_kenlm(binary, sentences))
    assert {"a", "b", "c", similar_word} - {"<UNK>"} < set(load_lm(binary).list_words())


def score_words_with_both(path, sentences, kenlm_path=None):
    """Return `(actual, expected)` word scores: fltop's of `path`, kenlm's of `kenlm_path`."""
    import kenlm

    kenlm_model, expected = kenlm.Model(str(kenlm_path or path)), []
    for sentence in sentences:
        state, next_state = kenlm.State(), kenlm.State()
        kenlm_model.BeginSentenceWrite(state)
        for word in [*sentence, "</s>"]:
            expected.append(kenlm_model.BaseScore(state, word, next_state))
            state, next_state = next_state, state
    model = load_lm(path)
    actual = np.concatenate(
        [model.score_sentence(model.get_word_ids(words)) for words in sentences]
    )
    return actual, pytest.approx(expected, rel=1e-5, abs=1e-4)


UNUSUAL_WORDS = [
    "a\x1fb",
    "\x0b",
    "\x0c1",
    "\x01",
    "a\xa0b",
    "\x85",
    "\u2028",
    "\u3000",
    "\\end\\",
    "#",
]
UNUSUAL_WORDS += ["-1.5", "inf", "x<unk>", "<Unk>", "\ufeff", "long" * 50, "é", "e\u0301"]
NUMBER_FORMATS = ["{}", "{:.70f}", "{:e}", "{:+.3E}", "{:012.5f}", "{:.0f}.", "{:.0f}", " {}"]


def write_unusual_arpa(rng, path):
    """Write to `path` every irregularity that KenLM accepts. Return sentences of its n-grams."""
    words = [UNUSUAL_WORDS[index] for index in rng.permutation(len(UNUSUAL_WORDS))[:5]]
    lm = BackoffLM(rng, words, rng.integers(2, 6))
    sections = [[g for g in lm.ngrams if len(g) == n] for n in range(1, lm.order + 1)]
    if rng.random() < 0.3:
        sections[0].remove(("<unk>",))
    for section in sections:
        section += [section[index] for index in rng.integers(len(section), size=rng.integers(3))]
        rng.shuffle(section)
    sections += [[]] * (rng.random() < 0.2)

    def format_number(value):
        return rng.choice(NUMBER_FORMATS).format(value)

    lines = ["# by a toolkit", "", "\\data\\"]
    lines += [f"ngram  {n}= {len(section)} " for n, section in enumerate(sections, 1)]
    for order, section in enumerate(sections, 1):
        lines += ["", f"\\{order}-grams:"]
        for ngram in section:
            text = " ".join(rng.choice([w, "<UNK>"]) if w == "<unk>" else w for w in ngram)
            score = rng.choice(
                [format_number(-3 * rng.random()), "0", "-99", "-inf"], p=[0.85, *[0.05] * 3]
            )
            backoff = format_number(rng.uniform(-1, 0.5)) if order < len(sections) else "0"
            lines += [f"{score}\t{text}" + rng.choice([f"\t{backoff}", "", "\t-0"])]
            lines += [" \x0c"] * (rng.random() < 0.05)
    path.unlink(missing_ok=True)
    path.write_bytes(rng.choice(["\n", "\r\n"]).join([*lines, "", "\\end\\", ""]).encode())
    ngrams = [[word for word in ngram if word != "<s>"] for ngram in lm.ngrams]
    return [ngrams[a] + ngrams[b] for a, b in rng.integers(len(ngrams), size=(40, 2))]


@settings(max_examples=150)
@given(seed=st.integers(0, 2**32), block_bytes=st.sampled_from([50, 1 << 20]))
def test_unusual_arpa_scores_match_kenlm(scratch_directory, seed, block_bytes):
    path = scratch_directory / "odd.arpa"
    sentences = write_unusual_arpa(np.random.default_rng(seed), path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compressed, "BLOCK_BYTES", block_bytes)
        actual, expected = score_words_with_both(path, sentences, build_binary(path, "-p", "30"))
    assert actual == expected


@pytest.mark.parametrize("binary_type", ["probing", "trie"])
@pytest.mark.parametrize("seed", range(8))
def test_binary_with_duplicate_words_matches_kenlm(tmp_path, binary_type, seed):
    rng = np.random.default_rng(seed)
    words = [f"w{number}" for number in range(5 * seed + 1)]
    text = BackoffLM(rng, words, 3).write(tmp_path / "lm.arpa").read_text()
    text = text.replace("\\1-grams:\n", "\\1-grams:\n0\t</s>\t-0.1\n-1\tw0\t-0.2\n-2\t<UNK>\n")
    text = re.sub(r"ngram 1=(\d+)", lambda count: f"ngram 1={int(count[1]) + 3}", text)
    (tmp_path / "lm.arpa").write_text(text)
    binary = build_binary(tmp_path / "lm.arpa", "-p", "9", binary_type)
    actual, expected = score_words_with_both(
        binary, rng.choice([*words, "other"], (40, 5)).tolist()
    )
    assert actual == expected
    assert sorted(load_lm(binary).list_words()) == sorted(["<s>", "</s>", "<unk>", *words])


def test_mutated_arpa_matches_kenlm_if_kenlm_loads_it(tmp_path):
    rng, path, loaded_count = np.random.default_rng(0), tmp_path / "lm.arpa", 0
    lm = BackoffLM(rng, ["a", "b", "c"], 4)
    # kenlm's tables have little capacity for the suffixes that a model lacks.
    lm.ngrams |= {g[start:]: (-1.5, -0.1) for g in lm.ngrams for start in range(1, len(g) - 1)}
    original_lines = lm.write(path).read_bytes().split(b"\n")
    sentences = rng.choice(["a", "b", "c", "other"], (20, 6)).tolist()
    replacements = [
        b"",
        b"a",
        b"b",
        b"<unk>",
        b"</s>",
        b"0",
        b"-inf",
        b"-1e99",
        b"-.5",
        b"a\0",
        b"\xff",
    ]
    for _ in range(600):
        lines, index = original_lines.copy(), rng.integers(len(original_lines))
        fields = re.split(rb"([ \t])", lines[index])
        fields[2 * rng.integers(len(fields) // 2 + 1)] = replacements[
            rng.integers(len(replacements))
        ]
        lines[index] = b"".join(fields)
        path.write_bytes(b"\n".join(lines))
        with contextlib.suppress(OSError, UnicodeDecodeError):  # Only kenlm raises these.
            actual, expected = score_words_with_both(path, sentences)
            assert actual == expected
            loaded_count += 1
    assert loaded_count > 100
