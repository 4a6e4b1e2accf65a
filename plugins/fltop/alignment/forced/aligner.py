"""The words and the lines of a transcript, with their times and scores."""

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate, chain, groupby, pairwise
from typing import NamedTuple

import numpy as np

from fltop.alignment.forced.anchors import UNTRANSCRIBED, find_gaps
from fltop.alignment.forced.gaps import search_gaps
from fltop.alignment.forced.spelling import TextSpeller, is_boundary, is_space
from fltop.alignment.words import Word
from fltop.options import PruningRule
from fltop.pruning import Pruner
from fltop.pruning.emissions import Array, is_tensor
from fltop.pruning.sparse_frames import SparseFrames
from fltop.runtime.jit import allocating_kernel, inline, skip_type_dispatch
from fltop.runtime.validation import RAISE_ON_ERROR, logger
from fltop.search.backpointers import NO_ID
from fltop.vocabulary.lexicon import Lexicon
from fltop.vocabulary.normalization import format_word_list
from fltop.vocabulary.tokens import Tokens

_ALIGNED_WORD = np.dtype(
    [
        ("start", np.int32),
        ("end", np.int32),  # 0 if the path skips the word.
        ("confidence", np.float64),  # While the path is read, the sum of the log-probabilities.
        ("frame_count", np.int32),  # Without blanks.
        ("letter_count", np.int32),
        # The untranscribed speech between the previous word of the path and this one.
        ("extra_start", np.int32),
        ("extra_end", np.int32),
        ("extra_letter_count", np.int32),
    ],
    align=True,
)

_RULE = PruningRule(restore_top_n=0)  # Its survivors only normalize the scores.


@dataclass(slots=True)
class Line:
    """A line of a transcript that `Decoder.align_text` has aligned.

    Attributes:
        text: the line.
        start: the first frame of its first word.
        end: the frame after its last word.
        score: from 0 to 1, the mean confidence of its letters. Untranscribed speech within the line
            counts as letters with confidence 0, and words that the tokens cannot spell are ignored.
        words: its words.

    Example:
        segments = [(line.start, line.end) for line in hypothesis.lines if line.score > 0.8]
    """

    __module__ = "fltop"  # Pickles store this path, so it must not depend on the layout.

    text: str
    start: int
    end: int
    score: float
    words: list[Word] = field(default_factory=list, repr=False)


class ForcedAlignment(NamedTuple):
    tokens: list[int]
    score: float  # The sum of the path's emissions, with the best token for untranscribed speech.
    words: list[Word]
    lines: list[Line]


class ForcedAligner:
    """Aligns transcripts with emissions. The arguments are those of `TextSpeller`. Thread-safe."""

    def __init__(self, tokens: Tokens, lexicon: Lexicon | None) -> None:
        self._tokens, self._speller = tokens, TextSpeller(tokens, lexicon)
        self._pruners: deque[Pruner] = deque()

    def align_text(self, emissions: Array, text: str) -> ForcedAlignment:
        """The arguments are those of `Decoder.align_text`."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, not {type(text).__name__}")
        # The gaps need the scores of arbitrary tokens, and a GPU would send only the best ones.
        emissions = emissions.cpu() if is_tensor(emissions) else emissions
        try:
            pruner = self._pruners.pop()
        except IndexError:
            pruner = Pruner(_RULE, self._tokens.blank, len(self._tokens.names), RAISE_ON_ERROR)
        alignment = self._align_frames(pruner.prune(emissions), text)
        self._pruners.append(pruner)
        return alignment

    def _align_frames(self, sparse: SparseFrames, text: str) -> ForcedAlignment:
        lines, line_words, symbols, has_spaces = self._speller.spell_text(text)
        trie = self._speller.trie
        if not lines:
            return ForcedAlignment([], float(sparse.frames["best"].sum()), [], [])
        path, gaps, statistics = find_gaps(sparse, trie, symbols, has_spaces)
        if len(gaps):
            search_gaps(sparse, trie, symbols, gaps, statistics, path)

        texts = list(chain.from_iterable(line_words))
        aligned = np.zeros(len(texts) + 1, _ALIGNED_WORD)  # The last is the end of the text.
        tokens, score = _read_words(sparse, symbols, path, aligned)
        ends = aligned["end"].tolist()
        words = list(
            map(Word, texts, aligned["start"].tolist(), ends, aligned["confidence"].tolist())
        )
        line_starts = np.array([0, *accumulate(map(len, line_words))], np.int64)
        if 0 in ends[:-1]:
            self._interpolate_skipped_words(words, aligned, set(line_starts.tolist()), len(path))
        bounds, scores = pairwise(line_starts.tolist()), _score_lines(aligned, line_starts).tolist()
        aligned_lines = [
            Line(line, words[start].start, words[stop - 1].end, line_score, words[start:stop])
            for line, (start, stop), line_score in zip(lines, bounds, scores, strict=True)
        ]
        return ForcedAlignment(tokens.tolist(), score, words, aligned_lines)

    def _interpolate_skipped_words(
        self, words: list[Word], aligned: np.ndarray, line_starts: set[int], frame_count: int
    ) -> None:
        """Divide the frames between two aligned words among the skipped words, by their length.

        This also removes the unspellable words, and their speech, from the counts in `aligned`.
        """
        skipped = np.flatnonzero(aligned["end"][:-1] == 0).tolist()
        unspellable = self._speller.find_unspellable_words(list({words[i].text for i in skipped}))
        if 2 * sum(words[index].text in unspellable for index in skipped) > len(words):
            examples = format_word_list(sorted(unspellable))
            logger.warning("the tokens cannot spell most words of the text: %s", examples)
        for _, group in groupby(enumerate(skipped), lambda item: item[1] - item[0]):
            indices = [index for _, index in group]
            first, stop = indices[0], indices[-1] + 1
            start = words[first - 1].end if first else 0
            end = words[stop].start if stop < len(words) else frame_count
            *_, extra_start, extra_end, _ = aligned.item(stop)
            is_unspellable = [words[index].text in unspellable for index in indices]
            # The pauses around the speech belong only to unspellable words within a line.
            if extra_end and (first in line_starts or not is_unspellable[0]):
                start = extra_start
            if stop in line_starts or not is_unspellable[-1]:
                end = extra_end or start
            elif first in line_starts and not extra_end:
                start = end
            offsets = [0, *accumulate(len(words[index].text) for index in indices)]
            frames = [start + (end - start) * offset // offsets[-1] for offset in offsets]
            for index, (word_start, word_end) in zip(indices, pairwise(frames), strict=True):
                words[index].start, words[index].end = word_start, word_end
            if any(is_unspellable):
                aligned["letter_count"][first:stop][is_unspellable] = 0
                aligned["extra_letter_count"][stop] = 0


@skip_type_dispatch
@allocating_kernel
def _read_words(
    sparse: SparseFrames, symbols: np.ndarray, path: np.ndarray, words: np.ndarray
) -> tuple[np.ndarray, float]:
    """Fill the zeroed _ALIGNED_WORD records `words` from `path`. Return its tokens and score."""
    word_indices, word_index = np.empty(len(symbols), np.int32), NO_ID
    for position, symbol in enumerate(symbols):
        word_index += is_boundary(symbol)
        word_indices[position] = NO_ID if is_space(symbol) else word_index
        words[word_index].letter_count += not is_space(symbol)
    tokens, token_count, score, blank_loss = np.empty(len(path), np.int32), 0, 0.0, 0.0
    first_word = stop_word = extra_start = extra_end = extra_letter_count = 0
    for frame in range(len(path)):
        record = path[frame]
        score += sparse.frames[frame].best - (0 if record.start == UNTRANSCRIBED else record.loss)
        if record.start == UNTRANSCRIBED:
            extra_start, extra_end = extra_start if extra_end else frame, frame + 1
            extra_letter_count += record.stop
        if record.token == sparse.pruned.blank:
            blank_loss += record.loss
            continue
        if record.start >= 0 or frame == 0 or record.token != path[frame - 1].token:
            tokens[token_count], token_count = record.token, token_count + 1
            first_word = stop_word = 0
            for position in range(max(record.start, 0), record.stop):
                if word_indices[position] != NO_ID:
                    first_word = first_word if stop_word else word_indices[position]
                    stop_word = word_indices[position] + 1
        for word_index in range(first_word, stop_word):
            word = words[word_index]
            if not word.end:
                word.start, word.extra_letter_count = frame, extra_letter_count
                word.extra_start, word.extra_end = extra_start, extra_end
                blank_loss, extra_start, extra_end, extra_letter_count = 0.0, 0, 0, 0
            word.confidence -= record.loss + blank_loss + _compute_log_normalizer(sparse, frame)
            word.end, word.frame_count, blank_loss = frame + 1, word.frame_count + 1, 0.0
    words[-1].extra_start, words[-1].extra_end = extra_start, extra_end
    for word in words:
        word.confidence = math.exp(word.confidence / word.frame_count) if word.end else 0.0
    return tokens[:token_count], score


@inline
def _compute_log_normalizer(sparse: SparseFrames, index: int) -> float:
    """Return -log of the probability of a frame's best token, among blank and the survivors."""
    frame = sparse.frames[index]
    total = math.exp(frame.blank - frame.best)
    for survivor in sparse.survivors[frame.first : frame.first + frame.count]:
        total += 1.0 if survivor.score == frame.best else math.exp(survivor.score - frame.best)
    return math.log(total)


@skip_type_dispatch
@allocating_kernel
def _score_lines(words: np.ndarray, line_starts: np.ndarray) -> np.ndarray:
    scores = np.empty(len(line_starts) - 1)
    for line in range(len(scores)):
        total, letter_count, has_started = 0.0, 0, False
        for word in words[line_starts[line] : line_starts[line + 1]]:
            total += word.confidence * word.letter_count
            letter_count += word.letter_count + word.extra_letter_count * has_started
            has_started |= word.end > 0
        scores[line] = total / max(letter_count, 1)
    return scores
