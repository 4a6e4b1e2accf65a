"""The end frame and the confidence margin of each token of a path.

Back-pointers store only the start frame of a token, so that the search pays nothing for the rest.
Between two starts a path has the token and then blanks; the best switch is found from the frames.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from fltop.pruning.sparse_frames import SCORE_FLOOR, SURVIVOR, SparseFrames
from fltop.runtime.jit import allocating_kernel, inline, kernel, skip_type_dispatch
from fltop.search.backpointers import NO_ID, Paths
from fltop.search.ctc.nbest import NbestList

ALIGNED_TOKEN = np.dtype(
    [
        ("token", np.int32),
        ("start", np.int32),  # Its first frame.
        ("end", np.int32),  # The frame after its last.
        ("word", np.int32),  # The word that ends with this token, or NO_ID.
        # The log odds against the best other spelling from here to the next token. As a difference
        # of scores within frames, it is the same for logits and log-probabilities.
        ("margin", np.float32),
    ],
    align=True,
)

# A token's alignment reads at most this many frames with survivors after its start. Otherwise
# a stream would have to keep and reread all the frames of a noisy pause.
MAX_LOOKAHEAD_FRAMES = 100

Silence = tuple[int, float]  # The separator or NO_ID, and the score added for each of its frames.
FrameScores = tuple[np.ndarray, np.ndarray, Silence]  # With one utterance's frames and survivors.

NO_SILENCE: Silence = NO_ID, 0.0
_NEGATIVE_INFINITY = np.float32(-np.inf)
_TOKENS_PER_BLOCK = 1 << 15


class NbestAlignments:
    """Item `rank` is the aligned tokens of that entry of `nbest`.

    Paths are written and aligned on demand, one block at a time, to bound the memory of long lists.
    """

    def __init__(self, nbest: NbestList, sparse: SparseFrames, silence: Silence) -> None:
        # The pruner reuses the memory of `sparse`.
        frames, survivors = _copy_frames(sparse.frames[slice(*sparse.spans[0])], sparse.survivors)
        self._sparse = SparseFrames(frames, survivors, np.array([[0, len(frames)]]))
        self._nbest, self._silence = nbest, silence
        self._block_size = _TOKENS_PER_BLOCK // int(nbest.path_nodes["length"][0]) + 1
        self._cache: tuple[int, list[np.ndarray]] = -1, []  # A block's index and its alignments.

    def iterate_blocks(self) -> Iterator[Paths]:
        return map(self._write_block, range(-(-len(self._nbest.ranked_nodes) // self._block_size)))

    def __getitem__(self, rank: int) -> np.ndarray:
        block_index, offset = divmod(rank, self._block_size)
        cached_index, alignments = self._cache
        if cached_index != block_index:
            paths = self._write_block(block_index)
            aligned = align_paths(paths, self._sparse, self._silence)
            starts = paths.headers["first_token"]
            bounds = pairwise((starts - starts[-1]).tolist())
            alignments = [aligned[start:stop] for stop, start in bounds]
            self._cache = block_index, alignments
        return alignments[offset]

    def _write_block(self, index: int) -> Paths:
        return self._nbest.write_paths(index * self._block_size, (index + 1) * self._block_size)


def align_paths(paths: Paths, sparse: SparseFrames, silence: Silence) -> np.ndarray:
    """Return an ALIGNED_TOKEN for each token of `paths`.

    `sparse` holds either one utterance per path, or the single utterance of all paths.
    """
    aligned = np.empty(len(paths.tokens) - paths.headers.item(-1)[1], ALIGNED_TOKEN)
    _align_paths(paths, sparse, silence, aligned)
    return aligned


@skip_type_dispatch
@kernel
def _align_paths(paths: Paths, sparse: SparseFrames, silence: Silence, aligned: np.ndarray) -> None:
    for path_index in range(len(paths.headers) - 1):
        span = sparse.spans[min(path_index, len(sparse.spans) - 1)]
        frames = sparse.frames[span[0] : span[1]]
        align_path(paths, path_index, (frames, sparse.survivors, silence), aligned)


@inline
def align_path(paths: Paths, path_index: int, scores: FrameScores, aligned: np.ndarray) -> None:
    """Fill in one path's records of `aligned`, which starts with those of the last path."""
    base = paths.headers[-1].first_token
    start, stop = paths.headers[path_index + 1], paths.headers[path_index]
    previous_token = NO_ID
    for index in range(start.first_token, stop.first_token):
        record, is_last = aligned[np.uint64(index - base)], index + 1 == stop.first_token
        record.token, record.start, record.word = paths.tokens[index], paths.frames[index], NO_ID
        next_token = NO_ID if is_last else paths.tokens[index + 1]
        next_start = len(scores[0]) if is_last else paths.frames[index + 1]
        _compute_end_and_margin(record, previous_token, next_token, next_start, scores)
        previous_token = record.token if record.end == next_start else NO_ID
    for index in range(start.first_word, stop.first_word):
        aligned[paths.word_end_indices[index] - base].word = paths.words[index]


@inline
def _compute_end_and_margin(
    record: Any, previous_token: int, next_token: int, next_start: int, scores: FrameScores
) -> None:
    """Set `record.end` and `record.margin`.

    `previous_token` is NO_ID unless it ends at `record.start`. `next_token` starts at `next_start`.
    """
    frames, survivors, (separator, sil_score) = scores
    token, frame = record.token, frames[np.uint64(record.start)]
    bonus = sil_score if token == separator else 0.0
    score, alternative = _get_token_scores(frame, survivors, token, NO_ID)
    total_gain = best_gain = score - _get_blank_score(frame)  # Over blanks in the same frames.
    margin, record.end = score - alternative, record.start + 1
    # A neighbour that takes one of several frames changes the times, but not the spelling.
    if frame.count > 1:
        alternative = _get_token_scores(frame, survivors, token, previous_token)[1]
    extended_margin, lookahead = score - alternative, 0  # If the token lasts through `time`.
    for time in range(record.start + 1, next_start):
        frame, is_last = frames[np.uint64(time)], time + 1 == next_start
        if frame.count == 0:
            total_gain = _NEGATIVE_INFINITY
            continue
        lookahead += 1
        if lookahead > MAX_LOOKAHEAD_FRAMES:
            break
        neighbour = next_token if is_last else NO_ID
        score, alternative = _get_token_scores(frame, survivors, token, neighbour)
        gain = score - _get_blank_score(frame)
        total_gain += gain
        margin = min(margin, _get_blank_score(frame) - alternative)
        extended_margin = min(extended_margin, score - alternative)
        # Two equal tokens need a blank between them.
        if total_gain + bonus * (time + 1 - record.end) > best_gain and neighbour != token:
            best_gain, margin, record.end = total_gain, extended_margin, time + 1
        extended_margin = min(extended_margin, gain)  # A blank within the token would double it.
    record.margin = min(best_gain, margin)


@inline
def _get_token_scores(
    frame: Any, survivors: np.ndarray, token: int, neighbour: int
) -> tuple[np.float32, np.float32]:
    """Return the score of `token`, and the best score of any survivor but it and `neighbour`."""
    score = alternative = _NEGATIVE_INFINITY
    for index in range(frame.first, frame.first + frame.count):
        other_token, other_score = survivors[index].token, survivors[index].score
        score = other_score if other_token == token else score
        is_alternative = (other_token != token) & (other_token != neighbour)
        alternative = max(alternative, other_score if is_alternative else _NEGATIVE_INFINITY)
    return score, alternative


@inline
def _get_blank_score(frame: Any) -> np.float32:
    return max(frame.blank, frame.best + np.float32(SCORE_FLOOR))


@allocating_kernel
def _copy_frames(frames: np.ndarray, survivors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a copy of `frames`, and a compact copy of their survivors."""
    frames, offset = frames.copy(), 0
    packed = np.empty(frames["count"].sum(), SURVIVOR)
    for frame in frames:
        for index in range(frame.count):
            packed[offset + index] = survivors[frame.first + index]
        frame.first, offset = offset, offset + frame.count
    return frames, packed
