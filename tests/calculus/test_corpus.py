"""Reading corpora, and rejecting those outside the method's limits."""

import gzip
import json
import random
import tracemalloc
from collections import Counter
from pathlib import Path

import pytest

from fltop.calculus import Corpus, Utterance, read_utterances, recommend

MANIFESTS = Path(__file__).parent / "manifests"  # Written by lhotse 1.33.


def read_word_counts(path, format="auto"):
    return Corpus.from_utterances(read_utterances(path, format)).word_counts


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


@pytest.mark.parametrize(
    "format_line",
    [
        lambda i, text: text,
        lambda i, text: f"103-1240-{i:04} {text}",
        lambda i, text: f"sp0.9-spk_A/{i}\t{text}",
        lambda i, text: f"{i} {text}",
        lambda i, text: f"  utt{i}  {text.replace(' ', '  ')} \r\n\r",
        lambda i, text: text.replace(" ", "\u00a0"),
        lambda i, text: json.dumps({"id": i, "duration": 1, "text": text}),
    ],
)
@pytest.mark.parametrize("name", ["text", "text.gz"])
def test_read_utterances_gives_the_same_words_in_every_format(tmp_path, texts, format_line, name):
    content = "\n".join(format_line(i, text) for i, text in enumerate(texts)).encode("utf-8-sig")
    path = tmp_path / name
    path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert read_word_counts(path) == Counter(" ".join(texts).split())


def test_read_utterances_accepts_a_kaldi_line_without_text(tmp_path, texts):
    lines = [f"utt{i} {text}" for i, text in enumerate(["", *texts])]
    assert read_word_counts(write_lines(tmp_path / "text", lines)) == Counter(
        " ".join(texts).split()
    )


@pytest.mark.parametrize(
    "make_first_word",
    [
        lambda i: "utt_" + "".join("abcdefghij"[int(digit)] for digit in str(i)),
        lambda i: f"recording{i // 20}",
        lambda i: f"utt{i}" if i % 2 else "A",
        lambda i: f"utt{i},A",
    ],
)
def test_read_utterances_requires_a_format_for_ambiguous_ids(tmp_path, texts, make_first_word):
    path = write_lines(
        tmp_path / "text", (f"{make_first_word(i)} {text}" for i, text in enumerate(texts))
    )
    with pytest.raises(ValueError, match="--format kaldi"):
        read_word_counts(path)
    assert read_word_counts(path, "kaldi") == Counter(" ".join(texts).split())
    assert make_first_word(1) in read_word_counts(path, "text")


def test_recommend_warns_about_words_with_digits(texts):
    utterances = [*map(Utterance, texts), Utterance("HELLO (spk1-0042)")]
    assert "'(spk1-0042)'" in recommend(utterances, max_size=100).warnings[0]


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_recommend_warns_about_rare_characters_and_adds_one_piece_for_each(texts, model_type):
    clean, accented = (
        recommend(map(Utterance, [*texts, extra]), model_type, max_size=300)
        for extra in ("A", "ÉÜÑÖÄÇ")
    )
    assert clean.warnings == []
    assert "'É'" in accented.warnings[0]
    assert accented.size == pytest.approx(clean.size + 6, rel=0.15)


def test_read_utterances_reads_manifests_written_by_lhotse():
    expected = [Utterance("GOOD MORNING", 1.25), Utterance("ÇA VA", 0.5)]
    assert list(read_utterances(MANIFESTS / "supervisions.jsonl")) == expected
    # A MonoCut, a padded one, two appended, a PaddingCut and a MultiCut.
    assert list(read_utterances(MANIFESTS / "cuts.jsonl")) == expected * 5
    with pytest.raises(ValueError, match="supervisions with text"):
        read_word_counts(MANIFESTS / "recordings.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("text", b"\n \n", "is empty"),
        ("text", "CAFÉ".encode("latin-1"), "not UTF-8"),
        ("text", "A B".encode("utf-16-le"), "NUL byte"),
        ("text.gz", gzip.compress(b"A B\n" * 99)[:-9], "not a complete gzip"),
        ("text.gz", b"A B", "not a complete gzip"),
        ("a.jsonl", b'{"text": "A", "duration": 1}\n{"text": ', "line 2"),
        ("a.jsonl", b'{"text": "A"}', "no 'duration' field"),
        ("a.jsonl", b'{"text": "A", "duration": NaN}', "its duration is nan"),
        ("a.jsonl", b'{"text": 7, "duration": 1}', "its text is 7"),
        ("a.jsonl", b'{"text": "\\ud800", "duration": 1}', "surrogates"),
        ("a.jsonl", b'# exported\n{"text": "A", "duration": 1}', "line 1"),
        ("a.json", b'[\n {"text": "A", "duration": 1}\n]', "JSONL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_utterances_rejects_a_malformed_file(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_word_counts(tmp_path / name)


def test_corpus_rejects_a_small_text_despite_repeats(texts):
    with pytest.raises(ValueError, match=r"too small.*minimum is 5,000"):
        Corpus.from_utterances(map(Utterance, texts[:100] * 100))


@pytest.mark.parametrize(
    ("first_code_point", "count"), [(0x4E00, 3000), (0x0E01, 45)], ids=["Han", "Thai"]
)
def test_corpus_rejects_a_script_without_spaces(first_code_point, count):
    rng = random.Random(0)
    alphabet = [chr(first_code_point + i) for i in range(count)]
    with pytest.raises(ValueError, match="small alphabet and spaces"):
        Corpus.from_utterances(Utterance("".join(rng.choices(alphabet, k=25))) for _ in range(6000))


def test_corpus_rejects_single_character_words():
    rng, alphabet = random.Random(0), [chr(0x4E00 + i) for i in range(600)]
    with pytest.raises(ValueError, match="no more distinct words than characters"):
        Corpus.from_utterances(Utterance(" ".join(rng.choices(alphabet, k=25))) for _ in range(600))


@pytest.mark.parametrize("duration", [-1, float("nan")])
def test_corpus_rejects_an_invalid_duration(timed_utterances, duration):
    with pytest.raises(ValueError, match="'HI' has a duration of"):
        Corpus.from_utterances([*timed_utterances, Utterance("HI", duration)], frame_rate=25)


def test_corpus_rejects_a_word_over_the_length_limit(texts):
    with pytest.raises(ValueError, match="4,001 characters"):
        Corpus.from_utterances(map(Utterance, [*texts, "A" * 4001]))


def test_corpus_memory_does_not_grow_with_the_number_of_lines(texts):
    def measure_peak_memory(num_lines):
        pairs = (f"{texts[i % len(texts)]} {texts[i // len(texts)]}" for i in range(num_lines))
        tracemalloc.start()
        corpus = Corpus.from_utterances((Utterance(text, 60) for text in pairs), frame_rate=25)
        assert corpus.num_transcripts == num_lines
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(40_000) < 1.25 * measure_peak_memory(10_000)
