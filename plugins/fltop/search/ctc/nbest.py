"""The n best distinct transcripts of a lattice, after Eppstein's k shortest paths.

A path follows the parents back from a final candidate, except for a few sidetracks. A sidetrack
leads from a merge node to its alternative, at its `extra_cost`. A path is thus stored in constant
space, as its earliest sidetrack and the parent path that it leaves there. Paths are expanded best
first, and each puts its sidetracks on the heap lazily.

Many paths have the same text. One that repeats a text contributes only the sidetracks that the
first path with that text does not have.

Texts are compared in constant time, by polynomial hashes. A suffix of a transcript is one uint64,
whose lowest bit tells whether it starts with a space. A `RollingHash` represents any substring, as
the affine map that prepending it applies to a suffix. Leading, trailing and repeated spaces do not
change a transcript's hash.
"""

import heapq
from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint64
from numba.typed import Dict

from fltop.runtime.jit import allocating_kernel, inline, to_int64
from fltop.search.backpointers import (
    MERGE,
    NO_ID,
    Paths,
    allocate_paths,
    begin_path,
    prepend_backpointer,
)
from fltop.search.lattice import compute_path_costs, prune_lattice
from fltop.vocabulary.segmentation import SPACE, Spellings, extend_hash

# (cost, parent path, merge node, start, stop): the cheapest sidetrack of the parent path among its
# entries from `start` down to `stop`, exclusive. With parent NO_ID, the node is a final entry.
HeapItem = tuple[float, int, int, int, int]

_SIDETRACKS_PER_TEXT = 6  # The first lattice's size, and the factor by which a retry enlarges it.
_TIE_MARGIN = 1e-3  # Nats.

_EMPTY_SUFFIX, _SPACE_SUFFIX = np.uint64(0), np.uint64(1)
_ONE, _BASE = np.uint64(1), np.uint64(0x9E3779B97F4A7C15)


class RollingHash(NamedTuple):
    hash: np.uint64
    multiplier: np.uint64  # _BASE to the power of the number of letters.
    ends_with_space: np.uint64  # 0 or 1.


_ROLLING_HASH = np.dtype([(name, np.uint64) for name in RollingHash._fields], align=True)
_EMPTY_TEXT = RollingHash(_EMPTY_SUFFIX, _ONE, np.uint64(0))

# For each entry of the lattice, about the best path up to and including it. A merge counts as a
# merge node only if its alternative can lead to another text.
_PREFIX_INFO = np.dtype(
    [
        ("previous_merge", np.int32),  # The last merge node before the entry, or NO_ID.
        ("extra_cost", np.float32),  # +inf unless the entry is a merge node.
        ("cheaper_merge", np.int32),  # The last one before the entry with a lower `extra_cost`.
        ("length", np.int32),  # In entries, without merges.
        ("text_since_merge", _ROLLING_HASH),
        ("text", _ROLLING_HASH),
    ],
    align=True,
)

_PATH_NODE = np.dtype(
    [
        ("score", np.float64),
        ("suffix", np.uint64),  # The hash of its text after `entry`.
        ("length", np.int32),
        ("parent", np.int32),  # The path that it leaves, or NO_ID if it has no sidetrack.
        ("merge_node", np.int32),  # Where it leaves that path.
        ("entry", np.int32),  # From here back it follows the parents.
    ],
    align=True,
)


class NbestList(NamedTuple):
    """The best distinct transcripts, in a few bytes each."""

    lattice: np.ndarray
    predecessors: np.ndarray  # For each entry, its nearest ancestor that is not a merge.
    path_nodes: np.ndarray
    ranked_nodes: np.ndarray  # The index in `path_nodes` of each transcript, best first.

    def write_paths(self, start: int = 0, stop: int | None = None) -> Paths:
        """Trace back the transcripts with the ranks from `start` up to `stop`."""
        node_indices = self.ranked_nodes[start:stop]
        lengths = self.path_nodes["length"][node_indices]
        paths = allocate_paths(len(lengths), int(lengths.sum()))
        _trace_back_paths(self, node_indices, paths)
        return paths


def build_word_id_spellings(separator: int | None) -> Spellings:
    """Return spellings that compare transcripts by word ids, with `separator` as a space."""
    symbols = np.arange(0 if separator is None else separator + 1, dtype=np.int64) + SPACE + 1
    symbols[-1:] = SPACE
    return Spellings(np.arange(len(symbols) + 1), symbols)


def find_nbest(
    final_candidates: np.ndarray,
    backpointers: np.ndarray,
    spellings: Spellings,
    nbest: int,
    sums_equal_texts: bool,
) -> NbestList:
    """The result shares no memory with the arguments, which stay unchanged.

    `spellings` defines which transcripts are equal. With `sums_equal_texts`, the probabilities of
    final candidates with equal transcripts are added.
    """
    path_costs, costs = compute_path_costs(final_candidates, backpointers)
    # Most entries lie far below the n-th best path. No pruned path can beat one within the lattice
    # beam, so a list that fills up within that beam is exact.
    count = _SIDETRACKS_PER_TEXT * nbest
    while True:
        beam = (
            np.partition(costs, count).item(count) + _TIE_MARGIN if count < len(costs) else np.inf
        )
        arguments = final_candidates, backpointers, path_costs, beam, spellings
        result = NbestList(*_find_nbest_within_beam(*arguments, nbest, sums_equal_texts))
        if len(result.ranked_nodes) == nbest or beam == np.inf:
            return result
        count *= _SIDETRACKS_PER_TEXT


@allocating_kernel
def _find_nbest_within_beam(
    final_candidates: np.ndarray,
    backpointers: np.ndarray,
    path_costs: np.ndarray,
    lattice_beam: float,
    spellings: Spellings,
    nbest: int,
    sums_equal_texts: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    lattice, new_indices = prune_lattice(backpointers, path_costs, lattice_beam)
    prefixes, predecessors = _compute_prefix_infos(lattice, spellings)
    heap = [
        (-candidate.score, NO_ID, to_int64(new_indices[candidate.backpointer]), 0, 0)
        for candidate in final_candidates
        if path_costs[candidate.backpointer] < lattice_beam
    ]
    heapq.heapify(heap)
    if sums_equal_texts:
        heap = _sum_equal_texts(heap, prefixes)
    nodes, ranked_nodes = _expand_paths(heap, lattice, prefixes, nbest, heap[0][0] + lattice_beam)
    return lattice, predecessors, nodes, ranked_nodes


@allocating_kernel
def _compute_prefix_infos(
    lattice: np.ndarray, spellings: Spellings
) -> tuple[np.ndarray, np.ndarray]:
    """Return a _PREFIX_INFO for each entry, and `NbestList.predecessors`."""
    prefixes: Any = np.empty(len(lattice), _PREFIX_INFO)
    predecessors = np.full(len(lattice), NO_ID, np.int32)
    for index in range(len(lattice)):
        entry, info = lattice[index], prefixes[index]
        info.previous_merge, info.extra_cost, info.length = NO_ID, np.inf, 1
        text = text_since_merge = _EMPTY_TEXT
        if index:
            parent = prefixes[entry.parent]
            info.previous_merge = _get_last_merge_node(prefixes, entry.parent)
            info.length, text = parent.length + (entry.token != MERGE), _load_hash(parent.text)
            if info.previous_merge != entry.parent:
                text_since_merge = _load_hash(parent.text_since_merge)
            is_after_merge = lattice[entry.parent].token == MERGE
            predecessors[index] = predecessors[entry.parent] if is_after_merge else entry.parent
        word = _hash_word(spellings, entry)
        _store_hash(info.text, _concatenate_texts(text, word))
        _store_hash(info.text_since_merge, _concatenate_texts(text_since_merge, word))
        if entry.token == MERGE and _can_change_text(prefixes, entry.alternative, entry.parent):
            info.extra_cost = entry.extra_cost
        info.cheaper_merge = info.previous_merge
        while (
            info.cheaper_merge != NO_ID
            and prefixes[info.cheaper_merge].extra_cost >= info.extra_cost
        ):
            info.cheaper_merge = prefixes[info.cheaper_merge].cheaper_merge
    return prefixes, predecessors


@allocating_kernel
def _sum_equal_texts(heap: list[HeapItem], prefixes: np.ndarray) -> list[HeapItem]:
    """Return a heap in which the best of the items with one text has the log-sum of them all."""
    items = [heapq.heappop(heap) for _ in range(len(heap))]  # `sorted` is slow to compile.
    first_indices = {_EMPTY_SUFFIX: NO_ID}  # Numba infers the types from a first item.
    for index, (cost, _, entry, _, _) in enumerate(items):
        first = first_indices.setdefault(_hash_transcript(prefixes, entry, _SPACE_SUFFIX), index)
        if first != index:
            items[first] = (-np.logaddexp(-items[first][0], -cost), *items[first][1:])
    heapq.heapify(items)
    return items


@allocating_kernel
def _expand_paths(
    heap: list[HeapItem], lattice: np.ndarray, prefixes: np.ndarray, nbest: int, max_cost: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return `NbestList.path_nodes` and `ranked_nodes`, for the paths below `max_cost`."""
    nodes, ranked_nodes = np.empty(4 * nbest, _PATH_NODE), np.empty(nbest, np.int64)
    node_count = text_count = 0
    # The first path for each transcript, and for each pair of an entry and a suffix.
    first_nodes = Dict.empty(uint64, int64, 2 * len(nodes))
    while heap and heap[0][0] < max_cost and text_count < nbest:
        cost, parent, merge_node, start, stop = heapq.heappop(heap)
        if node_count == len(nodes):
            nodes = np.concatenate((nodes, nodes))
        node = nodes[node_count]
        _fill_path_node(node, lattice, prefixes, nodes, parent, merge_node, -cost)
        covered = to_int64(node.entry)  # From here back, earlier paths have the same sidetracks.
        key = extend_hash(node.suffix, node.entry << 1)  # The suffix's lowest bit is a flag.
        if first_nodes.setdefault(key, node_count) == node_count:
            text = _hash_transcript(prefixes, node.entry, node.suffix)
            first = first_nodes.setdefault(text, node_count)
            if first == node_count:
                ranked_nodes[text_count], text_count, covered = node_count, text_count + 1, NO_ID
            else:
                covered = _find_common_merge_node(
                    prefixes, node.entry, node.suffix, nodes[first].entry, nodes[first].suffix
                )
        for path, range_start, range_stop in (
            (parent, start, merge_node),
            (parent, to_int64(prefixes[merge_node].previous_merge), stop),
            (node_count, to_int64(node.entry), covered),
        ):
            if path != NO_ID and range_start > range_stop:
                cheapest = range_start
                while prefixes[cheapest].cheaper_merge > range_stop:
                    cheapest = to_int64(prefixes[cheapest].cheaper_merge)
                cost = prefixes[cheapest].extra_cost - nodes[path].score
                if cost < max_cost:
                    heapq.heappush(heap, (cost, path, cheapest, range_start, range_stop))
        node_count += covered != node.entry
    return nodes[:node_count], ranked_nodes[:text_count]


@inline
def _fill_path_node(
    node: Any,
    lattice: np.ndarray,
    prefixes: np.ndarray,
    nodes: np.ndarray,
    parent: int,
    merge_node: int,
    score: float,
) -> None:
    node.score, node.parent, node.merge_node = score, parent, merge_node
    if parent == NO_ID:
        node.entry, node.suffix = merge_node, _SPACE_SUFFIX
        node.length = prefixes[merge_node].length
        return
    entry, suffix = to_int64(nodes[parent].entry), nodes[parent].suffix
    while entry != merge_node:
        entry, suffix = _step_to_previous_merge(prefixes, entry, suffix)
    node.entry, node.suffix = lattice[merge_node].alternative, suffix
    node.length = nodes[parent].length - prefixes[merge_node].length + prefixes[node.entry].length


@inline
def _can_change_text(prefixes: np.ndarray, loser: int, winner: int) -> bool:
    """Return whether `loser` has another text than `winner`, or a sidetrack that `winner` lacks."""
    loser_text = _hash_transcript(prefixes, loser, _EMPTY_SUFFIX)
    if loser_text != _hash_transcript(prefixes, winner, _EMPTY_SUFFIX):
        return True
    common_node = _find_common_merge_node(prefixes, loser, _EMPTY_SUFFIX, winner, _EMPTY_SUFFIX)
    return common_node < _get_last_merge_node(prefixes, loser)


@inline
def _get_last_merge_node(prefixes: np.ndarray, entry: int) -> int:
    return (
        entry if prefixes[entry].extra_cost < np.inf else to_int64(prefixes[entry].previous_merge)
    )


@inline
def _hash_transcript(prefixes: np.ndarray, entry: int, suffix: np.uint64) -> np.uint64:
    return _prepend_text(prefixes[entry].text, suffix) | _SPACE_SUFFIX


@inline
def _step_to_previous_merge(
    prefixes: np.ndarray, entry: int, suffix: np.uint64
) -> tuple[int, np.uint64]:
    info = prefixes[np.uint64(entry)]
    return to_int64(info.previous_merge), _prepend_text(info.text_since_merge, suffix)


@inline
def _find_common_merge_node(
    prefixes: np.ndarray, entry: int, suffix: np.uint64, other_entry: int, other_suffix: np.uint64
) -> int:
    """Return the last merge node that two paths both pass with the same suffix, or NO_ID."""
    while max(entry, other_entry) != NO_ID and (entry != other_entry or suffix != other_suffix):
        if entry > other_entry:
            entry, suffix = _step_to_previous_merge(prefixes, entry, suffix)
        else:
            other_entry, other_suffix = _step_to_previous_merge(prefixes, other_entry, other_suffix)
    return entry


@allocating_kernel
def _trace_back_paths(nbest_list: NbestList, node_indices: np.ndarray, paths: Paths) -> None:
    lattice, predecessors, nodes, _ = nbest_list
    sidetracks = np.empty(len(nodes) + 1, np.int32)  # A stack, with the latest on top.
    for rank, index in enumerate(node_indices):
        header, top, sidetracks[0] = begin_path(paths, rank, nodes[index].score), 0, NO_ID
        while nodes[index].parent != NO_ID:
            top += 1
            sidetracks[top], index = nodes[index].merge_node, nodes[index].parent
        entry, sidetrack = to_int64(nodes[index].entry), sidetracks[top]
        while entry != NO_ID:
            if entry > sidetrack:
                prepend_backpointer(paths, header, lattice[np.uint64(entry)])
                entry = to_int64(predecessors[np.uint64(entry)])
            else:
                entry, top = to_int64(lattice[sidetrack].alternative), top - 1
                sidetrack = sidetracks[top]


@allocating_kernel
def concatenate_token_bytes(paths: Paths, spellings: Spellings) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated UTF-8 texts of `paths`, whose words are tokens, and their offsets."""
    (starts, symbols), max_length = spellings, 0
    for index in range(len(starts) - 1):  # `np.diff` is slow to compile.
        max_length = max(max_length, starts[index + 1] - starts[index])
    text, size = np.empty(len(paths.words) * max_length, np.uint8), 0
    offsets = np.zeros(len(paths.headers), np.int64)
    for path in range(len(paths.headers) - 1):
        is_after_space = True
        for word in range(paths.headers[path + 1].first_word, paths.headers[path].first_word):
            token = np.uint64(paths.tokens[np.uint64(paths.word_end_indices[np.uint64(word)])])
            for index in range(starts[token], starts[token + _ONE]):
                text[np.uint64(size)] = symbol = symbols[np.uint64(index)]
                size += not (is_after_space & (symbol == SPACE))
                is_after_space = symbol == SPACE
        size -= is_after_space & (size > offsets[path])
        offsets[path + 1] = size
    return text[:size], offsets


@inline
def _prepend_text(text: Any, suffix: np.uint64) -> np.uint64:
    suffix |= text.ends_with_space
    if text.multiplier == _ONE:
        return suffix
    return (suffix + (suffix & _ONE) * _BASE) * text.multiplier + text.hash


@inline
def _concatenate_texts(first: RollingHash, second: RollingHash) -> RollingHash:
    if second.multiplier != _ONE:
        multiplier = first.multiplier * second.multiplier
        return RollingHash(_prepend_text(first, second.hash), multiplier, second.ends_with_space)
    space = first.ends_with_space | second.ends_with_space
    return RollingHash(space if first.multiplier == _ONE else first.hash, first.multiplier, space)


@inline
def _hash_word(spellings: Spellings, entry: Any) -> RollingHash:
    """Hash the word, if any, of back-pointer `entry`. One without a spelling is its id."""
    text = _EMPTY_TEXT
    if entry.token == MERGE or entry.word == NO_ID:
        return text
    # Words that have spellings are tokens, but `entry.word` may also hold boundary flips.
    word = entry.token if len(spellings.symbols) else entry.word
    if word >= len(spellings.starts) - 1:
        return _hash_symbol(word + SPACE + 1)
    for index in range(spellings.starts[word], spellings.starts[word + 1]):
        text = _concatenate_texts(text, _hash_symbol(spellings.symbols[index]))
    return text


@inline
def _store_hash(record: Any, text: RollingHash) -> None:
    record.hash, record.multiplier, record.ends_with_space = text


@inline
def _load_hash(record: Any) -> RollingHash:
    return RollingHash(record.hash, record.multiplier, record.ends_with_space)


@inline
def _hash_symbol(symbol: int) -> RollingHash:
    if symbol == SPACE:
        return RollingHash(_SPACE_SUFFIX, _ONE, _ONE)
    return RollingHash(extend_hash(_ONE, symbol) << _ONE, _BASE, np.uint64(0))
