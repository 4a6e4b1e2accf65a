"""Restoring pruned tokens, so that the rule applies to the best token that a search can use.

FLToP prunes relative to a frame's best token. If a lexicon, an LM or a graph cannot use that one,
the relevant tokens rank lower. A search detects this in the frame itself, and restores them.

A frame's list only grows, and its tokens keep their order and their true scores. So a step that
overflowed a buffer can be repeated, and word times are later read from the same frames.

The dense scores of GPU emissions reach the host on demand, a window of frames at a time. If a step
needs a frame outside its utterance's window, `is_row_missing` becomes true. The search then drops
that step and returns, and its driver calls `fetch_missing_rows`.
"""

import numpy as np

from fltop.pruning.cpu import copy_without_blank, select_top_tokens
from fltop.pruning.simd import LANES, load_score
from fltop.pruning.sparse_frames import SparseFrames
from fltop.runtime.jit import inline

# The additional columns of `PrunedTokens.rows` for GPU emissions. Each holds a frame index, and
# REQUESTED_FRAME is -1 unless a row is missing.
WINDOW_START, WINDOW_STOP, REQUESTED_FRAME = 4, 5, 6


@inline
def restore_pruned_tokens(sparse: SparseFrames, utterance: int, index: int, cutoff: float) -> None:
    """Add the pruned tokens above `cutoff` to `sparse.frames[index]`, which may move its list."""
    rows, max_count, vocab_size, blank, first_utterance = sparse.pruned
    frame, survivors = sparse.frames[index], sparse.survivors
    row = _request_row(sparse, utterance, index) if frame.count < max_count else 0
    if row:
        scratch_size = 2 * max_count + LANES
        scratch = survivors[_get_slot_offset(sparse, 0) - (first_utterance + 1) * scratch_size :]
        encoding, min_score = rows[utterance, 3], np.float32(cutoff)
        count = select_top_tokens(
            row, 0, encoding, vocab_size, max_count, frame.best, min_score, scratch
        )
        count = copy_without_blank(blank, scratch, count, scratch)
        if count > frame.count:
            frame.first = _get_slot_offset(sparse, index)
            frame.count = copy_without_blank(blank, scratch, count, survivors[frame.first :])


@inline
def restore_pruned_token(
    sparse: SparseFrames, utterance: int, index: int, token: int
) -> np.float32:
    """Return the score of `token`, and add it to `sparse.frames[index]` whatever its rank.

    In a full frame it replaces the worst token, unless it is worse still.
    """
    frame, max_count = sparse.frames[index], sparse.pruned.max_count
    row = _request_row(sparse, utterance, index)
    score = load_score(row, sparse.pruned.rows[utterance, 3], token) if row else np.float32(-np.inf)
    survivors, new_rank, is_new = sparse.survivors[frame.first : frame.first + frame.count], 0, True
    for survivor in survivors:
        new_rank += survivor.score >= score
        is_new &= survivor.token != token
    if is_new and score > -np.inf and new_rank < max_count and frame.count <= max_count:
        frame.first, frame.count = _get_slot_offset(sparse, index), min(frame.count + 1, max_count)
        slot = sparse.survivors[frame.first :]
        for rank in range(frame.count - 1, -1, -1):
            if rank != new_rank:
                survivor = survivors[rank - (rank > new_rank)]
                slot[rank].token, slot[rank].score = survivor.token, survivor.score
        slot[new_rank].token, slot[new_rank].score = token, score
    return score


@inline
def is_row_missing(sparse: SparseFrames, utterance: int) -> bool:
    rows = sparse.pruned.rows
    return rows.shape[1] > REQUESTED_FRAME and rows[utterance, REQUESTED_FRAME] >= 0


def fetch_missing_rows(sparse: SparseFrames) -> None:
    """Copy the window from the GPU that a search of `sparse` has requested, if there is one."""
    for index in sparse.pruned.rows[:, REQUESTED_FRAME:].ravel().tolist():
        if index >= 0:
            sparse.pruned.rows.owners.fetch_window(index)  # type: ignore[attr-defined]


@inline
def _request_row(sparse: SparseFrames, utterance: int, index: int) -> int:
    """Return the address of frame `index`'s dense scores, or 0 if they are only on the GPU."""
    rows, first_frame = sparse.pruned.rows, sparse.spans[utterance, 0]
    if rows.shape[1] > REQUESTED_FRAME:
        first_frame = rows[utterance, WINDOW_START]
        if not first_frame <= index < rows[utterance, WINDOW_STOP]:
            rows[utterance, REQUESTED_FRAME] = index
            return 0
    return rows[utterance, 0] + (index - first_frame) * rows[utterance, 2]


@inline
def _get_slot_offset(sparse: SparseFrames, index: int) -> int:
    """The offset in `sparse.survivors` of the slot that is reserved for restoring frame `index`."""
    return len(sparse.survivors) - (len(sparse.frames) - index) * sparse.pruned.max_count
