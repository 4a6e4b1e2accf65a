"""Reading transcripts (plain text, Kaldi `text`, lhotse), and counting their words in one pass."""

import gzip
import itertools
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sentencepiece

from fltop.calculus.alignment import RaggedArray, ShortUtterances
from fltop.files.text import FilePath

# Below these, the smallest token counts are close to zero and Δ is noise.
MIN_WORDS = 5_000
MIN_DISTINCT_WORDS = 500
# Above these, the rarest token occurs once at every size, or spaces separate clauses.
MAX_ALPHABET_SIZE = 1_000
MAX_MEAN_WORD_LENGTH = 20
# Limits on memory and time.
MAX_DISTINCT_WORDS = 5_000_000
MAX_WORD_LENGTH = 4_000
MAX_STORED_CHARACTERS = 250_000_000

_UTTERANCES_PER_BATCH = 4096

_FORMATS = ("auto", "text", "kaldi", "lhotse")

_NUM_DETECTION_LINES = 2000
# In fewer lines than this, plain text too may begin every line with a different word.
_MIN_LINES_FOR_UNIQUENESS = 50
_JSON_OBJECT = re.compile(r'\[?\s*\{\s*("[^"]*"\s*:|$)')
_UTTERANCE_ID = re.compile(r"(?=\D*\d)[\w.:/@#+=~-]+")


class Utterance(NamedTuple):
    """One transcript.

    Args:
        text: the words, separated by spaces.
        duration: in seconds. Only the CTC alignment check needs it.

    Example:
        utterances = [Utterance("HELLO WORLD", 1.2), Utterance("GOOD MORNING", 0.9)]
    """

    text: str
    duration: float | None = None


def read_utterances(path: FilePath, format: str = "auto") -> Iterator[Utterance]:
    """Yield a file's utterances in one pass.

    Args:
        path: a UTF-8 file. A name that ends in `.gz` is decompressed.
        format: "text", "kaldi" (an id starts each line), "lhotse" (a JSONL manifest), or "auto",
            which detects the format and raises ValueError if it is ambiguous.

    Example:
        for text, duration in read_utterances("cuts_train.jsonl.gz"):
            print(duration, text)
    """
    if format not in _FORMATS:
        raise ValueError(f"format must be one of {', '.join(_FORMATS)}, not {format!r}")
    lines = _read_numbered_lines(path)
    head = list(itertools.islice(lines, _NUM_DETECTION_LINES))
    if not head:
        raise ValueError(f"{path} is empty")
    if format == "auto":
        format = _detect_format(path, [line for _, line in head])
    for line_number, line in itertools.chain(head, lines):
        if format == "text":
            yield Utterance(line)
        elif format == "kaldi":
            yield Utterance("".join(line.split(maxsplit=1)[1:]))
        else:
            try:
                yield from _parse_supervisions(json.loads(line))
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                cause = f"no {error} field" if isinstance(error, KeyError) else error
                raise ValueError(
                    f"{path}, line {line_number}: "
                    f"not a lhotse cut or supervision in JSONL ({cause})"
                ) from None


def _read_numbered_lines(path: FilePath) -> Iterator[tuple[int, str]]:
    """Yield the number and the stripped text of each non-blank line."""
    opener: Any = gzip.open if Path(path).suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            for line_number, line in enumerate(file, 1):
                if "\0" in line:
                    raise ValueError(
                        f"{path}, line {line_number}: a NUL byte; save it as UTF-8 text"
                    )
                if line := line.strip():
                    yield line_number, line
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is not a complete gzip file ({error})") from None


def _detect_format(path: FilePath, lines: Sequence[str]) -> str:
    """Detect the format of `lines`. Raise ValueError if their first words may or may not be ids."""
    if any(map(_JSON_OBJECT.match, lines)):
        return "lhotse"
    first_words = [line.split(maxsplit=1)[0] for line in dict.fromkeys(lines)]
    id_fraction = np.mean([bool(_UTTERANCE_ID.fullmatch(word)) for word in first_words])
    mostly_unique = len(set(first_words)) / len(first_words) > 0.9
    if id_fraction > 0.99 and mostly_unique:
        return "kaldi"
    if id_fraction > 0.1 or (mostly_unique and len(first_words) >= _MIN_LINES_FOR_UNIQUENESS):
        raise ValueError(
            f"{path}: cannot tell whether first words such as {first_words[-1][:40]!r} are "
            "utterance ids; pass --format kaldi to drop them or --format text to count them"
        )
    return "text"


def _parse_supervisions(entry: Any) -> Iterator[Utterance]:
    """Yield the transcribed supervisions of one manifest entry."""
    if not isinstance(entry, dict):
        raise ValueError("each line must contain one JSON object")
    if "tracks" in entry:  # A MixedCut.
        for track in entry["tracks"]:
            yield from _parse_supervisions(track["cut"])
    elif "supervisions" in entry:
        for supervision in entry["supervisions"]:
            yield from _parse_supervisions(supervision)
    elif entry.get("text") is not None:
        text, duration = entry["text"], entry["duration"]
        if not isinstance(text, str) or "\0" in text:
            raise ValueError(f"its text is {text!r}, not a string without NUL")
        if type(duration) not in (int, float) or not 0 <= duration < np.inf:
            raise ValueError(f"its duration is {duration!r}, not a finite number >= 0")
        text.encode()  # Raises for a lone surrogate, which JSON allows and tokenizers do not.
        yield Utterance(text, duration)


@dataclass
class Corpus:
    """Word counts of normalised transcripts. Build one with `Corpus.from_utterances`.

    Args:
        word_counts: the number of occurrences of each word.
        num_utterances: the number of utterances read.
        num_transcripts: the number of transcripts counted, by default without repeats.
        sentences: the counted transcripts, if `keep_sentences` was set.
        short_utterances: the utterances with too few frames for their characters, if a
            `frame_rate` was set.

    Example:
        corpus = Corpus.from_utterances(read_utterances("data/train/text"))
        print(corpus.num_words, corpus.num_distinct_words)
    """

    word_counts: Counter[str] = field(default_factory=Counter)
    num_utterances: int = 0
    num_transcripts: int = 0
    sentences: list[str] | None = None
    short_utterances: ShortUtterances | None = None

    @classmethod
    def from_utterances(
        cls,
        utterances: Iterable[Utterance],
        *,
        frame_rate: float | None = None,
        keep_sentences: bool = False,
        keep_repeats: bool = False,
        for_calculus: bool = True,
    ) -> "Corpus":
        """Count the words of `utterances`. A repeated transcript counts once.

        Args:
            utterances: the transcripts. They are iterated once.
            frame_rate: the acoustic model's output frames per second, for the CTC alignment
                check. That check includes repeats, since a speed-perturbed copy has fewer frames.
            keep_sentences: also store the text, which unigram training needs.
            keep_repeats: count repeated transcripts, as the papers do.
            for_calculus: raise ValueError for a corpus on which the method is meaningless.
        """
        if frame_rate is not None and not 1 <= frame_rate < np.inf:
            raise ValueError(
                "the frame rate must be at least 1, in frames per second (25 for 40 ms frames), "
                f"not {frame_rate}"
            )
        corpus = cls(short_utterances=None if frame_rate is None else ShortUtterances(frame_rate))
        seen_texts = _TextHashSet()
        sentences: list[str] = []
        stored_characters = 0
        for batch in _normalize_in_batches(utterances):
            corpus.num_utterances += len(batch)
            if corpus.short_utterances is not None:
                corpus.short_utterances.add_batch(batch)
            texts = [utterance.text for utterance in batch]
            if not keep_repeats:
                texts = seen_texts.add_unseen(texts)
            corpus.num_transcripts += len(texts)
            corpus.word_counts.update(itertools.chain.from_iterable(t.split(" ") for t in texts))
            if keep_sentences:
                sentences += texts
                stored_characters += sum(map(len, texts))
            if corpus.num_distinct_words > MAX_DISTINCT_WORDS:
                raise ValueError(f"over {MAX_DISTINCT_WORDS:,} distinct words; pass a sample")
            if stored_characters > MAX_STORED_CHARACTERS:
                raise ValueError(
                    f"over {MAX_STORED_CHARACTERS:,} characters, too many to train unigram models "
                    "on; pass a sample, or use BPE"
                )
        if keep_sentences:
            corpus.sentences = sorted(sentences)  # Unigram training depends on their order.
        if not corpus.word_counts:
            raise ValueError("no transcripts found; a manifest must contain supervisions with text")
        if len(longest_word := max(corpus.word_counts, key=len)) > MAX_WORD_LENGTH:
            raise ValueError(
                f"the word {longest_word[:20]!r}... has {len(longest_word):,} characters; "
                f"the limit is {MAX_WORD_LENGTH:,}"
            )
        if for_calculus:
            corpus._check_method_limits()
        return corpus

    @property
    def num_distinct_words(self) -> int:
        return len(self.word_counts)

    @cached_property
    def frequencies(self) -> np.ndarray:
        """The values of `word_counts`, in its order."""
        return np.fromiter(self.word_counts.values(), np.int64)

    @property
    def num_words(self) -> int:
        return int(self.frequencies.sum())

    @cached_property
    def character_counts(self) -> dict[str, int]:
        """The occurrences of each character. Each word adds one space, sentencepiece's `▁`."""
        text = "".join(f" {word}" for word in self.word_counts)
        weights = np.repeat(self.frequencies, [len(word) + 1 for word in self.word_counts])
        counts = np.bincount(np.frombuffer(text.encode("utf-32-le"), np.uint32), weights)
        return {chr(code): int(counts[code]) for code in np.flatnonzero(counts)}

    @property
    def num_characters(self) -> int:
        return sum(self.character_counts.values())

    def count_tokens(self, encoded_words: RaggedArray, vocab_size: int) -> np.ndarray:
        """Return (vocab_size,) counts. `encoded_words` has a row per key of `word_counts`."""
        weights = self.frequencies.repeat(encoded_words.lengths)
        return np.bincount(encoded_words.values, weights, minlength=vocab_size).astype(np.int64)

    def _check_method_limits(self) -> None:
        alphabet_size = len(self.character_counts)
        mean_word_length = self.num_characters / self.num_words - 1
        if alphabet_size > MAX_ALPHABET_SIZE or mean_word_length > MAX_MEAN_WORD_LENGTH:
            raise ValueError(
                "the method needs a small alphabet and spaces between words, but the corpus has "
                f"{alphabet_size:,} distinct characters (at most {MAX_ALPHABET_SIZE:,}) and a mean "
                f"word length of {mean_word_length:.0f} (at most {MAX_MEAN_WORD_LENGTH}); for "
                "scripts such as Chinese, use characters or bytes as tokens"
            )
        if MIN_DISTINCT_WORDS <= self.num_distinct_words <= alphabet_size:
            raise ValueError(
                "the corpus has no more distinct words than characters "
                f"({self.num_distinct_words:,} and {alphabet_size:,}), so there is nothing to merge"
            )
        if self.num_words < MIN_WORDS or self.num_distinct_words < MIN_DISTINCT_WORDS:
            raise ValueError(
                f"the corpus is too small: without repeated transcripts it has {self.num_words:,} "
                f"words, {self.num_distinct_words:,} of them distinct, and the minimum is "
                f"{MIN_WORDS:,} and {MIN_DISTINCT_WORDS:,}"
            )


def _normalize_in_batches(utterances: Iterable[Utterance]) -> Iterator[list[Utterance]]:
    """Apply sentencepiece's default normalisation, and drop the utterances that become empty."""
    normalizer = sentencepiece.SentencePieceNormalizer(
        rule_name="nmt_nfkc",
        add_dummy_prefix=False,
        escape_whitespaces=False,
        remove_extra_whitespaces=True,
    )

    def normalize_text(text: str) -> str:
        if text.isascii() and text.isprintable() and "  " not in text:
            return text.strip()  # The normalizer's result, several times faster.
        return str(normalizer.normalize(text))

    normalized = (Utterance(normalize_text(text), duration) for text, duration in utterances)
    non_empty = (utterance for utterance in normalized if utterance.text)
    while batch := list(itertools.islice(non_empty, _UTTERANCES_PER_BATCH)):
        yield batch


class _TextHashSet:
    """A set of texts, stored as their sorted hashes: eight bytes per text."""

    def __init__(self) -> None:
        self._hashes = np.array([np.iinfo(np.int64).max])  # A sentinel for `searchsorted`.

    def add_unseen(self, texts: Sequence[str]) -> list[str]:
        """Add `texts`, and return those that were not in the set, in order."""
        hashes, text_indices = np.unique(np.fromiter(map(hash, texts), np.int64), return_index=True)
        positions = np.searchsorted(self._hashes, hashes)
        is_new = self._hashes[positions] != hashes
        self._hashes = np.insert(self._hashes, positions[is_new], hashes[is_new])
        return [texts[i] for i in np.sort(text_indices[is_new])]
