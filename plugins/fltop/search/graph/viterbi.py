"""Viterbi beam search through a decoding graph. It maximizes the sum of emission and arc scores.

k2 and Kaldi try every arc of every active state. Unless the search is exhaustive, this tries only
those labeled with blank or with one of the frame's survivors.

A hypothesis's `node` is ROOT if its state is final, so the beam retains the best of those. In a
frame for which a path has no back-pointer, it takes a blank self-loop with score 0.
"""

from typing import Any

import numpy as np

from fltop.pruning.restoration import is_row_missing, restore_pruned_token, restore_pruned_tokens
from fltop.pruning.sparse_frames import SparseFrames
from fltop.runtime.intrinsics import prefetch_item
from fltop.runtime.jit import inline, kernel, skip_type_dispatch, to_int64
from fltop.search.adaptive_beam import (
    compute_restore_cutoff,
    filter_score_gap,
    finish_step,
    reset_adaptive_beam,
    resize_beam,
)
from fltop.search.backpointers import BEFORE_START, NO_ID
from fltop.search.beam import (
    ROOT,
    Beam,
    add_candidate,
    append_backpointer,
    has_overflowed,
    is_within_beam,
    limit_candidates,
    reset_beam,
    reset_candidates,
    store_candidates,
)
from fltop.search.graph.fst import (
    BLANK,
    EPSILON,
    FINAL,
    FLAG_BITS,
    HAS_BLANK_SELF_LOOP,
    HAS_EPSILONS,
    IS_FINAL,
    IndexedFst,
)

CURSOR = np.dtype(
    [
        ("blank", np.int64),  # Its column. Its label is 0, and a column before it has label + 1.
        ("is_always_exhaustive", np.bool_),
        ("start_arc", np.int64),
        # The position, so that the search can resume after an overflow or with more frames.
        ("frames_decoded", np.int64),  # Frames consumed in all calls, or BEFORE_START.
        ("chunk_offset", np.int64),  # Frames consumed in this call.
        ("is_dead", np.bool_),  # No hypothesis could consume the next frame.
        ("can_skip_blank_frames", np.bool_),  # Another blank would change no state or ranking.
        ("skipped_blank_score", np.float64),  # The sum over those frames, for all hypotheses.
        ("is_complete", np.bool_),  # Whether a path has reached a final arc.
    ],
    align=True,
)

_NOT_FINAL = ROOT + 1
_ARCS_PER_CACHE_LINE = 4
_NO_EMISSION = np.float32(0)  # The acoustic score of an arc that consumes no frame.


@skip_type_dispatch
@kernel
def search_frames(
    cursors: np.ndarray,
    adaptive_beams: np.ndarray,
    graph: IndexedFst,
    beam: Beam,
    label_scores: np.ndarray,
    sparse: SparseFrames,
) -> bool:
    """Consume the one utterance of `sparse`. Return False if a buffer overflowed before its end.

    The beam's only candidate is then the best way to end there. `cursors` and `adaptive_beams`
    have one record each. `label_scores` is scratch memory: `graph.max_label + 2` float32, all -inf.
    """
    cursor, adaptive = cursors[0], adaptive_beams[0]
    is_started = cursor.frames_decoded != BEFORE_START
    if not (is_started or _start_utterance(cursor, adaptive, graph, beam)):
        return False
    start, stop = sparse.spans[0, 0], sparse.spans[0, 1]
    for index in range(start + cursor.chunk_offset, stop):
        if cursor.is_dead:
            break
        frame = sparse.frames[np.uint64(index)]
        if frame.count == 0 and cursor.can_skip_blank_frames:
            cursor.skipped_blank_score += frame.blank
        elif not _decode_frame(cursor, adaptive, graph, beam, label_scores, sparse, index):
            return False
        cursor.frames_decoded += not cursor.is_dead
        cursor.chunk_offset += 1
    _process_final_arcs(cursor, graph, beam)
    return not has_overflowed(beam)


@inline
def _start_utterance(cursor: Any, adaptive: Any, graph: IndexedFst, beam: Beam) -> bool:
    reset_adaptive_beam(adaptive)
    beam.state[0].size, beam.state[0].threshold = adaptive.max_size, np.inf
    reset_beam(beam, np.uint64(0), 0, 0, NO_ID)
    reset_candidates(beam, -np.inf)
    _extend_with_arc(graph, beam, beam.hypotheses[0], cursor.start_arc, _NO_EMISSION, BEFORE_START)
    _process_nonemitting(graph, beam, 0)
    if has_overflowed(beam):
        return False
    store_candidates(beam)
    _update_exhaustive(cursor, adaptive, beam)
    cursor.frames_decoded, cursor.skipped_blank_score = 0, 0.0
    cursor.is_dead = cursor.can_skip_blank_frames = False
    return True


@inline
def _decode_frame(
    cursor: Any,
    adaptive: Any,
    graph: IndexedFst,
    beam: Beam,
    label_scores: np.ndarray,
    sparse: SparseFrames,
    index: int,
) -> bool:
    """Consume `sparse.frames[index]`, or on overflow leave the beam unchanged and return False.

    If tokens are restored after the survivors have been tried, the step is repeated.
    """
    state, frame = beam.state[0], sparse.frames[np.uint64(index)]
    original_first, original_count = frame.first, frame.count
    resize_beam(adaptive, state, 0.0)
    cutoff, may_restore = np.inf, sparse.pruned.max_count > 0
    if adaptive.is_exhaustive and may_restore:
        _read_arc_tokens(cursor, graph, beam, label_scores, sparse, index)
        may_restore = False
    elif adaptive.recovery_margin:
        cutoff = frame.best + adaptive.log_threshold - adaptive.recovery_margin
    tried_count, backpointer_count = -1, state.backpointer_count
    while True:
        if cutoff < np.inf:
            restore_pruned_tokens(sparse, 0, index, cutoff)
        if frame.count == tried_count:
            break
        # `grow_buffers` sees only the last pass, so an earlier one must leave no back-pointers.
        tried_count, state.backpointer_count = to_int64(frame.count), backpointer_count
        survivors = sparse.survivors[frame.first :][:tried_count]
        _process_emitting(cursor, adaptive, graph, beam, label_scores, frame.blank, survivors)
        _process_nonemitting(graph, beam, cursor.frames_decoded + 1)
        if not may_restore or has_overflowed(beam):  # The score gap needs all candidates.
            break
        cutoff = compute_restore_cutoff(adaptive, frame, _compute_score_gap(beam, frame))
        may_restore = False
    if has_overflowed(beam) or is_row_missing(sparse, 0):
        frame.first, frame.count = original_first, original_count
        return False
    cursor.is_dead = state.candidate_count == 0
    if not cursor.is_dead:
        finish_step(adaptive, beam, frame, sparse.survivors)
        _update_exhaustive(cursor, adaptive, beam)
        is_pruned = not (adaptive.is_exhaustive or adaptive.recovery_margin)
        cursor.can_skip_blank_frames = (
            frame.count == 0
            and (is_pruned or sparse.pruned.max_count == 0)
            and _all_have_blank_self_loops(beam)
        )
    return True


@inline
def _update_exhaustive(cursor: Any, adaptive: Any, beam: Beam) -> None:
    """While no path could end, one lost token might lose the whole result, whatever the fan-out."""
    can_end = beam.state[0].best_root_score > -np.inf
    adaptive.is_exhaustive = cursor.is_always_exhaustive or not can_end


@inline
def _process_emitting(
    cursor: Any,
    adaptive: Any,
    graph: IndexedFst,
    beam: Beam,
    label_scores: np.ndarray,
    blank_score: np.float32,
    survivors: np.ndarray,
) -> None:
    """Begin a step, and extend each hypothesis with its arcs for blank and for `survivors`."""
    frame, sentinel = cursor.frames_decoded, np.uint64(len(label_scores) - 1)
    label_scores[BLANK] = blank_score
    for survivor in survivors:
        label_scores[min(_get_label(cursor, survivor), sentinel)] = survivor.score
    label_scores[sentinel] = -np.inf  # For all higher labels, among them EPSILON and FINAL.
    reset_candidates(beam, -np.inf)
    for source_index in range(beam.state[0].hypothesis_count):
        source = beam.hypotheses[source_index]
        start, stop = _get_arc_range(source)
        # Most states have so few arcs that a linear scan is faster than a binary search.
        if stop - start <= _ARCS_PER_CACHE_LINE * len(survivors) or adaptive.is_exhaustive:
            for index in range(start, stop):
                score = label_scores[min(np.uint64(graph.arcs[np.uint64(index)].label), sentinel)]
                _extend_with_arc(graph, beam, source, index, score, frame)
        else:
            for survivor in survivors:
                if not is_within_beam(beam, source.score + survivor.score + graph.max_score, ROOT):
                    break
                label = _get_label(cursor, survivor)
                index = _find_first_arc(graph, start, stop, label)
                _extend_with_label(graph, beam, source, index, stop, label, survivor.score, frame)
            _extend_with_label(graph, beam, source, start, stop, BLANK, blank_score, frame)
        limit_candidates(beam)
    for label in range(len(label_scores) if adaptive.is_exhaustive else 0):
        label_scores[label] = -np.inf
    for survivor in survivors:
        label_scores[min(_get_label(cursor, survivor), sentinel)] = -np.inf


@inline
def _process_nonemitting(graph: IndexedFst, beam: Beam, frame: int) -> None:
    # A candidate whose score improves becomes pending again. Epsilons form no cycle, so this ends.
    any_pending = graph.has_epsilons
    while any_pending:
        any_pending, index = False, 0
        while index < beam.state[0].candidate_count:
            source, index = beam.candidates[index], index + 1
            if source.has_pending_epsilons:
                source.has_pending_epsilons, any_pending = 0, True
                start, stop = _get_arc_range(source)
                start = _find_first_arc(graph, start, stop, EPSILON)
                _extend_with_label(graph, beam, source, start, stop, EPSILON, _NO_EMISSION, frame)


@inline
def _process_final_arcs(cursor: Any, graph: IndexedFst, beam: Beam) -> None:
    """If no hypothesis has a final arc, the start arc, with score 0, substitutes for one."""
    state = beam.state[0]
    reset_candidates(beam, -np.inf)
    for source_index in range(0 if cursor.is_dead else state.hypothesis_count):
        start, stop = _get_arc_range(beam.hypotheses[source_index])
        for index in range(_find_first_arc(graph, start, stop, FINAL), stop):
            _add_final_candidate(cursor, graph, beam, beam.hypotheses[source_index], index)
    cursor.is_complete = state.candidate_count > 0
    for source_index in range(0 if cursor.is_complete else state.hypothesis_count):
        _add_final_candidate(cursor, graph, beam, beam.hypotheses[source_index], cursor.start_arc)


@inline
def _compute_score_gap(beam: Beam, frame: Any) -> float:
    """Return how far the best candidate is below the best hypothesis plus `frame.best`."""
    max_score, score_gap = beam.hypotheses[0].score + frame.best, np.inf
    for index in range(beam.state[0].candidate_count):
        score_gap = filter_score_gap(min(score_gap, max_score - beam.candidates[index].score))
        if not score_gap:
            break
    return score_gap


@inline
def _read_arc_tokens(
    cursor: Any,
    graph: IndexedFst,
    beam: Beam,
    label_scores: np.ndarray,
    sparse: SparseFrames,
    index: int,
) -> None:
    """Set `label_scores` for the token of every arc of every hypothesis, and restore that token."""
    for source in beam.hypotheses[: beam.state[0].hypothesis_count]:
        start, stop = _get_arc_range(source)
        for arc in graph.arcs[start:stop]:
            if BLANK < arc.label < EPSILON and label_scores[arc.label] == -np.inf:
                token = arc.label - (arc.label <= cursor.blank)
                label_scores[arc.label] = restore_pruned_token(sparse, 0, index, token)


@inline
def _all_have_blank_self_loops(beam: Beam) -> bool:
    flags = HAS_BLANK_SELF_LOOP
    for index in range(beam.state[0].hypothesis_count):
        flags &= beam.hypotheses[index].state_info
    return flags != 0


@inline
def _get_label(cursor: Any, survivor: Any) -> Any:
    return np.uint64(survivor.token + (survivor.token < cursor.blank))


@inline
def _get_arc_range(hypothesis: Any) -> tuple[int, int]:
    start = to_int64(hypothesis.first_arc)
    return start, start + (hypothesis.state_info >> FLAG_BITS)


@inline
def _find_first_arc(graph: IndexedFst, start: int, stop: int, label: int) -> int:
    """Return the first index in [start, stop) whose label is at least `label`, or else `stop`."""
    count = stop - start
    while count > _ARCS_PER_CACHE_LINE:
        half = count >> 1
        start += half if graph.arcs[np.uint64(start + half)].label < label else 0
        count -= half
    while start < stop and graph.arcs[np.uint64(start)].label < label:
        start += 1
    return start


@inline
def _extend_with_label(
    graph: IndexedFst,
    beam: Beam,
    source: Any,
    index: int,
    stop: int,
    label: int,
    acoustic_score: np.float32,
    frame: int,
) -> None:
    while index < stop and graph.arcs[np.uint64(index)].label == label:
        _extend_with_arc(graph, beam, source, index, acoustic_score, frame)
        index += 1


@inline
def _extend_with_arc(
    graph: IndexedFst, beam: Beam, source: Any, index: int, acoustic_score: np.float32, frame: int
) -> None:
    arc = graph.arcs[np.uint64(index)]
    score = source.score + acoustic_score + arc.score
    node = ROOT if arc.state_info & IS_FINAL else _NOT_FINAL
    if is_within_beam(beam, score, node) & (score > -np.inf):
        prefetch_item(graph.arcs, np.int64(arc.first_arc))
        entry = to_int64(source.backpointer)
        is_blank_self_loop = (arc.label == BLANK) & (arc.first_arc == index) & (arc.score == 0)
        if beam.state[0].keeps_alternatives or not is_blank_self_loop:
            entry = _record_arc(beam, source, index, acoustic_score, frame)
        first_arc, info = np.uint64(arc.first_arc), arc.state_info
        add_candidate(beam, score, first_arc, node, info, info & HAS_EPSILONS, entry)


@inline
def _add_final_candidate(
    cursor: Any, graph: IndexedFst, beam: Beam, source: Any, index: int
) -> None:
    score = source.score + graph.arcs[index].score + cursor.skipped_blank_score
    if score > -np.inf:
        entry = _record_arc(beam, source, index, _NO_EMISSION, cursor.frames_decoded)
        add_candidate(beam, score, np.uint64(0), ROOT, 0, 0, entry)


@inline
def _record_arc(beam: Beam, source: Any, arc: int, acoustic_score: np.float32, frame: int) -> int:
    entry = append_backpointer(beam, source.backpointer, arc, frame, NO_ID)
    beam.backpointers[np.uint64(entry)].acoustic_score = acoustic_score
    return entry
