"""Exact Δ and Θ at every BPE size, from one training.

BPE learns its merges in sequence, so a smaller vocabulary is a prefix of a larger one. It encodes
a word by always applying the earliest merge that matches, so a smaller vocabulary applies the same
merges as the largest, up to the first piece that it lacks. Each distinct word is therefore encoded
once, and each merge is recorded with the smallest size that reaches it.

Piece ids here number the characters first and then the merges in order, so that the vocabulary of
size n is ids 0 to n - 1.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from sentencepiece import SentencePieceProcessor

from fltop.calculus.alignment import CtcLengths, RaggedArray, ShortUtterances
from fltop.calculus.corpus import Corpus
from fltop.calculus.curve import DEFAULT_MAX_SIZE, Curve, check_size_range, compute_imbalance
from fltop.calculus.trainer import (
    ICEFALL,
    CharacterVocabulary,
    TrainerOptions,
    list_pieces,
    train_model,
)


class BpeSweep:
    """Measures every BPE size from one training, and stores the results in `curve`.

    Args:
        corpus: the counted transcripts.
        options: sentencepiece's training options.
        max_size: the last size to measure. A small corpus may support fewer pieces.

    Example:
        sweep = BpeSweep(Corpus.from_utterances(read_utterances("data/train/text")), max_size=1000)
        print(sweep.curve.sizes, sweep.curve.theta)
        model = sweep.get_model(72)
    """

    def __init__(
        self, corpus: Corpus, options: TrainerOptions = ICEFALL, max_size: int = DEFAULT_MAX_SIZE
    ) -> None:
        self._corpus, self._options = corpus, options
        self.characters = characters = CharacterVocabulary(corpus, options)
        min_size = len(characters.pieces)
        check_size_range(min_size, max_size)
        pieces = list(dict.fromkeys(characters.pieces + list_pieces(self.get_model(max_size))))
        sizes = np.arange(min_size, len(pieces) + 1)

        # Starting from sentencepiece's encoding leaves user symbols and unknowns to it.
        merges, states = _trace_merges(
            characters.encoded_words, _build_merge_table(pieces, min_size), len(pieces)
        )
        initial_counts = corpus.count_tokens(characters.encoded_words, len(pieces))
        mask = characters.make_imbalance_mask(pieces)
        delta, theta = np.empty(len(sizes)), np.empty(len(sizes), np.int64)
        for i, counts in enumerate(_apply_merges(merges, initial_counts, corpus, sizes)):
            delta[i], theta[i] = compute_imbalance(counts[mask[: len(counts)]]), counts.sum()
        unalignable = None
        if (short_utterances := corpus.short_utterances) is not None:
            word_indices = short_utterances.find_word_indices(corpus.word_counts)
            num_unalignable = _count_unalignable(short_utterances, word_indices, states, sizes)
            unalignable = num_unalignable / corpus.num_utterances
        self.curve = Curve(sizes, delta, theta, unalignable)

    def get_model(self, size: int) -> SentencePieceProcessor:
        """Train and return the sentencepiece model of `size` pieces."""
        return train_model(self._corpus, "bpe", size, self._options)


class _Merges(NamedTuple):
    """In `word`, vocabularies of at least `min_size` pieces merge `left` and `right`."""

    word: np.ndarray
    min_size: np.ndarray
    left: np.ndarray
    right: np.ndarray
    merged: np.ndarray


class _WordStates(NamedTuple):
    """The `CtcLengths` of `word`, from `min_size` up to the `min_size` of its next state."""

    word: np.ndarray
    min_size: np.ndarray
    lengths: CtcLengths


def _build_merge_table(pieces: Sequence[str], num_characters: int) -> np.ndarray:
    """Return two rows: the sorted keys of pairs of pieces, and the ids of their concatenations.

    A key is `left * len(pieces) + right`. As in sentencepiece, any split of a piece matches.
    """
    piece_ids = {piece: i for i, piece in enumerate(pieces)}
    merges = {len(pieces) ** 2: len(pieces)}  # A sentinel for `searchsorted`.
    for piece in pieces[num_characters:]:
        for split in range(1, len(piece)):
            left, right = piece[:split], piece[split:]
            if left in piece_ids and right in piece_ids:
                merges[piece_ids[left] * len(pieces) + piece_ids[right]] = piece_ids[piece]
    return np.array(sorted(merges.items()), np.int64).T.copy()


def _find_merges(words: RaggedArray, table: np.ndarray, num_pieces: int) -> np.ndarray:
    """Return, per token of `words`, its merge with the next token, or `num_pieces` if none."""
    pairs = words.values.astype(np.int64) * num_pieces + np.roll(words.values, -1)
    indices = np.searchsorted(table[0], pairs)
    merged = np.where(table[0][indices] == pairs, table[1][indices], num_pieces)
    merged[words.ends - 1] = num_pieces
    return merged


def _trace_merges(
    words: RaggedArray, table: np.ndarray, num_pieces: int
) -> tuple[_Merges, _WordStates]:
    """Encode all `words` at once, one merge per word per iteration, and record every merge."""
    word_ids = np.arange(len(words.lengths), dtype=np.int32)
    min_size = np.zeros_like(word_ids)
    merges, states = [], []
    while len(word_ids):
        states.append((word_ids, min_size, *CtcLengths.from_sequences(words)))
        # The minimum key of a word is its earliest merge, and the leftmost among equal ones.
        tokens = words.values.copy()
        keys = _find_merges(words, table, num_pieces) * len(tokens) + np.arange(len(tokens))
        merged, position = np.divmod(np.minimum.reduceat(keys, words.starts), len(tokens))
        active = merged != num_pieces
        word_ids, position = word_ids[active], position[active]
        merged = merged[active].astype(np.int32)
        min_size = np.maximum(min_size[active], merged + 1)
        merges.append(_Merges(word_ids, min_size, tokens[position], tokens[position + 1], merged))

        tokens[position] = merged
        is_kept = active.repeat(words.lengths)
        is_kept[position + 1] = False
        words = RaggedArray(tokens[is_kept], words.lengths[active] - 1)
    word_ids, min_size, *lengths = map(np.concatenate, zip(*states, strict=True))
    return (
        _Merges(*map(np.concatenate, zip(*merges, strict=True))),
        _WordStates(word_ids, min_size, CtcLengths(*lengths)),
    )


def _apply_merges(
    merges: _Merges, counts: np.ndarray, corpus: Corpus, sizes: np.ndarray
) -> Iterator[np.ndarray]:
    """Update the character `counts` in place, and yield the token counts at each of `sizes`."""
    order = np.argsort(merges.min_size)
    tokens = np.column_stack([merges.left, merges.right, merges.merged])[order]
    changes = np.outer(corpus.frequencies[merges.word[order]], [-1, -1, 1])
    ends = np.searchsorted(merges.min_size[order], sizes, side="right").tolist()
    for size, start, end in zip(sizes.tolist(), [0, *ends[:-1]], ends, strict=True):
        np.add.at(counts, tokens[start:end].ravel(), changes[start:end].ravel())
        yield counts[:size]


def _count_unalignable(
    utterances: ShortUtterances, word_indices: np.ndarray, states: _WordStates, sizes: np.ndarray
) -> np.ndarray:
    """Return the number of `utterances` that CTC cannot align at each of `sizes`.

    `word_indices` maps their word ids to those of `states`. A new piece saves a frame wherever it
    is used, and needs a blank only after another use of itself. So an utterance that aligns at one
    size aligns at all larger ones, and a binary search finds the first such size.
    """
    stride = int(sizes[-1]) + 1
    state_keys = states.word.astype(np.int64) * stride + states.min_size
    order = np.argsort(state_keys, kind="stable")  # Of a word's states at one size, the last wins.
    state_keys = state_keys[order]

    newly_alignable = np.zeros(len(sizes) + 1, np.int64)  # The last bin is for "at no size".
    for batch in utterances.batches:
        word_keys = word_indices[batch.word_ids.values] * stride
        last_unalignable = np.full(len(batch.num_frames), -1)  # Indices into `sizes`.
        for bit in reversed(range(len(sizes).bit_length())):
            probe = np.minimum(last_unalignable + (1 << bit), len(sizes) - 1)
            keys = word_keys + sizes[probe].repeat(batch.word_ids.lengths)
            state_indices = order[np.searchsorted(state_keys, keys, side="right") - 1]
            is_unalignable = batch.find_unalignable(states.lengths, state_indices)
            last_unalignable = np.where(is_unalignable, probe, last_unalignable)
        newly_alignable += np.bincount(last_unalignable + 1, minlength=len(newly_alignable))
    return np.asarray(newly_alignable.sum() - np.cumsum(newly_alignable)[:-1])
