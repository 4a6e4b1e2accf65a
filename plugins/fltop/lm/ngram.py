"""A back-off n-gram model, and the compiled scorer for ARPA files and all KenLM binaries."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fltop.lm.tables import (
    PREFETCH_DISTANCE,
    SIGN_BIT,
    TABLE,
    UNIGRAMS,
    UNKNOWN_ID,
    VOCABULARY,
    extend_key,
    find_key,
    find_left_extension,
    hash_word,
    prefetch_bigram,
    prefetch_bucket,
    read_weights,
)
from fltop.runtime.intrinsics import bitcast_to_float
from fltop.runtime.jit import inline, kernel, to_int64

MAX_ORDER = 64
NO_WORD = np.uint32(0xFFFFFFFF)

# A context, KenLM's `State`, is at most `order` consecutive items of this type. The most recent
# word comes first, and NO_WORD terminates it.
CONTEXT = np.dtype([("word", np.uint32), ("backoff", np.float32)], align=True)


@dataclass
class NgramModel:
    """An n-gram model in either of the layouts of `tables.py`."""

    cells: np.ndarray  # uint32.
    tables: np.ndarray  # TABLE, (order + 1,).
    vocab_size: int
    word_list: bytes | memoryview  # The NUL-terminated words, by id. A binary may omit them.

    @property
    def order(self) -> int:
        return len(self.tables) - 1

    def get_read_only_cells(self) -> np.ndarray:
        """Return `cells` with one Numba type, whether they were built, mapped or unpickled."""
        cells = self.cells.view(np.ndarray)
        cells.flags.writeable = False
        return cells

    def get_word_ids(self, words: Sequence[str]) -> np.ndarray:
        """Return the id of each of `words`, or UNKNOWN_ID if it is out of the vocabulary."""
        text = np.frombuffer("".join(words).encode(errors="replace"), np.uint8)
        offsets = np.append(0, np.fromiter(map(len, words), np.int64, len(words)).cumsum())
        if offsets[-1] < len(text):  # Convert character offsets to UTF-8 byte offsets.
            offsets = np.append(np.flatnonzero(text & 0xC0 != 0x80), len(text))[offsets]
        keys = np.empty(len(words), np.uint64)
        _hash_words(text, offsets, keys)
        return self.lookup_keys(keys)

    def lookup_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return the word id, or UNKNOWN_ID, for each `hash_word` value in `keys`."""
        ids = np.empty(len(keys), np.int64)
        if self.tables["is_trie"][VOCABULARY]:
            _search_sorted_keys(self.get_sorted_keys(), keys, ids)
        else:
            _probe_keys(self.get_read_only_cells(), self.tables, keys, ids)
        if (ids >= self.vocab_size).any():
            raise ValueError(
                f"the language model is corrupt: word ids must be below {self.vocab_size}, "
                f"but its vocabulary has the id {ids.max()}"
            )
        return ids

    def get_sorted_keys(self) -> np.ndarray:
        """Return the vocabulary of a trie: the uint64 key of each word, from id 1 on."""
        start = self.tables["start"][VOCABULARY] // 32
        return self.get_read_only_cells()[start:][: 2 * self.vocab_size - 2].view("u8")

    def list_words(self) -> list[str] | None:
        """Return the vocabulary, or None if the file stores only the words' hashes."""
        return list(dict.fromkeys(str(self.word_list, errors="replace").split("\0")[:-1])) or None

    def score_unigrams(self, word_ids: np.ndarray) -> np.ndarray:
        table = self.tables[UNIGRAMS]
        cells = (table["start"] + table["stride"] * word_ids) // (32 if table["is_trie"] else 1)
        return -np.abs(self.cells[cells].view(np.float32))

    def score_sentence(self, word_ids: np.ndarray) -> np.ndarray:
        """Return the conditional score of each of `word_ids` after <s>, and then of </s>."""
        return self.score_words(np.insert(self.get_word_ids(["<s>", "</s>"]), 1, word_ids))[1:]

    def score_words(self, word_ids: np.ndarray) -> np.ndarray:
        """Return the conditional score of each of `word_ids`. The first has an empty context."""
        contexts, scores = np.empty(2 * self.order, CONTEXT), np.empty(len(word_ids))
        contexts["word"] = NO_WORD
        _score_words(self.get_read_only_cells(), self.tables, contexts, word_ids, scores)
        return scores


def compute_probing_layout(
    start: int, counts: Sequence[int], buckets_per_entry: float, has_rest_costs: bool = False
) -> tuple[np.ndarray, int]:
    """Return `(tables, end cell)` for `counts` n-grams of each order, from cell `start` on.

    With `has_rest_costs`, one cell follows each back-off. KenLM uses it for sentence fragments.
    """
    # KenLM multiplies in float32, which changes the result from 16 million n-grams on.
    multiplier = np.float32(buckets_per_entry)
    buckets = [max(count + 1, int(multiplier * np.float32(count))) for count in counts]
    sizes = [buckets[0], counts[0] + 1, *buckets[1:]]
    strides = [3, 2 + has_rest_costs] + [4 + has_rest_costs] * (len(buckets) - 2) + [3]
    tables = np.zeros(len(sizes), TABLE)
    for table, size, stride in zip(tables, sizes, strides, strict=False):
        table["start"], table["size"], table["stride"] = start, size, stride
        start += size * stride
    return tables, start


@inline
def score_word(
    cells: np.ndarray,
    tables: np.ndarray,
    contexts: np.ndarray,
    context: int,
    word: int,
    next_context: int,
) -> tuple[float, np.uint64]:
    """Score `word` after `contexts[context:]`, and write its context to `contexts[next_context:]`.

    Return `(log10 probability, hash of the new context)`. The new context contains only the words
    that can affect later scores, so that equivalent hypotheses can be merged.
    """
    max_order = len(tables) - 1
    unigrams = tables[UNIGRAMS]
    position = word if unigrams.is_trie else unigrams.start + unigrams.stride * word
    key, context_hash = np.uint64(word), np.uint64(0)
    order = context_length = 0
    while True:  # Find the longest n-gram that matches.
        order += 1
        probability, backoff = read_weights(cells, tables[order], position)
        if order == max_order:
            break
        contexts[next_context + order - 1].word = word
        contexts[next_context + order - 1].backoff = bitcast_to_float(backoff)
        if backoff != SIGN_BIT:  # The n-gram has a right extension.
            context_length, context_hash = order, key + np.uint64(1)
        word = contexts[context + order - 1].word
        if word == NO_WORD:
            break
        key = extend_key(key, word)
        position = find_left_extension(cells, tables, order, position, word, key)
        if position < 0:
            break
    contexts[next_context + context_length].word = NO_WORD

    score = float(bitcast_to_float(probability))
    for unmatched in range(context + order - 1, context + max_order - 1):
        if contexts[unmatched].word == NO_WORD:
            break
        score += contexts[unmatched].backoff
    return score, context_hash


@inline
def prefetch_word(
    cells: np.ndarray, tables: np.ndarray, contexts: np.ndarray, context: int, word: int
) -> None:
    """Prefetch what `score_word` reads for `context` and `word`, so the cache misses overlap."""
    key = np.uint64(word)
    for order in range(2, len(tables) if word > UNKNOWN_ID else 0):
        previous_word = contexts[context + order - 2].word
        if previous_word == NO_WORD:
            break
        if tables[order].is_trie:  # In a trie, higher orders depend on the bigram's entry.
            prefetch_bigram(cells, tables, previous_word, word)
            break
        key = extend_key(key, previous_word)
        prefetch_bucket(cells, tables[order], key)


@kernel
def _hash_words(text: np.ndarray, offsets: np.ndarray, keys: np.ndarray) -> None:
    for index in range(len(keys)):
        keys[index] = hash_word(text, offsets[index], offsets[index + 1])


@kernel
def _probe_keys(cells: np.ndarray, tables: np.ndarray, keys: np.ndarray, ids: np.ndarray) -> None:
    table = tables[VOCABULARY]
    for index in range(len(ids)):
        prefetch_bucket(cells, table, keys[min(index + PREFETCH_DISTANCE, len(keys) - 1)])
        cell = find_key(cells, table, keys[index])
        ids[index] = cells[cell] if cell > 0 else UNKNOWN_ID


@kernel
def _search_sorted_keys(sorted_keys: np.ndarray, keys: np.ndarray, ids: np.ndarray) -> None:
    """Use KenLM's interpolation search, so that a duplicated word gets the same id as in KenLM."""
    for index in range(len(ids)):
        key, low_key, high_key = keys[index], np.uint64(0), ~np.uint64(0)
        start, stop, ids[index] = 0, len(sorted_keys), UNKNOWN_ID
        while start < stop:
            fraction = np.float32(key - low_key) / np.float32(max(high_key - low_key, np.uint64(1)))
            pivot = min(start + to_int64(fraction * np.float32(stop - start)), stop - 1)
            if sorted_keys[pivot] == key:
                ids[index] = pivot + 1
                break
            if sorted_keys[pivot] < key:
                start, low_key = pivot + 1, sorted_keys[pivot]
            else:
                stop, high_key = pivot, sorted_keys[pivot]


@kernel
def _score_words(
    cells: np.ndarray, tables: np.ndarray, contexts: np.ndarray, ids: np.ndarray, scores: np.ndarray
) -> None:
    context, next_context = 0, len(tables) - 1
    for index in range(len(ids)):
        scores[index] = score_word(cells, tables, contexts, context, ids[index], next_context)[0]
        context, next_context = next_context, context
