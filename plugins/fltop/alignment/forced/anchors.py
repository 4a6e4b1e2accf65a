"""Anchors: the runs in which the greedy path spells the transcript, and the gaps between them.

The runs are the longest increasing chain of common n-grams, which is found regardless of the
length of any untranscribed speech or unspoken text.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fltop.alignment.forced.spelling import PieceTrie, is_boundary, is_space
from fltop.pruning.sparse_frames import SparseFrames
from fltop.runtime.jit import allocating_kernel, inline, skip_type_dispatch, to_int64
from fltop.search.backpointers import NO_ID
from fltop.vocabulary.segmentation import SPACE, extend_hash

# One frame of the path through the transcript.
PATH_FRAME = np.dtype(
    [
        ("token", np.int32),
        # In a token's first frame, its slice of the transcript's symbols. Otherwise start is NO_ID,
        # or UNTRANSCRIBED, and then stop is the number of letters that the greedy path adds.
        ("start", np.int32),
        ("stop", np.int32),
        ("loss", np.float32),  # How far the token's score is below the frame's best.
    ],
    align=True,
)
UNTRANSCRIBED = -2

GAP = np.dtype(
    [
        ("start_frame", np.int64),
        ("stop_frame", np.int64),
        ("start", np.int64),  # Its slice of the transcript's symbols, with at least one boundary.
        ("stop", np.int64),
        ("greedy_length", np.int64),  # The number of symbols of the greedy path in its frames.
    ],
    align=True,
)

_NGRAM_BITS = 50  # The length of an n-gram times log2 of the alphabet's size: 11 English letters.
_ALPHABET_SLOTS = 4096
_TYPICAL_DELETION_COST, _MAX_DELETION_COST = 10.0, 25.0  # In nats. Blank's score can be -inf.
_MAX_RANK_OFFSET = 2  # A repeated n-gram is paired with its occurrences of about the same rank.
# A gap includes this many symbols beyond the mismatched words, so that those can displace them.
# Its margin also grows with its length mismatch, as words can be on either side of an insertion.
_MIN_MARGIN, _MAX_MARGIN = 1, 40


class SymbolSequence(NamedTuple):
    """Symbols that begin and end with SPACE, and the frame or the text position of each."""

    symbols: np.ndarray
    origins: np.ndarray


class GreedyStatistics(NamedTuple):
    deletion_cost: (
        float  # The mean loss of blank in the first frame of a token with letters, in nats.
    )
    letters_per_token: float


@inline
def get_greedy_token(sparse: SparseFrames, index: int) -> int:
    frame = sparse.frames[index]
    is_token = frame.best > frame.blank
    return to_int64(sparse.survivors[frame.first].token) if is_token else sparse.pruned.blank


def find_gaps(
    sparse: SparseFrames, trie: PieceTrie, symbols: np.ndarray, has_spaces: bool
) -> tuple[np.ndarray, np.ndarray, GreedyStatistics]:
    """Return the greedy path as PATH_FRAME records, its GAP records, and its statistics.

    Outside the gaps, the path is matched with the transcript's `symbols`. Spaces are compared
    only if `has_spaces`.
    """
    path = np.empty(len(sparse.frames), PATH_FRAME)
    speech, statistics = _read_greedy_path(sparse, trie, has_spaces, path)
    text, ngram_length = _read_text(symbols, has_spaces)
    runs = _find_common_runs(speech.symbols, text.symbols, ngram_length)
    return path, _mark_anchors(speech, text, symbols, runs, path), GreedyStatistics(*statistics)


@skip_type_dispatch
@allocating_kernel
def _read_greedy_path(
    sparse: SparseFrames, trie: PieceTrie, has_spaces: bool, path: np.ndarray
) -> tuple[SymbolSequence, tuple[float, float]]:
    """Fill `path`. Return its symbols, and the fields of `GreedyStatistics`."""
    capacity, (starts, symbols) = 2, trie.spellings
    for index in range(len(path)):
        record, token = path[index], get_greedy_token(sparse, index)
        record.token, record.start, record.stop, record.loss = token, NO_ID, 0, 0
        capacity += starts[token + 1] - starts[token]
    speech = SymbolSequence(np.empty(capacity, np.int32), np.empty(capacity, np.int32))
    length, previous_token = _append_symbol(speech, 0, SPACE, NO_ID), sparse.pruned.blank
    total_cost, token_count, letter_count = _TYPICAL_DELETION_COST, 1, 1  # In case of silence.
    for index in range(len(path)):
        token, frame = to_int64(path[index].token), sparse.frames[index]
        if token != previous_token and token != sparse.pruned.blank:
            for offset in range(starts[token], starts[token + 1]):
                symbol = symbols[offset]
                if symbol != SPACE or (has_spaces and speech.symbols[length - 1] != SPACE):
                    length = _append_symbol(speech, length, symbol, index)
            if trie.letter_counts[token]:
                token_count, letter_count = (
                    token_count + 1,
                    letter_count + trie.letter_counts[token],
                )
                total_cost += min(frame.best - frame.blank, _MAX_DELETION_COST)
        previous_token = token
    if length == 1 or speech.symbols[length - 1] != SPACE:
        length = _append_symbol(speech, length, SPACE, len(path))
    statistics = total_cost / token_count, letter_count / token_count
    return SymbolSequence(speech.symbols[:length], speech.origins[:length]), statistics


@skip_type_dispatch
@allocating_kernel
def _read_text(symbols: np.ndarray, has_spaces: bool) -> tuple[SymbolSequence, int]:
    """Return the symbols to compare, and the length of an n-gram that rarely occurs by chance."""
    text = SymbolSequence(np.empty(len(symbols), np.int32), np.empty(len(symbols), np.int32))
    is_used, length, alphabet_size = np.zeros(_ALPHABET_SLOTS, np.int32), 0, 1
    for position in range(len(symbols)):
        symbol = SPACE if is_space(symbols[position]) else symbols[position]
        if symbol != SPACE or has_spaces or position == 0 or position == len(symbols) - 1:
            length = _append_symbol(text, length, symbol, position)
            alphabet_size += 1 - is_used[symbol % _ALPHABET_SLOTS]
            is_used[symbol % _ALPHABET_SLOTS] = 1
    ngram_length = math.ceil(_NGRAM_BITS / math.log2(alphabet_size))
    return SymbolSequence(text.symbols[:length], text.origins[:length]), ngram_length


@inline
def _append_symbol(sequence: SymbolSequence, length: int, symbol: int, origin: int) -> int:
    sequence.symbols[length], sequence.origins[length] = symbol, origin
    return length + 1


@skip_type_dispatch
@allocating_kernel
def _find_common_runs(speech: np.ndarray, text: np.ndarray, ngram_length: int) -> np.ndarray:
    """Return a (speech index, text index, length) row for each run, in order. They may overlap.

    The first and the last row are empty runs at the start and at the end of both sequences.
    """
    slot_count = 1 << math.ceil(math.log2(2 * len(text)))
    keys = np.zeros(slot_count, np.uint64)
    text_slots = _assign_slots(text, ngram_length, keys, True)
    speech_slots = _assign_slots(speech, ngram_length, keys, False)
    # A counting sort. The n-gram in slot `s` is at `occurrences[starts[s] : starts[s + 1]]`.
    starts, occurrences = np.zeros(slot_count + 1, np.int32), np.empty(len(text_slots), np.int32)
    speech_counts, ranks = np.zeros(slot_count, np.int32), np.zeros(slot_count, np.int32)
    for slot in text_slots:
        starts[slot] += 1
    for slot in range(slot_count):
        starts[slot + 1] += starts[slot]
    for index in range(len(text_slots) - 1, -1, -1):
        starts[text_slots[index]] -= 1
        occurrences[starts[text_slots[index]]] = index
    for slot in speech_slots:
        speech_counts[slot] += 1

    # The longest increasing subsequence. Pair `tails[n]` ends the best chain of length `n`.
    pairs = np.empty((len(speech_slots) * (2 * _MAX_RANK_OFFSET + 1) + 1, 3), np.int32)
    tails, pair_count, chain_length = np.zeros(len(speech_slots) + 1, np.int32), 1, 0
    for index, slot in enumerate(speech_slots):
        candidates = occurrences[starts[slot] : starts[slot + 1]]
        center = int((2 * ranks[slot] + 1) * len(candidates) // (2 * speech_counts[slot]))
        ranks[slot] += 1
        last_rank = min(center + _MAX_RANK_OFFSET, len(candidates) - 1)
        for rank in range(last_rank, max(center - _MAX_RANK_OFFSET, 0) - 1, -1):
            length = _count_tails_below(pairs, tails, chain_length, candidates[rank])
            pair = pairs[pair_count]
            pair[0], pair[1], pair[2] = index, candidates[rank], tails[length]
            if length == chain_length or pairs[tails[length + 1], 1] > candidates[rank]:
                tails[length + 1], pair_count = pair_count, pair_count + 1
                chain_length = max(chain_length, length + 1)

    runs, first_run = np.zeros((chain_length + 2, 3), np.int32), chain_length + 1
    runs[first_run, 0], runs[first_run, 1] = len(speech), len(text)
    pair_index = tails[chain_length]
    while pair_index:
        pair, run = pairs[pair_index], runs[first_run]
        offset, length, pair_index = run[0] - pair[0], ngram_length, pair[2]
        if run[2] and offset <= ngram_length and offset == run[1] - pair[1]:
            length = run[2] + offset
        else:
            first_run -= 1
        runs[first_run, 0], runs[first_run, 1], runs[first_run, 2] = pair[0], pair[1], length
    return runs[first_run - 1 :]


@allocating_kernel
def _assign_slots(symbols: np.ndarray, length: int, keys: np.ndarray, inserts: bool) -> np.ndarray:
    """Return the slot of each n-gram in the hash table `keys`, or a free slot if it is absent."""
    slots, mask = np.empty(max(len(symbols) - length + 1, 0), np.int32), len(keys) - 1
    for index in range(len(slots)):
        key = np.uint64(0)
        for offset in range(length):
            key = key * np.uint64(0x100000001B3) + np.uint64(symbols[np.uint64(index + offset)])
        key = extend_hash(key, 0)
        slot = to_int64(key >> np.uint64(32)) & mask
        while keys[slot] and keys[slot] != key:
            slot = (slot + 1) & mask
        slots[index], keys[slot] = slot, key if inserts else keys[slot]
    return slots


@inline
def _count_tails_below(pairs: np.ndarray, tails: np.ndarray, count: int, text_index: int) -> int:
    """Return the length of the longest of `count` chains that ends before `text_index`."""
    low, high = count if count and pairs[tails[count], 1] < text_index else 0, count
    while low < high:
        middle = (low + high + 1) >> 1
        low, high = (middle, high) if pairs[tails[middle], 1] < text_index else (low, middle - 1)
    return low


@skip_type_dispatch
@allocating_kernel
def _mark_anchors(
    speech: SymbolSequence,
    text: SymbolSequence,
    symbols: np.ndarray,
    runs: np.ndarray,
    path: np.ndarray,
) -> np.ndarray:
    """Store in `path` the text positions of `runs` without their margins. Return the gaps."""
    gaps: Any = np.empty(len(runs), GAP)
    gap_count = gap_index = gap_text_index = 0  # The indices at which the next gap starts.
    for run_index in range(1, len(runs)):
        run, is_last = runs[run_index], run_index == len(runs) - 1
        start, stop, shift = to_int64(run[0]), run[0] + run[2], run[1] - run[0]
        if not is_last and (start or shift):
            start = _trim_run(speech, text, symbols, run, runs[run_index - 1], 1)
        if not is_last and (stop, stop + shift) != (len(speech.symbols), len(text.symbols)):
            stop = _trim_run(speech, text, symbols, run, runs[run_index + 1], -1)
        if not is_last and (start >= stop or start < gap_index or start + shift < gap_text_index):
            continue
        if start > gap_index or start + shift > gap_text_index:
            gap, gap_count = gaps[gap_count], gap_count + 1
            gap.start_frame = max(speech.origins[gap_index], 0)
            gap.start = text.origins[gap_text_index - 1] + 1 if gap_text_index else 0
            gap.stop_frame = len(path) if is_last else speech.origins[start]
            gap.stop = len(symbols) if is_last else text.origins[start + shift]
            gap.greedy_length = start - gap_index
        for index in range(start, stop):
            if 0 <= speech.origins[index] < len(path):
                record, position = path[speech.origins[index]], text.origins[index + shift]
                record.start = position if record.start == NO_ID else record.start
                record.stop = position + 1
        gap_index, gap_text_index = stop, stop + shift
    return gaps[:gap_count]


@inline
def _trim_run(
    speech: SymbolSequence,
    text: SymbolSequence,
    symbols: np.ndarray,
    run: np.ndarray,
    neighbor: np.ndarray,
    direction: int,
) -> int:
    """Return the speech index at which `run` starts (`direction` 1) or stops (-1) as an anchor.

    The cut is between two tokens, and leaves a word boundary and a margin to the gap that lies
    between `run` and `neighbor`. If `run` is too short for that, the cut is at its other end.
    """
    start, stop, shift = to_int64(run[0]), run[0] + run[2], run[1] - run[0]
    left, right = (neighbor, run) if direction > 0 else (run, neighbor)
    overlap = max(left[0] + left[2] - right[0], left[1] + left[2] - right[1], 0)
    margin = min(_MIN_MARGIN + abs(neighbor[1] - neighbor[0] - shift) // 2, _MAX_MARGIN)
    index = (start if direction > 0 else stop) + direction * (overlap + 1)
    has_boundary = False
    while start < index < stop:
        # The symbol that the gap has gained, and the uncompared spaces between it and the cut.
        first, last = text.origins[index + shift - 1], text.origins[index + shift]
        for position in range(first + (direction < 0), last + (direction < 0)):
            has_boundary |= is_boundary(symbols[position])
        margin -= has_boundary
        if margin < 0 and speech.origins[index] != speech.origins[index - 1]:
            return index
        index += direction
    return stop if direction > 0 else start
