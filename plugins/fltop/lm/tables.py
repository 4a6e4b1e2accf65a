"""KenLM's two memory layouts of an n-gram model, and compiled look-ups in both.

A model is one array of 32-bit `cells`. `tables[n]` describes where the n-grams are in it, and
`tables[0]` the vocabulary. A word's key is its MurmurHash64A, and <unk> has id 0. A look-up starts
at the 1-gram of the last word, and extends it to the left, one word at a time.

**Probing** uses hash tables with linear probing. An ARPA file is also loaded into this layout:

    vocabulary   (key, key, word id)
    unigrams     (probability, back-off) for each word id
    n-grams      (key, key, probability, back-off), the highest order without back-off

The sign bit of a probability is cleared if the n-gram has a left extension.

**A trie** has the words' keys in sorted order, and for each order an array of bit-packed entries
(word, probability, back-off, pointer). The left extensions of an entry are contiguous in the next
array and sorted by word, from the entry's pointer up to the pointer of the following entry.

In both layouts, a zero back-off has its sign bit set if the n-gram has no right extension. The
`position` of an n-gram is the cell of its probability for probing, and its entry index for a trie.
"""

from typing import Any

import numpy as np

from fltop.runtime.intrinsics import load_bits, prefetch_item
from fltop.runtime.jit import inline, to_int64

UNKNOWN_ID = 0
SIGN_BIT = np.uint32(1 << 31)
VOCABULARY, UNIGRAMS = 0, 1  # Indices into `tables`.
NOT_FOUND = -1
PREFETCH_DISTANCE = 16  # In rows, for a series of look-ups.

# A bit field of a trie's entry. If `codebook` is not 0, the value indexes a table at that cell.
FIELD = np.dtype([("offset", np.int64), ("bits", np.int64), ("codebook", np.int64)], align=True)

TABLE = np.dtype(
    [
        ("start", np.int64),  # In cells for probing, and in bits for a trie.
        ("size", np.uint64),  # The number of buckets or entries.
        ("stride", np.int64),  # In the unit of `start`.
        # The remaining fields are zero for probing.
        ("is_trie", np.bool_),
        ("word", FIELD),
        ("probability", FIELD),
        ("backoff", FIELD),
        # A compressed pointer stores only its low bits. For each of the `high_value_count` values
        # of the high bits, its `codebook` has the 64-bit index of the first entry with that value.
        ("pointer", FIELD),
        ("high_value_count", np.int64),
    ],
    align=True,
)


@inline
def read_weights(cells: np.ndarray, table: Any, position: int) -> tuple[np.uint32, np.uint32]:
    """Return the float32 bits of `(probability, back-off)` of the n-gram at `position`.

    The back-off is undefined for the highest order.
    """
    if table.is_trie:
        probability = _read_trie_weight(cells, table, position, table.probability)
        return probability | SIGN_BIT, _read_trie_weight(cells, table, position, table.backoff)
    backoff_cell = min(position + 1, len(cells) - 1)
    return cells[np.uint64(position)] | SIGN_BIT, cells[np.uint64(backoff_cell)]


@inline
def find_left_extension(
    cells: np.ndarray, tables: np.ndarray, order: int, position: int, word: int, key: np.uint64
) -> int:
    """Prepend `word` to the n-gram of `order` at `position`. `key` is the key of the result.

    Return the position in `tables[order + 1]`, or a negative number if the model lacks the n-gram.
    """
    table, next_table = tables[order], tables[order + 1]
    if table.is_trie:
        start, stop = _read_extension_range(cells, table, position)
        return _search_trie(cells, next_table, start, stop, word, to_int64(tables[UNIGRAMS].size))
    return NOT_FOUND if cells[np.uint64(position)] & SIGN_BIT else find_key(cells, next_table, key)


@inline
def prefetch_bucket(cells: np.ndarray, table: Any, key: np.uint64) -> None:
    prefetch_item(cells, table.start + to_int64(key % table.size) * table.stride)


@inline
def prefetch_bigram(cells: np.ndarray, tables: np.ndarray, previous_word: int, word: int) -> None:
    """Prefetch the trie entry that the search for `previous_word word` will probe first."""
    start, stop = _read_extension_range(cells, tables[UNIGRAMS], word)
    pivot = _interpolate_pivot(start, stop, previous_word, 0, to_int64(tables[UNIGRAMS].size))
    prefetch_item(cells, (tables[2].start + pivot * tables[2].stride) >> 5)


@inline
def extend_key(key: np.uint64, previous_word: int) -> np.uint64:
    """Return the key of the n-gram `key` with `previous_word` prepended. A 1-gram's is its id."""
    word = np.uint64(previous_word + 1)
    return (key * np.uint64(8978948897894561157)) ^ (word * np.uint64(17894857484156487943))


@inline
def find_key(cells: np.ndarray, table: Any, key: np.uint64) -> int:
    """Return the value cell of the bucket with `key`, or minus that of the empty bucket for it."""
    bucket = key % table.size
    for _ in range(table.size):  # Bounded, because a corrupt table may have no empty bucket.
        cell = table.start + to_int64(bucket) * table.stride
        bucket_key = read_key(cells, cell)
        if bucket_key == key:
            return cell + 2
        if bucket_key == 0:
            return -(cell + 2)
        bucket += np.uint64(1)
        if bucket == table.size:
            bucket = np.uint64(0)
    return NOT_FOUND


@inline
def read_key(cells: np.ndarray, cell: int) -> np.uint64:
    """Return the key of the bucket that starts at `cell`, or 0 if the bucket is empty."""
    return np.uint64(cells[cell]) | (np.uint64(cells[cell + 1]) << np.uint64(32))


@inline
def hash_word(text: np.ndarray, start: int, stop: int) -> np.uint64:
    """Return the MurmurHash64A, with seed 0, of the bytes `text[start:stop]`."""
    multiplier, shift = np.uint64(0xC6A4A7935BD1E995), np.uint64(47)
    key = np.uint64(stop - start) * multiplier
    for block_start in range(start, stop, 8):
        block, size = np.uint64(0), min(8, stop - block_start)
        for byte in range(size):
            block |= np.uint64(text[block_start + byte]) << np.uint64(8 * byte)
        if size == 8:
            block *= multiplier
            block = (block ^ (block >> shift)) * multiplier
        key = (key ^ block) * multiplier
    key = (key ^ (key >> shift)) * multiplier
    return key ^ (key >> shift)


@inline
def read_pointer(cells: np.ndarray, table: Any, entry: int, high: int) -> tuple[int, int]:
    """Return `(pointer, its high bits)` of `entry`. `high` is a lower bound on the high bits."""
    while high + 1 < table.high_value_count and _read_first_entry(cells, table, high + 1) <= entry:
        high += 1
    return high << table.pointer.bits | _read_field(cells, table, entry, table.pointer), high


@inline
def _read_extension_range(cells: np.ndarray, table: Any, entry: int) -> tuple[int, int]:
    """Return `(start, stop)` of the left extensions of `entry` in the next table."""
    high, count = 0, table.high_value_count
    while count > 1:  # A branchless binary search for the pointer's high bits.
        half = count >> 1
        high += half if _read_first_entry(cells, table, high + half) <= entry else 0
        count -= half
    start = high << table.pointer.bits | _read_field(cells, table, entry, table.pointer)
    return start, read_pointer(cells, table, entry + 1, high)[0]


@inline
def _read_first_entry(cells: np.ndarray, table: Any, high: int) -> int:
    """Return the index of the first entry whose pointer has the high bits `high`."""
    return load_bits(cells, 32 * table.pointer.codebook + 64 * high)


@inline
def _search_trie(
    cells: np.ndarray, table: Any, start: int, stop: int, word: int, vocab_size: int
) -> int:
    """Return the entry of `word` in [`start`, `stop`), or NOT_FOUND.

    Word ids are in hash order, and so uniformly distributed. That suits an interpolation search.
    """
    low_word, high_word = 0, vocab_size
    while start < stop:
        pivot = _interpolate_pivot(start, stop, word, low_word, high_word)
        pivot_word = _read_field(cells, table, pivot, table.word)
        if pivot_word == word:
            return pivot
        if pivot_word < word:
            start, low_word = pivot + 1, pivot_word + 1
        else:
            stop, high_word = pivot, pivot_word
    return NOT_FOUND


@inline
def _interpolate_pivot(start: int, stop: int, word: int, low_word: int, high_word: int) -> int:
    fraction = np.float32(word - low_word) / np.float32(high_word - low_word)
    return min(start + to_int64(fraction * np.float32(stop - start)), stop - 1)


@inline
def _read_field(cells: np.ndarray, table: Any, entry: int, field: Any) -> int:
    bits = load_bits(cells, table.start + entry * table.stride + field.offset)
    return bits & ((1 << field.bits) - 1)


@inline
def _read_trie_weight(cells: np.ndarray, table: Any, entry: int, field: Any) -> np.uint32:
    value = _read_field(cells, table, entry, field)
    return cells[np.uint64(field.codebook + value)] if field.codebook else np.uint32(value)
