"""Incremental construction of KenLM's probing hash tables. `tables.py` describes the layout.

In the compiled functions, `ngram` is an array of word ids in text order. Its context is the n-gram
without its last word, and its suffixes lack words at the start.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fltop.lm.ngram import NgramModel, compute_probing_layout
from fltop.lm.tables import (
    NOT_FOUND,
    PREFETCH_DISTANCE,
    SIGN_BIT,
    UNIGRAMS,
    UNKNOWN_ID,
    VOCABULARY,
    extend_key,
    find_key,
    read_key,
)
from fltop.runtime.intrinsics import bitcast_to_float, bitcast_to_uint32, prefetch_item
from fltop.runtime.jit import inline, kernel, to_int64

BUCKETS_PER_ENTRY = 1.5  # KenLM's default.

_MISSING_UNKNOWN_SCORE = -100.0  # KenLM's score for an <unk> that the file lacks.
_UNKNOWN_WORDS = b"<unk>", b"<UNK>"
_UNKNOWN_KEYS = np.array([0xEA91E7561F5B392B, 0x7E163219007D2F54], np.uint64)  # Their `hash_word`.
_MAX_LOAD_FACTOR = 0.8
# The tables get the sizes that the header declares only after 1/16 of the n-grams has been read.
# Until then they grow on demand, so that a false header cannot cause a huge allocation.
_MAX_PREALLOCATION_RATIO = 16
_OK, _TABLE_FULL, _MISSING_CONTEXT = range(3)


@dataclass
class InvalidNgramError(Exception):
    row: int
    cause: str


@dataclass
class BuiltModel(NgramModel):
    counts: list[int]  # By order: the n-gram counts that the tables are sized for.


class ProbingBuilder:
    """Builds a model from n-grams in ascending order. Of duplicates, the first one is used.

    In the methods, `keys` are the `hash_word` of each word, and `weights` has the shape (rows, 2):
    the probability and the back-off.
    """

    def __init__(self, declared_counts: Sequence[int]) -> None:
        self._declared_counts = list(declared_counts)
        self._rows_until_preallocation = sum(declared_counts) // _MAX_PREALLOCATION_RATIO + 1
        self._entry_counts = np.zeros(len(declared_counts) + 1, np.int64)  # By order, from 2 on.
        self._word_list, self._has_unknown = bytearray(b"<unk>\0"), False
        self._model = _create_empty_model([0] * len(declared_counts))

    def add_unigrams(self, words: list[bytes], keys: np.ndarray, weights: np.ndarray) -> None:
        """Add `words`, whose `keys` have the shape (rows,), to the vocabulary."""
        self._preallocate_if_due(len(words))
        if self._model.vocab_size + len(words) > self._model.counts[0] + 1:
            self._grow_table(UNIGRAMS, self._model.vocab_size + len(words))
        model, is_unknown = self._model, np.isin(keys, _UNKNOWN_KEYS)
        word_ids = np.where(is_unknown, UNKNOWN_ID, model.vocab_size - 1 + (~is_unknown).cumsum())
        _insert_unigrams(model.cells, model.tables, keys, word_ids, weights)
        # A NUL byte terminates each word in the list, so one inside a word becomes invalid UTF-8.
        new_words = [word.replace(b"\0", b"\xff") for word in words if word not in _UNKNOWN_WORDS]
        self._word_list += b"\0".join([*new_words, b""])
        self._has_unknown |= len(new_words) < len(words)
        model.vocab_size += len(new_words)

    def add_ngrams(self, keys: np.ndarray, weights: np.ndarray) -> None:
        """Add n-grams of order 2 or higher, whose `keys` have the shape (rows, order)."""
        self._preallocate_if_due(len(keys))
        word_ids = self._model.lookup_keys(keys.ravel())
        unknown = np.flatnonzero(word_ids == UNKNOWN_ID)
        if len(missing := unknown[~np.isin(keys.ravel()[unknown], _UNKNOWN_KEYS)]):
            raise InvalidNgramError(
                int(missing[0]) // keys.shape[1], "a word is missing from the 1-grams"
            )
        ngrams, row = word_ids.reshape(keys.shape), 0
        while row < len(ngrams):
            model = self._model
            capacities = (model.tables["size"] * _MAX_LOAD_FACTOR).astype(np.int64)
            free = capacities - self._entry_counts
            status, row = _insert_ngrams(model.cells, model.tables, free, ngrams, weights, row)
            self._entry_counts = capacities - np.maximum(free, 0)
            if status == _MISSING_CONTEXT:
                raise InvalidNgramError(
                    row, "an n-gram's first words are missing from the order below it"
                )
            if status == _TABLE_FULL:
                order = int(free[2:].argmin()) + 2
                self._grow_table(order, int(self._entry_counts[order]) + 1)

    def finalize_model(self) -> BuiltModel:
        model = self._model
        model.word_list = bytes(self._word_list)
        if not self._has_unknown:  # The score's sign bit also says that no n-gram ends with it.
            model.cells.view(np.float32)[model.tables["start"][UNIGRAMS]] = _MISSING_UNKNOWN_SCORE
        return model

    def _preallocate_if_due(self, row_count: int) -> None:
        if 0 < self._rows_until_preallocation <= row_count:
            current_counts = [self._model.vocab_size - 1, *self._entry_counts[2:]]
            self._resize_tables(np.maximum(self._declared_counts, current_counts).tolist())
        self._rows_until_preallocation -= row_count

    def _grow_table(self, order: int, min_count: int) -> None:
        counts = self._model.counts.copy()
        counts[order - 1] = max(2 * counts[order - 1], min_count) + 8
        self._resize_tables(counts)

    def _resize_tables(self, counts: list[int]) -> None:
        """Move all entries into new tables that are sized for `counts` n-grams of each order."""
        old, new = self._model, _create_empty_model(counts)
        unigrams = old.cells[old.tables["start"][UNIGRAMS] :][: 2 * old.vocab_size]
        new.cells[new.tables["start"][UNIGRAMS] :][: len(unigrams)] = unigrams
        _rehash_tables(old.cells, old.tables, new.cells, new.tables)
        new.vocab_size, self._model = old.vocab_size, new


def _create_empty_model(counts: list[int]) -> BuiltModel:
    tables, cell_count = compute_probing_layout(0, counts, BUCKETS_PER_ENTRY)
    cells = np.zeros(cell_count, np.uint32)
    cells[tables["start"][UNIGRAMS] + 1] = SIGN_BIT  # The back-off of <unk>, if the file lacks it.
    return BuiltModel(cells, tables, 1, b"", counts)


@kernel
def _rehash_tables(
    cells: np.ndarray, tables: np.ndarray, new_cells: np.ndarray, new_tables: np.ndarray
) -> None:
    for index in range(len(tables)):
        table = tables[index]
        for bucket in range(0 if index == UNIGRAMS else to_int64(table.size)):
            cell = table.start + bucket * table.stride
            key = read_key(cells, cell)
            if key:
                new_cell = -find_key(new_cells, new_tables[index], key) - 2
                for offset in range(table.stride):
                    new_cells[new_cell + offset] = cells[cell + offset]


@kernel
def _insert_unigrams(
    cells: np.ndarray, tables: np.ndarray, keys: np.ndarray, ids: np.ndarray, weights: np.ndarray
) -> None:
    for row in range(len(keys)):
        cell = find_key(cells, tables[VOCABULARY], keys[row])
        if cell < 0 and ids[row] != UNKNOWN_ID:
            cells[_write_key(cells, -cell, keys[row])] = ids[row]
        cell = tables[UNIGRAMS].start + 2 * ids[row]
        cells[cell] = bitcast_to_uint32(weights[row, 0]) | SIGN_BIT
        cells[cell + 1] = _encode_backoff(weights[row, 1]) if len(tables) > 2 else SIGN_BIT


@kernel
def _insert_ngrams(
    cells: np.ndarray,
    tables: np.ndarray,
    free: np.ndarray,
    ngrams: np.ndarray,
    weights: np.ndarray,
    start_row: int,
) -> tuple[int, int]:
    """Insert `ngrams[start_row:]`, and return `(status, first row that is not inserted)`.

    `free[order]` is the remaining capacity of that table. Each insertion decrements it.
    """
    order = ngrams.shape[1]
    for row in range(start_row, len(ngrams)):
        # Prefetch the buckets of a later n-gram, of its longest suffix and of its context.
        later = ngrams[min(row + PREFETCH_DISTANCE, len(ngrams) - 1)]
        _prefetch_probe(cells, tables[order], _hash_ngram(later))
        _prefetch_probe(cells, tables[order - 1], _hash_ngram(later[1:]))
        _prefetch_probe(cells, tables[order - 1], _hash_ngram(later[: order - 1]))
        ngram = ngrams[row]
        if not (
            _mark_suffixes(cells, tables, free, ngram)
            and _insert_ngram(cells, tables, free, ngram, weights[row, 0], weights[row, 1]) >= 0
        ):
            return _TABLE_FULL, row
        if np.isnan(_mark_context(cells, tables, ngram[: order - 1])):
            return _MISSING_CONTEXT, row
    return _OK, len(ngrams)


@inline
def _prefetch_probe(cells: np.ndarray, table: Any, key: np.uint64) -> None:
    cell = table.start + to_int64(key % table.size) * table.stride
    prefetch_item(cells, cell)
    prefetch_item(cells, cell + 16)  # Linear probing often continues into the next cache line.


@inline
def _mark_suffixes(
    cells: np.ndarray, tables: np.ndarray, free: np.ndarray, ngram: np.ndarray
) -> bool:
    """Flag the suffixes of `ngram` as having a left extension. Return False if a table is full.

    `score_word` stops at the first missing suffix, and SRILM's pruning removes some. Those are
    inserted, with the score that backing off gives them.
    """
    start, cell = 0, NOT_FOUND
    while cell < 0:
        start += 1
        cell = _find_ngram(cells, tables, ngram[start:])
    probability = bitcast_to_float(cells[cell] | SIGN_BIT)
    cells[cell] &= ~SIGN_BIT
    for suffix_start in range(start - 1, 0, -1):
        backoff = _mark_context(cells, tables, ngram[suffix_start : len(ngram) - 1])
        probability += np.float32(0) if np.isnan(backoff) else backoff
        cell = _insert_ngram(cells, tables, free, ngram[suffix_start:], probability, np.float32(0))
        if cell < 0:
            return False
        cells[cell] &= ~SIGN_BIT
    return True


@inline
def _mark_context(cells: np.ndarray, tables: np.ndarray, ngram: np.ndarray) -> np.float32:
    """Flag `ngram` as having a right extension. Return its back-off, or NaN if it is missing."""
    cell = _find_ngram(cells, tables, ngram)
    if cell < 0:
        return np.float32(np.nan)
    if cells[cell + 1] == SIGN_BIT:
        cells[cell + 1] = 0
    return bitcast_to_float(cells[cell + 1])


@inline
def _insert_ngram(
    cells: np.ndarray,
    tables: np.ndarray,
    free: np.ndarray,
    ngram: np.ndarray,
    probability: np.float32,
    backoff: np.float32,
) -> int:
    """Insert `ngram` if it is new. Return its probability's cell, or -1 if the table is full."""
    order, key = len(ngram), _hash_ngram(ngram)
    cell = find_key(cells, tables[order], key)
    if cell > 0:
        return cell
    free[order] -= 1
    if free[order] < 0:
        return -1
    cell = _write_key(cells, -cell, key)
    cells[cell] = bitcast_to_uint32(probability) | SIGN_BIT
    if order < len(tables) - 1:
        cells[cell + 1] = _encode_backoff(backoff)
    return cell


@inline
def _find_ngram(cells: np.ndarray, tables: np.ndarray, ngram: np.ndarray) -> int:
    """Return the cell of the probability of `ngram`, or a negative number if it is missing."""
    if len(ngram) == 1:
        return tables[UNIGRAMS].start + 2 * ngram[0]
    return find_key(cells, tables[len(ngram)], _hash_ngram(ngram))


@inline
def _hash_ngram(ngram: np.ndarray) -> np.uint64:
    key = np.uint64(ngram[len(ngram) - 1])
    for index in range(len(ngram) - 2, -1, -1):
        key = extend_key(key, ngram[index])
    return key


@inline
def _write_key(cells: np.ndarray, value_cell: int, key: np.uint64) -> int:
    """Write `key` into the two cells before `value_cell`, and return `value_cell`."""
    cells[value_cell - 2], cells[value_cell - 1] = np.uint32(key), np.uint32(key >> np.uint64(32))
    return value_cell


@inline
def _encode_backoff(backoff: np.float32) -> np.uint32:
    return bitcast_to_uint32(backoff) if backoff else SIGN_BIT
