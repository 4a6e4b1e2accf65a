"""Word times for a stream: after each chunk, align the best path and split off its final words.

The prefix on which all hypotheses agree is stable: no later frame can change it. A tracker aligns
only the path after that prefix, and keeps only the frames that this needs, in a `FrameLog`.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fltop.alignment.tokens import (
    ALIGNED_TOKEN,
    MAX_LOOKAHEAD_FRAMES,
    NO_SILENCE,
    Silence,
    align_path,
)
from fltop.alignment.words import (
    WORD_SPAN,
    GraphWordSegmenter,
    Word,
    WordBoundaries,
    WordReader,
    write_word_spans,
)
from fltop.pruning.sparse_frames import (
    FRAME,
    NO_FRAMES,
    SURVIVOR,
    SparseFrames,
    check_survivor_count,
)
from fltop.runtime.jit import inline, kernel, skip_type_dispatch
from fltop.search.backpointers import (
    BEFORE_START,
    Paths,
    allocate_paths,
    find_common_ancestor_frame,
)
from fltop.search.beam import Beam
from fltop.search.interface import BestPaths

if TYPE_CHECKING:  # Each decoder imports only its own search.
    from fltop.search.ctc.driver import CtcSearch
    from fltop.search.graph.driver import GraphSearch

_LOG_PADDING = 512  # Frames of extra capacity in a new log.
# The logged frames that a token's alignment can read. At most every other one is a blank run.
_MAX_FRAMES_PER_TOKEN = 2 * MAX_LOOKAHEAD_FRAMES + 4
_CONTEXT_TOKENS = 2  # Tokens of final words that are aligned again, as they affect the next word.
_FRAME_COUNT, _SURVIVOR_COUNT, _NEXT_TIME = range(3)


class FrameLog(NamedTuple):
    """The frames that a stream still needs. A run of frames without survivors is stored as one."""

    counts: np.ndarray  # Indexed by _FRAME_COUNT, _SURVIVOR_COUNT and _NEXT_TIME.
    frames: np.ndarray
    times: np.ndarray  # The index of each of `frames` in the utterance.
    survivors: np.ndarray


class _CtcBuffers(NamedTuple):
    log: FrameLog
    paths: Paths  # The best path from the last stable token on, as the search writes it.
    tokens: np.ndarray  # ALIGNED_TOKEN records of the whole best path.
    spans: np.ndarray  # WORD_SPAN records of its words from `first_open_token` on.


_EMPTY_LOG = FrameLog(
    np.zeros(3, np.int64), np.empty(0, FRAME), np.empty(0, np.int32), np.empty(0, SURVIVOR)
)
_EMPTY_BUFFERS = _CtcBuffers(
    _EMPTY_LOG, allocate_paths(1, 0), np.empty(0, ALIGNED_TOKEN), np.empty(0, WORD_SPAN)
)

# `(stable_tokens, resume_frame, first_open_token)`: the number of stable tokens, the start frame of
# the last of them, and the index of the token before which all words are final.
_Progress = tuple[int, int, int]


class CtcWordTracker:
    """Advances a CTC search through one turn of a stream, and tracks the words of its best path.

    Args:
        search: a search on which `init_decoding` has just been called.
        frame_offset: the turn's first frame in the stream. It is added to all times.
        reader, silence: as for the alignment of a whole utterance.
        truncate_history: whether to drop the back-pointers and frames of the stable prefix.

    Attributes:
        omitted_token_count: with `truncate_history`, the number of leading tokens of final words
            that `align_paths` leaves out.
    """

    omitted_token_count = 0

    def __init__(
        self,
        search: "CtcSearch",
        frame_offset: int,
        reader: WordReader,
        silence: Silence,
        truncate_history: bool,
    ) -> None:
        self._search, self._frame_offset, self._reader = search, frame_offset, reader
        self._silence, self._truncate_history = silence, truncate_history
        self._constants = reader.boundaries, silence, truncate_history
        self._buffers, self.final_word_count = _EMPTY_BUFFERS, 0
        self._progress: _Progress = 0, BEFORE_START, 0

    def advance(self, sparse: SparseFrames) -> tuple[list[Word], list[Word]]:
        """Decode the chunk `sparse`, and return the words that became final, and the tail."""
        if not _has_capacity(self._buffers.log, sparse):
            self._grow_buffers(sparse)
        buffers, (_, resume_frame, first_open_token) = self._buffers, self._progress
        self._search.advance_and_trace_back(sparse, resume_frame, buffers.paths)
        max_stable_frame = self._search.find_max_stable_frame(resume_frame)
        self._progress, token_count, first_new, first_tail, word_count = _commit_stable_prefix(
            buffers, self._constants, self._progress, sparse, self._search.beam, max_stable_frame
        )
        words = self._reader.build_words(
            buffers.spans[first_new:word_count], self._token_ids[first_open_token:token_count]
        )
        if self._frame_offset:
            _shift_words(words, self._frame_offset)
        final_count = first_tail - first_new
        self.final_word_count += final_count
        return words[:final_count], words[final_count:]

    def align_paths(self, paths: BestPaths) -> Iterator[tuple[float, np.ndarray]]:
        """Yield the score and the ALIGNED_TOKEN records of each of the turn's `paths`."""
        all_aligned = _align_with_log(self._buffers.log, paths.buffers, self._silence)
        stable_tokens = self._progress[0]
        for score, token_slice, _ in paths.utterances[0]:
            aligned = all_aligned[token_slice]
            if self._truncate_history and stable_tokens:
                # The path overlaps the stable prefix. Bytes are joined faster than records.
                prefix = self._buffers.tokens[self.omitted_token_count : stable_tokens]
                joined = bytearray(prefix.view(np.uint8)) + aligned[1:].tobytes()
                aligned = np.frombuffer(joined, ALIGNED_TOKEN)
            aligned["start"] += self._frame_offset
            aligned["end"] += self._frame_offset
            yield score, aligned

    def _grow_buffers(self, sparse: SparseFrames) -> None:
        """Each token starts in a logged frame, so the log's capacity bounds all other buffers."""
        log, _, tokens, _ = self._buffers
        stable_tokens, resume_frame, first_open_token = self._progress
        drops_frames = self._truncate_history and log.counts[_FRAME_COUNT]
        log = _compact_log(
            log, sparse, self._search.list_token_starts(resume_frame) if drops_frames else None
        )
        max_tokens = stable_tokens + len(log.frames)
        if max_tokens > len(tokens):
            old_bytes = tokens.view(np.uint8)
            tokens = np.empty(max_tokens + max_tokens // 4, ALIGNED_TOKEN)
            tokens.view(np.uint8)[: len(old_bytes)] = old_bytes
            self._token_ids = tokens["token"]
        max_words = (max_tokens - first_open_token) * self._reader.max_words_per_token
        paths = allocate_paths(1, len(log.frames))
        self._buffers = _CtcBuffers(log, paths, tokens, np.empty(max_words, WORD_SPAN))


class GraphWordTracker:
    """The same as `CtcWordTracker` for a graph search, whose words `segmenter` finds."""

    def __init__(
        self, search: "GraphSearch", frame_offset: int, segmenter: GraphWordSegmenter
    ) -> None:
        self._search, self._frame_offset, self._segmenter = search, frame_offset, segmenter
        self._log = _EMPTY_LOG
        self._final: list[Word] = []
        # The next alignment starts at this frame, with this many tokens of final words.
        self._resume_frame = self._context_tokens = 0
        # The labels are those within the stable frames whose words are not final yet.
        self._stable_frames, self._stable_labels = 0, np.empty((0, 3), np.int32)
        self.advance(NO_FRAMES)  # A graph can output words before the first frame.

    @property
    def words(self) -> list[Word]:
        return self._final + self._tail

    @property
    def final_word_count(self) -> int:
        return len(self._final)

    def advance(self, sparse: SparseFrames) -> tuple[list[Word], list[Word]]:
        """Decode the chunk `sparse`, and return the words that became final, and the tail."""
        self._search.advance_decoding(sparse)
        if not _has_capacity(self._log, sparse):
            times = self._log.times[: self._log.counts[_FRAME_COUNT]]
            self._log = _compact_log(self._log, sparse, times[times >= self._resume_frame])
        _log_chunk(self._log, sparse)  # After the search, which may have restored pruned tokens.

        paths = self._search.trace_back(self._resume_frame, sparse)
        assert paths.graph_output is not None
        labels = paths.graph_output.labels
        labels = np.concatenate([self._stable_labels, labels[labels[:, 1] >= self._stable_frames]])
        self._stable_frames = self._search.count_stable_frames()
        aligned = _align_with_log(self._log, paths.buffers, NO_SILENCE)
        words, last_tokens = self._segmenter.segment_words(
            aligned, labels, self._context_tokens, self._stable_frames
        )
        if self._frame_offset:
            _shift_words(words, self._frame_offset)
        final, self._tail = words[: len(last_tokens)], words[len(last_tokens) :]
        if final:
            self._context_tokens = min(_CONTEXT_TOKENS, last_tokens[-1] + 1)
            self._resume_frame = aligned["start"].item(last_tokens[-1] + 1 - self._context_tokens)
        self._final += final
        self._stable_labels = labels[labels[:, 1] < self._stable_frames][len(final) :]
        return final, self._tail.copy()


def _shift_words(words: list[Word], frame_offset: int) -> None:
    for word in words:
        word.start, word.end = word.start + frame_offset, word.end + frame_offset


@skip_type_dispatch
@kernel
def _commit_stable_prefix(
    buffers: _CtcBuffers,
    constants: tuple[WordBoundaries, Silence, bool],
    progress: _Progress,
    sparse: SparseFrames,
    beam: Beam,
    max_stable_frame: int,
) -> tuple[_Progress, int, int, int, int]:
    """Log `sparse`, align `buffers.paths`, and extend the stable prefix up to `max_stable_frame`.

    Return the new progress, the number of tokens, and three indices into `buffers.spans`: the first
    word that has just become final, the first word of the tail, and the number of words.
    """
    (log, paths, tokens, spans), (boundaries, silence, truncate_history) = buffers, constants
    old_stable_tokens, resume_frame, first_open_token = progress
    _append_frames(log, sparse)
    # The last stable token is aligned again only to tell whether it is adjacent to the next one.
    first = max(old_stable_tokens - 1, 0)
    margin, end = tokens[first].margin, tokens[first].end
    token_count = first + _write_alignment(log, paths, silence, tokens[first:])
    if old_stable_tokens:
        tokens[first].margin, tokens[first].end = margin, end

    stable_tokens = old_stable_tokens
    ancestor_frame = find_common_ancestor_frame(
        beam.backpointers, beam.hypotheses, beam.state[0].hypothesis_count, truncate_history
    )
    stable_frame = min(ancestor_frame, max_stable_frame)
    while stable_tokens < token_count and tokens[stable_tokens].start < stable_frame:
        stable_tokens, resume_frame = stable_tokens + 1, tokens[stable_tokens].start

    word_count = write_word_spans(boundaries, tokens[first_open_token:token_count], spans)
    first_new = first_tail = 0
    for span in spans[:word_count]:
        first_new += first_open_token + span.stop_token <= old_stable_tokens
        first_tail += first_open_token + span.stop_token <= stable_tokens
    if first_tail:
        first_open_token += spans[first_tail - 1].last_token
        # The separators before a token count towards the confidence of its words.
        while first_open_token and boundaries.is_space[tokens[first_open_token - 1].token]:
            first_open_token -= 1
    progress = stable_tokens, resume_frame, first_open_token
    return progress, token_count, first_new, first_tail, word_count


def _has_capacity(log: FrameLog, sparse: SparseFrames) -> bool:
    frame_count, survivor_count, _ = log.counts.tolist()
    has_frames = frame_count + len(sparse.frames) < len(log.frames)
    return has_frames and survivor_count + len(sparse.survivors) <= len(log.survivors)


def _compact_log(log: FrameLog, sparse: SparseFrames, token_starts: np.ndarray | None) -> FrameLog:
    """Return a copy of `log` with capacity for `sparse`.

    Unless `token_starts` is None, it keeps only the frames that tokens starting there can read.
    """
    frame_count, survivor_count, next_time = log.counts.tolist()
    check_survivor_count(survivor_count + len(sparse.survivors))
    kept = np.arange(frame_count)
    if token_starts is not None and frame_count:
        latest_start = np.full(frame_count + 1, -_MAX_FRAMES_PER_TOKEN)
        start_indices = log.times[:frame_count].searchsorted(token_starts)
        latest_start[start_indices] = start_indices
        kept = kept[kept - np.maximum.accumulate(latest_start[:-1]) < _MAX_FRAMES_PER_TOKEN]
    frame_capacity = 2 * len(kept) + len(sparse.frames) + _LOG_PADDING
    kept_survivors = int(log.frames["count"][kept].sum())
    compacted = FrameLog(
        np.array([0, 0, next_time], np.int64),
        np.empty(frame_capacity, FRAME),
        np.empty(frame_capacity, np.int32),
        np.empty(2 * (kept_survivors + _LOG_PADDING) + len(sparse.survivors), SURVIVOR),
    )
    if frame_count:
        _copy_logged_frames(log, kept, compacted)
    return compacted


def _align_with_log(log: FrameLog, paths: Paths, silence: Silence) -> np.ndarray:
    """Return what `align_paths` would for all the frames. It overwrites `paths.frames`."""
    aligned = np.empty(len(paths.tokens) - paths.headers.item(-1)[1], ALIGNED_TOKEN)
    _align_logged_paths(log, paths, silence, aligned)
    return aligned


@skip_type_dispatch
@kernel
def _align_logged_paths(log: FrameLog, paths: Paths, silence: Silence, aligned: np.ndarray) -> None:
    _write_alignment(log, paths, silence, aligned)


@inline
def _write_alignment(log: FrameLog, paths: Paths, silence: Silence, aligned: np.ndarray) -> int:
    """Align `paths` by indices into `log`, convert those to times, and return the token count."""
    times = log.times[: log.counts[_FRAME_COUNT]]
    starts = paths.frames[paths.headers[-1].first_token :]
    for index in range(len(starts)):
        starts[index] = _find_frame_index(times, starts[index])
    for path_index in range(len(paths.headers) - 1):
        align_path(paths, path_index, (log.frames[: len(times)], log.survivors, silence), aligned)
    for token in aligned[: len(starts)]:
        token.start, token.end = times[token.start], times[token.end - 1] + 1
    return len(starts)


@inline
def _find_frame_index(times: np.ndarray, time: int) -> int:
    low, high = 0, len(times)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if times[middle] < time else (low, middle)
    return low


@skip_type_dispatch
@kernel
def _log_chunk(log: FrameLog, sparse: SparseFrames) -> None:
    _append_frames(log, sparse)


@inline
def _append_frames(log: FrameLog, sparse: SparseFrames) -> None:
    counts = log.counts
    for frame in sparse.frames:
        if frame.count or (counts[_FRAME_COUNT] and log.frames[counts[_FRAME_COUNT] - 1].count):
            _append_frame(log, frame, sparse.survivors, counts[_NEXT_TIME])
        counts[_NEXT_TIME] += 1


@skip_type_dispatch
@kernel
def _copy_logged_frames(source: FrameLog, indices: np.ndarray, target: FrameLog) -> None:
    for index in indices:
        _append_frame(target, source.frames[index], source.survivors, source.times[index])


@inline
def _append_frame(log: FrameLog, frame: Any, survivors: np.ndarray, time: int) -> None:
    index, offset = log.counts[_FRAME_COUNT], log.counts[_SURVIVOR_COUNT]
    copy, log.times[index] = log.frames[index], time
    copy.first, copy.count, copy.blank, copy.best = offset, frame.count, frame.blank, frame.best
    for survivor in survivors[frame.first : frame.first + frame.count]:
        log.survivors[offset].token, log.survivors[offset].score = survivor.token, survivor.score
        offset += 1
    log.counts[_FRAME_COUNT], log.counts[_SURVIVOR_COUNT] = index + 1, offset
