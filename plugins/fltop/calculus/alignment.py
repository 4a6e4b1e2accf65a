"""Which utterances CTC cannot align: it needs a frame per token, and a blank between equal ones."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np


class RaggedArray(NamedTuple):
    """Non-empty rows of integers, concatenated in `values`, with the length of each row."""

    values: np.ndarray
    lengths: np.ndarray

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[int]]) -> "RaggedArray":
        values = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        return cls(values, np.fromiter(map(len, rows), np.int64))

    @property
    def starts(self) -> np.ndarray:
        return self.ends - self.lengths

    @property
    def ends(self) -> np.ndarray:
        return np.cumsum(self.lengths)


class CtcLengths(NamedTuple):
    """Per token sequence: the fewest frames that align it, and its first and last token."""

    min_frames: np.ndarray
    first_token: np.ndarray
    last_token: np.ndarray

    @classmethod
    def from_sequences(cls, sequences: RaggedArray) -> "CtcLengths":
        tokens = sequences.values
        return cls(np.ones_like(tokens), tokens, tokens).concatenate_rows(sequences)

    def concatenate_rows(self, rows: RaggedArray) -> "CtcLengths":
        """Concatenate these sequences, one per value of `rows`, into one sequence per row."""
        starts = rows.starts
        needs_blank = self.first_token == np.roll(self.last_token, 1)
        needs_blank[starts] = False
        min_frames = np.add.reduceat(self.min_frames + needs_blank, starts)
        return CtcLengths(min_frames, self.first_token[starts], self.last_token[rows.ends - 1])


class UtteranceBatch(NamedTuple):
    word_ids: RaggedArray  # One row per utterance, with the ids of `ShortUtterances.word_ids`.
    num_frames: np.ndarray

    def find_unalignable(self, lengths: CtcLengths, indices: np.ndarray) -> np.ndarray:
        """Return a mask over the utterances. `indices` maps each running word to `lengths`."""
        word_lengths = CtcLengths(*(column[indices] for column in lengths))
        return word_lengths.concatenate_rows(self.word_ids).min_frames > self.num_frames


class ShortUtterances:
    """The utterances that have too few frames to be aligned character by character.

    Every vocabulary can align the other utterances, so they are not stored.
    """

    def __init__(self, frame_rate: float) -> None:
        self.frame_rate = frame_rate
        self.word_ids: dict[str, int] = {}
        self.batches: list[UtteranceBatch] = []

    def add_batch(self, utterances: Sequence[tuple[str, float | None]]) -> None:
        """Store those of `utterances`, (text, duration in seconds) pairs, that are too short."""
        texts = [f" {text}" for text, _ in utterances]
        code_points = np.frombuffer("".join(texts).encode("utf-32-le"), np.int32)
        characters = RaggedArray(code_points, np.fromiter(map(len, texts), np.int64))
        num_frames = np.array([self._count_frames(*utterance) for utterance in utterances])
        is_short = CtcLengths.from_sequences(characters).min_frames > num_frames
        rows = [
            [self.word_ids.setdefault(word, len(self.word_ids)) for word in text.split(" ")]
            for text, _ in itertools.compress(utterances, is_short.tolist())
        ]
        if rows:
            self.batches.append(UtteranceBatch(RaggedArray.from_rows(rows), num_frames[is_short]))

    def find_word_indices(self, corpus_words: Iterable[str]) -> np.ndarray:
        """Return, for each id in `word_ids`, the index of that word in `corpus_words`."""
        indices = {word: i for i, word in enumerate(corpus_words) if word in self.word_ids}
        return np.array([indices[word] for word in self.word_ids], np.int64)

    def _count_frames(self, text: str, duration: float | None) -> float:
        if duration is None:
            raise ValueError("a frame rate needs durations, so the corpus must be lhotse manifests")
        if not duration >= 0:
            raise ValueError(f"{text[:40]!r} has a duration of {duration}; it must be >= 0")
        # The epsilon absorbs rounding error: 1.16 * 25 < 29 in floating point.
        return float(np.floor(duration * self.frame_rate + 1e-6))
