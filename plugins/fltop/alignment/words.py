"""Words with times and confidence, from the aligned tokens of a path."""

import copy
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import regex

from fltop.files.text import split_fields
from fltop.runtime.jit import inline, kernel, skip_type_dispatch
from fltop.search.backpointers import NO_ID
from fltop.vocabulary.normalization import IDEOGRAPHIC
from fltop.vocabulary.segmentation import SPACE, encode_code_points
from fltop.vocabulary.tokens import Tokens, decode_escaped_bytes

WORD_SPAN = np.dtype(
    [
        ("start", np.int32),  # As in `Word`.
        ("end", np.int32),
        ("confidence", np.float64),
        # The word's slice of the tokens' joined text. With a lexicon, `text_start` is the word id.
        ("text_start", np.int32),
        ("text_stop", np.int32),
        ("last_token", np.int32),  # The index of its last token that is not a separator.
        ("stop_token", np.int32),  # The index after the separators that follow it.
    ],
    align=True,
)

# The flags of a character of a token's text. A character without _IN_WORD is a space.
_IN_WORD, _STARTS_WORD, _ENDS_WORD = 1, 2, 4

# Multiplies the pause at the boundary that the positions of two labels suggest.
_LABEL_POSITION_WEIGHT = 4

# Token texts hold UTF-8 bytes as surrogate escapes.
_IDEOGRAPH_LEAD_BYTE = regex.compile("[\udce3-\udce9]")  # Of a Chinese character or kana.
_MARK_OR_CONTINUATION_BYTE = regex.compile(r"[\p{M}\udc80-\udcbf]")


@dataclass(slots=True)
class Word:
    """A word of a hypothesis or a stream.

    Attributes:
        text: the word.
        start: the first frame of its first token.
        end: the frame after the last one of its last token.
        confidence: the acoustic model's confidence in its spelling, from 0 to 1.

    Example:
        seconds = [0.02 * word.start for word in hypothesis.words]  # With frames of 20 ms.
    """

    __module__ = "fltop"  # Pickles store this path, so it must not depend on the layout.

    text: str
    start: int
    end: int
    confidence: float


class WordBoundaries(NamedTuple):
    """The characters of token `t` have the flags `flags[starts[t] : starts[t + 1]]`."""

    starts: np.ndarray
    flags: np.ndarray
    is_space: np.ndarray  # For each token, whether its text is only spaces.
    is_tag: np.ndarray  # For each token. A tag is a space that does not affect confidence.
    has_lexicon: bool  # If so, `flags` is unused: the aligned tokens mark where words end.


class WordReader:
    """Finds the words of a path in its tokens' text, or, after `with_lexicon`, by their ids."""

    def __init__(self, tokens: Tokens) -> None:
        self._token_texts, self._has_bytes = tokens.texts, tokens.has_bytes
        self._get_word_text: Callable[[int], str] | None = None
        self.boundaries = _build_word_boundaries(tokens)
        # One word can start with the token, and one on each side of each boundary within it.
        boundary_counts = np.append(0, (self.boundaries.flags != _IN_WORD).cumsum())
        self.max_words_per_token = 1 + 2 * int(
            np.diff(boundary_counts[self.boundaries.starts]).max()
        )

    def with_lexicon(self, get_word_text: Callable[[int], str]) -> "WordReader":
        """Return a reader for paths with word ids, which `get_word_text` maps to texts."""
        reader = copy.copy(self)
        reader._get_word_text, reader.max_words_per_token = get_word_text, 1
        reader.boundaries = self.boundaries._replace(has_lexicon=True)
        return reader

    def find_spans(self, aligned: np.ndarray) -> np.ndarray:
        """Return a WORD_SPAN for each word among the ALIGNED_TOKEN records `aligned`."""
        spans = np.empty(len(aligned) * self.max_words_per_token, WORD_SPAN)
        return spans[: _find_word_spans(self.boundaries, aligned, spans)]

    def build_words(self, spans: np.ndarray, token_ids: np.ndarray) -> list[Word]:
        """Return a `Word` for each of `spans`, which were found among `token_ids`."""
        # Each row is (start, end, confidence, text_start, text_stop, ...), as in WORD_SPAN.
        rows, get_word_text = spans.tolist(), self._get_word_text
        if get_word_text is not None:
            return [Word(get_word_text(row[3]), row[0], row[1], row[2]) for row in rows]
        text = "".join(map(self._token_texts.__getitem__, token_ids.tolist()))
        words = [Word(text[row[3] : row[4]], row[0], row[1], row[2]) for row in rows]
        for word in words if self._has_bytes else ():
            word.text = decode_escaped_bytes(word.text)
        return words


def _build_word_boundaries(tokens: Tokens) -> WordBoundaries:
    token_texts = tokens.texts
    starts, code_points = encode_code_points(token_texts)
    joined_text = "".join(token_texts)

    def find_offsets(pattern: regex.Pattern[str]) -> list[int]:
        return [match.start() for match in pattern.finditer(joined_text)]

    if tokens.marks_words:
        flags = np.where(code_points == SPACE, 0, _IN_WORD)
        flags[find_offsets(IDEOGRAPHIC)] |= _STARTS_WORD | _ENDS_WORD
        flags[find_offsets(_IDEOGRAPH_LEAD_BYTE)] |= _STARTS_WORD
    else:  # Each token is a word.
        flags = np.full(len(code_points), _IN_WORD)
        flags[starts[starts < len(flags)]] |= _STARTS_WORD
        flags[find_offsets(_MARK_OR_CONTINUATION_BYTE)] = _IN_WORD
        flags[code_points == SPACE] = 0
    is_space = np.array([set(text) == {" "} for text in token_texts])
    is_tag = np.isin(np.arange(len(token_texts)), tokens.tags)
    return WordBoundaries(starts, flags.astype(np.uint8), is_space, is_tag, False)


@skip_type_dispatch
@kernel
def _find_word_spans(boundaries: WordBoundaries, aligned: np.ndarray, spans: np.ndarray) -> int:
    return write_word_spans(boundaries, aligned, spans)


@inline
def write_word_spans(boundaries: WordBoundaries, aligned: np.ndarray, spans: np.ndarray) -> int:
    """Write a WORD_SPAN to `spans` for each word in `aligned`, and return their number."""
    if not boundaries.has_lexicon:
        return _write_spans_from_text(boundaries, aligned, spans)
    word_count = first = 0
    for last in range(len(aligned)):
        if aligned[last].word != NO_ID:
            spans[word_count].text_start = aligned[last].word
            _fill_word_span(boundaries, aligned, first, last, spans[word_count])
            word_count, first = word_count + 1, last + 1
    return word_count


@inline
def _write_spans_from_text(
    boundaries: WordBoundaries, aligned: np.ndarray, spans: np.ndarray
) -> int:
    word_count = text_offset = first = last = 0
    is_in_word = False
    for index in range(len(aligned)):
        token = aligned[index].token
        for flags in boundaries.flags[boundaries.starts[token] : boundaries.starts[token + 1]]:
            if flags & _IN_WORD:
                if flags & _STARTS_WORD or not is_in_word:
                    if word_count:
                        _fill_word_span(boundaries, aligned, first, last, spans[word_count - 1])
                    spans[word_count].text_start, first = text_offset, index
                    word_count += 1
                spans[word_count - 1].text_stop, last = text_offset + 1, index
            is_in_word = flags & (_IN_WORD | _ENDS_WORD) == _IN_WORD
            text_offset += 1
    if word_count:
        _fill_word_span(boundaries, aligned, first, last, spans[word_count - 1])
    return word_count


@inline
def _fill_word_span(
    boundaries: WordBoundaries, aligned: np.ndarray, first: int, last: int, span: Any
) -> None:
    """Set all of `span` but its text, for the word of the tokens `aligned[first : last + 1]`."""
    while first < last and boundaries.is_space[aligned[first].token]:
        first += 1
    while first < last and boundaries.is_space[aligned[last].token]:
        last -= 1
    # An uncertain separator lowers the confidence of the words on both sides.
    start, stop = first, last + 1
    while start and boundaries.is_space[aligned[start - 1].token]:
        start -= 1
    while stop < len(aligned) and boundaries.is_space[aligned[stop].token]:
        stop += 1
    confidence = 1.0
    for token in aligned[start:stop]:
        if not boundaries.is_tag[token.token]:
            confidence /= 1 + math.exp(-np.float64(token.margin))
    span.start, span.end, span.confidence = aligned[first].start, aligned[last].end, confidence
    span.last_token, span.stop_token = last, stop


class GraphWordSegmenter:
    """Matches the words of a path through a decoding graph with its tokens, by their spelling.

    The frame of an output label does not locate the word: a determinised graph outputs it once it
    is unambiguous, which can be after its first token or even within the next word. The
    frames are used only for a label that is not a spelling, such as <UNK> or a command's name.

    Args:
        tokens: the model's tokens.
        word_table: the word of each output label, or None if the graph is a CTC topology.
        lexicon_text: the content of a lexicon.txt. A word that it lacks is spelled as written.
    """

    def __init__(
        self, tokens: Tokens, word_table: Mapping[int, str] | None, lexicon_text: str
    ) -> None:
        self._tokens, self._word_table, self._lexicon_text = tokens, word_table, lexicon_text
        self._reader, self._token_texts = WordReader(tokens), tokens.texts
        self._is_space = self._reader.boundaries.is_space.tolist()
        self._token_letters = list(map(_normalize_letters, self._token_texts))

    def segment_words(
        self, aligned: np.ndarray, labels: np.ndarray, first_token: int = 0, stable_frames: int = 0
    ) -> tuple[list[Word], list[int]]:
        """Return the words of `aligned[first_token:]`, and each final word's last token index.

        `labels` has a row of `GraphOutput.labels` for each of those words. The first
        `stable_frames` frames of the path can no longer change. This overwrites `aligned["word"]`.
        """
        reader, texts = self._reader, []
        max_final_words = len(aligned) * reader.max_words_per_token
        stable_tokens = int(aligned["start"].searchsorted(stable_frames))
        if self._word_table is not None:
            texts = [self._word_table[label] for label in labels[:, 0].tolist()]
            max_final_words = min(
                self._mark_word_ends(aligned, texts, labels, first_token, stable_tokens),
                int(labels[:, 1].searchsorted(stable_frames)),
            )
            reader = reader.with_lexicon([*texts, ""].__getitem__)
        spans = reader.find_spans(aligned)
        words, last_tokens = [], []
        for word, (*_, last_token, stop_token) in zip(
            reader.build_words(spans, aligned["token"]), spans.tolist(), strict=True
        ):
            if word.text and last_token >= first_token:
                words.append(word)
                if stop_token < stable_tokens and len(words) <= max_final_words:
                    last_tokens.append(last_token)
        # The words for which no token is left have zero duration.
        end = aligned["end"].item(-1) if len(aligned) else 0
        words.extend(Word(text, end, end, 0.0) for text in texts[len(words) :])
        return words, last_tokens

    def _mark_word_ends(
        self,
        aligned: np.ndarray,
        texts: list[str],
        labels: np.ndarray,
        position: int,
        stable_tokens: int,
    ) -> int:
        """Match `texts` with the tokens from `position` on, and store each index at its last token.

        Tokens between words, such as silence, end in a dummy word with the index `len(texts)`.
        Return the number of leading words whose match read only the first `stable_tokens` tokens.
        """
        tokens, starts = aligned["token"].tolist(), aligned["start"].tolist()
        word_ends, stable_words = np.full(len(tokens), NO_ID), 0
        frames, entry_frames = labels[:, 1].tolist(), labels[:, 2].tolist()
        for index, (text, frame) in enumerate(zip(texts, frames, strict=True)):
            if (position := self._skip_spaces(tokens, position)) == len(tokens):
                break
            label_position = max(bisect_right(starts, frame) - 1, position)
            candidates = range(position, label_position + 1)
            start, stop, last_read = self._match_spelling(text, tokens, candidates)
            if start is None:
                start, stop, next_read = position, len(tokens), len(tokens)
                if index + 1 < len(texts):
                    is_leading = bisect_left(starts, frame) <= position
                    next_label = texts[index + 1], frames[index + 1]
                    stop, next_read = self._find_label_stop(
                        tokens, starts, label_position, is_leading, *next_label
                    )
                    # A loop over commands passes through a final state between any two of them.
                    entry = bisect_left(starts, entry_frames[index + 1])
                    if entry > position and self._is_boundary(tokens, entry):
                        stop, next_read = entry, max(next_read, entry)
                last_read = max(last_read, next_read)
            position = stop
            if start and word_ends[start - 1] == NO_ID:
                word_ends[start - 1] = len(texts)
            word_ends[position - 1] = index
            stable_words += stable_words == index and last_read < stable_tokens
        aligned["word"] = word_ends
        return stable_words

    def _skip_spaces(self, tokens: list[int], position: int) -> int:
        while position < len(tokens) and self._is_space[tokens[position]]:
            position += 1
        return position

    def _match_spelling(
        self, text: str, tokens: list[int], candidates: Iterable[int]
    ) -> tuple[int | None, int, int]:
        """Find the word `text` in `tokens`, at the first possible index among `candidates`.

        Return its start index or None, its stop index, and the highest index that was read.
        """
        last_read, letters = 0, self._token_letters
        spellings = self._spellings.get(text) or [_normalize_letters(text)]
        for start in candidates:
            max_stop = 0
            for suffix in spellings:
                stop = start
                while suffix and stop < len(tokens) and suffix.startswith(letters[tokens[stop]]):
                    suffix, stop = suffix.removeprefix(letters[tokens[stop]]), stop + 1
                max_stop, last_read = max(max_stop, 0 if suffix else stop), max(last_read, stop)
            if max_stop > start:
                return start, max_stop, last_read
        return None, 0, last_read

    def _find_label_stop(
        self,
        tokens: list[int],
        starts: list[int],
        label_position: int,
        is_leading: bool,
        next_text: str,
        next_frame: int,
    ) -> tuple[int, int]:
        """Return the stop index of a label that is no spelling, and the highest index read.

        It is a word boundary between this label's token, `label_position`, and the next label's:
        where `next_text` is spelled, or else at the longest pause. `is_leading` tells whether this
        label is on its first token. `starts` has the frame of each token.
        """
        first = self._skip_spaces(tokens, label_position + 1)
        last = max(bisect_right(starts, next_frame) - 1, first)
        if is_leading:  # The next label may be on an epsilon arc before its first token.
            last = self._skip_spaces(tokens, max(bisect_left(starts, next_frame), first))
        # A pause is one more than the number of frames between two words that begin no token.
        pauses, previous = {}, label_position
        while self._is_space[tokens[previous]]:
            previous -= 1
        for index in range(first, min(last + 1, len(tokens))):
            if not self._is_space[tokens[index]]:
                if self._is_boundary(tokens, index):
                    pauses[index] = 1 + starts[index] - starts[previous] - (index - previous)
                previous = index
        # Unless a graph is determinised, its labels are all on first or all on last tokens.
        suggested = last if is_leading else first if self._is_boundary(tokens, last + 1) else None
        if suggested in pauses:
            pauses[suggested] *= _LABEL_POSITION_WEIGHT
        stop, _, last_read = self._match_spelling(next_text, tokens, pauses)
        stop = stop or max(pauses, key=pauses.__getitem__, default=min(last, len(tokens)))
        return stop, max(last_read, last + 1)

    def _is_boundary(self, tokens: list[int], index: int) -> bool:
        return index >= len(tokens) or self._tokens.may_begin_word(*tokens[index - 1 : index + 1])

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings, ids, letters = defaultdict(list), self._tokens.ids, self._token_letters
        for word, *names in filter(None, map(split_fields, self._lexicon_text.split("\n"))):
            spellings[word].append("".join(letters[ids[name]] for name in names if name in ids))
        return spellings


def _normalize_letters(text: str) -> str:
    return text.casefold().replace(" ", "").replace("_", "")
