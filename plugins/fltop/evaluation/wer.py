"""Word and character error rates: text normalization, edit counts and word alignments."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise, zip_longest
from typing import Any

import regex
from rapidfuzz.distance import Editops, Levenshtein

from fltop.evaluation.transcripts import parse_transcripts
from fltop.files.text import FilePath, read_text
from fltop.vocabulary.normalization import UNSPACED, normalize_unicode, normalize_words

GAP = ""
WordPair = tuple[str, str]  # Aligned reference word and hypothesis word. Either may be GAP.

_MIN_SEGMENT_WORDS, _MIN_ANCHOR_WORDS = 1000, 4
_MAX_UNWINDOWED_LENGTH = 10_000

_SPACE_IN_UNSPACED_SCRIPT = regex.compile(
    f"(?<={UNSPACED.pattern}) (?={UNSPACED.pattern})", regex.V1
)
# Punctuation separates words, except inside contractions (don't) and numbers (3.5).
_PUNCTUATION = regex.compile(r"(?!(?<=[\p{L}\p{M}])'\p{L}|(?<=\d)[.,:]\d)\p{P}")


def split_words(
    *texts: str, keep_case: bool = False, keep_punctuation: bool = True
) -> list[list[str]]:
    """Normalize `texts`, a reference and its hypothesis, and return the words of each."""
    if not keep_punctuation:
        texts = tuple(_PUNCTUATION.sub(" ", normalize_unicode(text)) for text in texts)
    return (
        [normalize_unicode(text).split() for text in texts]
        if keep_case
        else normalize_words(*texts)
    )


def separate_unspaced_characters(text: str) -> str:
    """Make each character of an unspaced script in `text` a word, so that its WER is a CER."""
    return text if text.isascii() else UNSPACED.sub(r" \g<0> ", text)


def _join_characters(words: list[str]) -> str:
    """Join `words` for a CER, which counts spaces except inside an unspaced script."""
    return _SPACE_IN_UNSPACED_SCRIPT.sub("", " ".join(words))


@dataclass(frozen=True)
class ErrorCounts:
    """The Levenshtein edits from references to hypotheses, in words or in characters."""

    reference_length: int = 0
    insertions: int = 0
    deletions: int = 0
    substitutions: int = 0

    @property
    def errors(self) -> int:
        return self.insertions + self.deletions + self.substitutions

    @property
    def percent(self) -> float:
        return 100 * self.errors / self.reference_length

    def format_summary(self, metric: str = "WER") -> str:
        """Format the counts as Kaldi's compute-wer does, labelled with `metric`."""
        return (
            f"%{metric} {self.percent:.2f} [ {self.errors} / {self.reference_length}, "
            f"{self.insertions} ins, {self.deletions} del, {self.substitutions} sub ]"
        )


class ErrorAnalysis:
    """Error counts and word alignments of one system.

    Args:
        references, hypotheses: texts by utterance id. Only the ids in `hypotheses` are scored.
        tokenize: maps a reference and its hypothesis to their two word lists.
    """

    def __init__(
        self,
        references: Mapping[str, str],
        hypotheses: Mapping[str, str],
        tokenize: Callable[[str, str], list[list[str]]] = split_words,
    ) -> None:
        self.pairs = {key: tokenize(references[key], hypotheses[key]) for key in hypotheses}
        edits = {key: _find_edits(*pair) for key, pair in self.pairs.items()}
        self.by_utterance = {key: _count_edits(edits[key]) for key in edits}
        self.word_errors = _sum_counts(self.by_utterance.values())
        self.character_errors = _sum_counts(
            _count_edits(_find_edits(*segment))
            for key, pair in self.pairs.items()
            for segment in _split_character_segments(edits[key], *pair)
        )
        self.alignments = {key: _pair_words(edits[key], *self.pairs[key]) for key in edits}

    def count_confusions(self) -> list[tuple[WordPair, int]]:
        """Return each mismatched word pair with its count, in descending order of count."""
        pairs = (pair for alignment in self.alignments.values() for pair in alignment)
        return Counter(pair for pair in pairs if pair[0] != pair[1]).most_common()


def read_references(path: FilePath) -> dict[str, str]:
    """Read the `id word ...` or `word ... (id)` lines of `path` into texts by utterance id."""
    return parse_transcripts(read_text(path).split("\n"), path)


def count_utterance_errors(reference: str, hypothesis: str) -> ErrorCounts:
    """Count the word errors of `hypothesis`, ignoring letter case and Unicode form."""
    return _count_edits(_find_edits(*split_words(reference, hypothesis)))


def count_errors(references: Iterable[str], hypotheses: Iterable[str]) -> ErrorCounts:
    """Sum `count_utterance_errors` over `references` and `hypotheses`, paired in order."""
    pairs = zip(references, hypotheses, strict=True)
    return _sum_counts(count_utterance_errors(*pair) for pair in pairs)


def align_words(reference: list[str], hypothesis: list[str]) -> list[WordPair]:
    return _pair_words(_find_edits(reference, hypothesis), reference, hypothesis)


def _pair_words(edits: Editops, reference: list[str], hypothesis: list[str]) -> list[WordPair]:
    return [
        pair
        for opcode in edits.as_opcodes()
        for pair in zip_longest(
            reference[opcode.src_start : opcode.src_end],
            hypothesis[opcode.dest_start : opcode.dest_end],
            fillvalue=GAP,
        )
    ]


def format_alignment(alignment: list[WordPair]) -> str:
    """Format `alignment` as text, with each run of errors as (reference->hypothesis)."""
    parts = []
    for is_match, run in groupby(alignment, key=lambda pair: pair[0] == pair[1]):
        reference, hypothesis = (
            " ".join(filter(None, words)) or "*" for words in zip(*run, strict=True)
        )
        parts.append(reference if is_match else f"({reference}->{hypothesis})")
    return " ".join(parts)


def _find_edits(reference: Sequence[str], hypothesis: Sequence[str]) -> Editops:
    """Return a minimal edit script, in time proportional to length times errors."""
    if len(reference) > _MAX_UNWINDOWED_LENGTH:
        # Proving that no script is shorter takes a fraction of the time of finding the shortest.
        edits = _find_edits_in_windows(reference, hypothesis)
        cutoff = len(edits) - 1
        if not edits or Levenshtein.distance(reference, hypothesis, score_cutoff=cutoff) > cutoff:
            return edits
    return Levenshtein.editops(reference, hypothesis, score_hint=len(reference) // 16)


def _find_edits_in_windows(reference: Sequence[str], hypothesis: Sequence[str]) -> Editops:
    """Return an edit script that is nearly always minimal, in linear time for similar texts.

    A window's edits are kept up to a run of matches that is far from its arbitrary end.
    """
    edits: list[Any] = []
    start, other_start, size = 0, 0, _MIN_SEGMENT_WORDS
    while start < len(reference) or other_start < len(hypothesis):
        window = Levenshtein.editops(
            reference[start : start + size], hypothesis[other_start : other_start + size]
        )
        cuts = [
            (block.a + block.size // 2, block.b + block.size // 2)
            for block in window.as_matching_blocks()
            if block.size >= _MIN_ANCHOR_WORDS and max(block.a, block.b) < size * 3 // 4
        ]
        if max(window.src_len, window.dest_len) < size:
            cuts.append((size, size))  # The window includes the ends of both texts.
        stop, other_stop = cuts[-1] if cuts else (0, 0)
        edits += [
            (edit.tag, start + edit.src_pos, other_start + edit.dest_pos)
            for edit in window
            if edit.src_pos < stop
        ]
        start, other_start = start + stop, other_start + other_stop
        size = _MIN_SEGMENT_WORDS if cuts else 2 * size
    return Editops(edits, len(reference), len(hypothesis))


def _count_edits(edits: Editops) -> ErrorCounts:
    tags = [edit.tag for edit in edits]
    return ErrorCounts(edits.src_len, *map(tags.count, ("insert", "delete", "replace")))


def _split_character_segments(
    edits: Editops, reference: list[str], hypothesis: list[str]
) -> Iterator[tuple[str, str]]:
    """Yield pairs of texts for the CER, which is too slow to compute on a long text at once.

    A long pair is split in the middle of runs of words that match according to `edits`.
    """
    cuts = [(0, 0)]
    for block in edits.as_matching_blocks():
        if block.size >= _MIN_ANCHOR_WORDS and block.a - cuts[-1][0] >= _MIN_SEGMENT_WORDS:
            cuts.append((block.a + block.size // 2, block.b + block.size // 2))
    for starts, stops in pairwise([*cuts, (len(reference), len(hypothesis))]):
        reference_text, hypothesis_text = (
            # The previous word determines whether the segment starts with a space.
            _join_characters(words[max(start - 1, 0) : stop])[start and len(words[start - 1]) :]
            for words, start, stop in zip((reference, hypothesis), starts, stops, strict=True)
        )
        yield reference_text, hypothesis_text


def _sum_counts(counts: Iterable[ErrorCounts]) -> ErrorCounts:
    total = ErrorCounts(*map(sum, zip(*(vars(count).values() for count in counts), strict=True)))
    if not total.reference_length:
        raise ValueError("the references contain no words, so the WER is undefined")
    return total
