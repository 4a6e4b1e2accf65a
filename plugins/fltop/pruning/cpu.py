"""The pruner for emissions in host memory. Each frame is fetched from memory once."""

import numpy as np

from fltop.options import PruningRule
from fltop.pruning.emissions import CpuBatch
from fltop.pruning.simd import LANES, find_max_score, find_next_matches, load_score
from fltop.pruning.sparse_frames import (
    FRAME,
    NO_FRAMES,
    PADDING_SCORE,
    SURVIVOR,
    OwningRows,
    PrunedTokens,
    SparseFrames,
    check_survivor_count,
    make_frame_error,
)
from fltop.runtime.intrinsics import count_trailing_zeros
from fltop.runtime.jit import inline, kernel, skip_type_dispatch

_PREFETCH_BYTES = 2048
_SURVIVORS_PER_FRAME = 8  # The initial capacity. Input that exceeds it is pruned again.


class CpuPruner:
    """Prunes the emissions that `rows` points to. The caller may overwrite `rows` between calls.

    Each call reuses the buffers of the previous one, whose result it therefore invalidates.
    """

    def __init__(self, rows: np.ndarray, vocab_size: int, rule: PruningRule, blank: int) -> None:
        self._top_n, self._log_threshold = rule.get_max_survivors(vocab_size), rule.log_threshold
        max_restored, row_size = rule.get_max_restored(vocab_size), max(vocab_size, LANES)
        self._pruned = PrunedTokens(rows, max_restored, row_size, int(blank))
        self._spans, self._frame_count = np.empty((len(rows), 2), np.int64), -1
        self._frames, self._survivors = NO_FRAMES.frames, NO_FRAMES.survivors

    def prune(self, frame_count: int, first_index: int = 0) -> SparseFrames:
        """`frame_count` is the sum of the rows' lengths. Errors count rows from `first_index`."""
        top_n, per_frame = self._top_n, _SURVIVORS_PER_FRAME
        if frame_count != self._frame_count:
            self._resize_buffers(frame_count)
        sparse, capacity = self._sparse, self._capacity
        while (stop := prune_rows(sparse, top_n, self._log_threshold, capacity)) < frame_count:
            if not np.isfinite(best := float(sparse.frames["best"][stop])):
                index = int(self._pruned.rows[:, 1].cumsum().searchsorted(stop, "right"))
                raise make_frame_error(best, first_index + index, stop - self._spans[index, 0])
            per_frame *= 4  # The larger buffer is not kept for later calls.
            capacity, buffer_size = self._compute_capacity(frame_count, per_frame)
            sparse = sparse._replace(survivors=np.empty(buffer_size, SURVIVOR))
        return sparse

    def _resize_buffers(self, frame_count: int) -> None:
        self._capacity, buffer_size = self._compute_capacity(frame_count, _SURVIVORS_PER_FRAME)
        if buffer_size > len(self._survivors):
            self._frames = np.empty(frame_count, FRAME)
            self._survivors = np.empty(buffer_size, SURVIVOR)
        frames, survivors = self._frames[:frame_count], self._survivors[:buffer_size]
        self._sparse = SparseFrames(frames, survivors, self._spans, self._pruned)
        self._frame_count = frame_count

    def _compute_capacity(self, frame_count: int, per_frame: int) -> tuple[int, int]:
        """Return the capacity for survivors, and that plus the slots for restored tokens.

        The slots come last, and occupy physical memory only where they are written.
        """
        per_frame, max_restored = min(per_frame, self._top_n), self._pruned.max_count
        check_survivor_count(frame_count * (per_frame + max_restored))
        capacity = frame_count * per_frame + 2 * self._top_n + LANES
        slot_count = count_restoration_slots(len(self._spans), frame_count, max_restored)
        return capacity, capacity + slot_count


def count_restoration_slots(utterance_count: int, frame_count: int, max_restored: int) -> int:
    """The survivor records for `restoration.py`: scratch per utterance, then a slot per frame."""
    return utterance_count * (2 * max_restored + LANES) + frame_count * max_restored


def prune_on_cpu(batch: CpuBatch, rule: PruningRule, blank: int) -> SparseFrames:
    rows = batch.rows.view(OwningRows)
    rows.owners = batch.owners
    pruner = CpuPruner(rows, batch.vocab_size, rule, blank)
    return pruner.prune(sum(batch.lengths.tolist()), batch.first_index)


@skip_type_dispatch
@kernel
def prune_rows(sparse: SparseFrames, top_n: int, log_threshold: float, capacity: int) -> int:
    """Fill `sparse` from `sparse.pruned.rows`, with at most `capacity` survivors.

    Return the number of frames written. An invalid frame or a full buffer stops it early.
    """
    frames, survivors, spans, (rows, _, vocab_size, blank, _) = sparse
    frame_count = survivor_count = 0
    for utterance in range(len(rows)):
        address, length = rows[utterance, 0], rows[utterance, 1]
        stride, encoding = rows[utterance, 2], rows[utterance, 3]
        prefetch_offset = stride * (1 + _PREFETCH_BYTES // max(abs(stride), 1))
        spans[utterance, 0], spans[utterance, 1] = frame_count, frame_count + length
        for time in range(length):
            row, frame = address + time * stride, frames[frame_count]
            frame.best = find_max_score(row, encoding, vocab_size)
            if not np.isfinite(frame.best) or survivor_count + 2 * top_n + LANES > capacity:
                return frame_count
            selected, cutoff = survivors[survivor_count:], frame.best + np.float32(log_threshold)
            count = select_top_tokens(
                row, prefetch_offset, encoding, vocab_size, top_n, frame.best, cutoff, selected
            )
            if count < 0:
                frame.best = np.nan
                return frame_count
            is_padding = frame.best == PADDING_SCORE and selected[count - 1].score == PADDING_SCORE
            frame.first = survivor_count
            frame.count = copy_without_blank(blank, selected, count, selected)
            frame.blank = load_score(row, encoding, blank)
            if is_padding and frame.blank == PADDING_SCORE:
                frame.count, frame.blank, frame.best = 0, 0, 0
            survivor_count += frame.count
            frame_count += 1
    return frame_count


@inline
def select_top_tokens(
    row: int,
    prefetch_offset: int,
    encoding: int,
    vocab_size: int,
    top_n: int,
    best: np.float32,
    cutoff: np.float32,
    selected: np.ndarray,
) -> int:
    """Write the `top_n` best tokens above `cutoff` to `selected`, best first. Return their number.

    Tokens that tie with `best` pass any cutoff, and a NaN returns -1. `row` is the address of the
    frame's scores. `selected` needs a capacity of `2 * top_n + LANES`.
    """
    block = count = 0
    while block < vocab_size:
        block, matches = find_next_matches(
            row, encoding, block, vocab_size, cutoff, prefetch_offset
        )
        while matches:
            token = block + count_trailing_zeros(matches)
            matches &= matches - 1
            score = load_score(row, encoding, token)
            if np.isnan(score):
                return -1
            selected[count].token, selected[count].score = token, score
            count += (score > cutoff) | (score == best)
        block += LANES
        if count >= 2 * top_n:
            _sort_by_score(selected, count)
            count, cutoff = top_n, selected[top_n - 1].score
    if count > 1:
        _sort_by_score(selected, count)
    return min(count, top_n)


@inline
def _sort_by_score(selected: np.ndarray, count: int) -> None:
    """Shell sort, which is insertion sort for the typical two or three tokens."""
    gap = 1
    while 9 * gap < count:
        gap = 3 * gap + 1
    while gap:
        for unsorted in range(gap, count):
            token, score = selected[unsorted].token, selected[unsorted].score
            index = unsorted
            while index >= gap:
                other = selected[index - gap]
                if other.score > score or (other.score == score and other.token < token):
                    break
                selected[index].token, selected[index].score = other.token, other.score
                index -= gap
            selected[index].token, selected[index].score = token, score
        gap //= 3


@inline
def copy_without_blank(blank: int, selected: np.ndarray, count: int, target: np.ndarray) -> int:
    copied_count = 0
    for index in range(count):
        token = selected[index].token
        target[copied_count].token, target[copied_count].score = token, selected[index].score
        copied_count += token != blank
    return copied_count
