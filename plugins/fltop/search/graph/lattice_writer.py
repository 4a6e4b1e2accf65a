"""Writing the graph search's back-pointers as a k2 lattice. Without merges, that is the best path.

One backward pass prunes to the output beam, numbers the states, and writes the arcs.
"""

from typing import Any

import numpy as np

from fltop.files.graphs import K2_ARC
from fltop.runtime.jit import inline, kernel, skip_type_dispatch, to_int64
from fltop.search.backpointers import BEFORE_START, MERGE, NO_ID
from fltop.search.graph.fst import BLANK, EPSILON, IndexedFst
from fltop.search.lattice import propagate_path_cost

# An arc as k2 stores it, the index of the graph's arc that it follows (or NO_ID), and its frame.
LATTICE_ARC = np.dtype([*K2_ARC.descr, ("arc", np.int32), ("frame", np.int32)], align=True)
LATTICE_ARC_FIELD_COUNT = len(LATTICE_ARC.descr)


def write_lattice(
    graph: IndexedFst,
    backpointers: np.ndarray,
    final_entry: int,
    output_beam: float,
    frames: np.ndarray,
) -> np.ndarray:
    """Return the arcs within `output_beam` nats that lead to `backpointers[final_entry]`.

    The result is (n, LATTICE_ARC_FIELD_COUNT) int32, which NumPy concatenates faster than records.
    Every path has an arc for each of `frames`. The arcs are sorted, and the states are numbered by
    frame, because k2 processes a lattice one such layer at a time.
    """
    path_costs, states = np.empty(final_entry + 1, np.float32), np.empty(final_entry + 1, np.int32)
    capacity = final_entry + len(frames)
    while True:
        arcs = np.empty(capacity, LATTICE_ARC)
        count = _write_arcs(graph, backpointers, output_beam, frames, path_costs, states, arcs)
        if count <= capacity:
            return arcs[capacity - count :].view(np.int32).reshape(count, LATTICE_ARC_FIELD_COUNT)
        capacity = count


@skip_type_dispatch
@kernel
def _write_arcs(
    graph: IndexedFst,
    backpointers: np.ndarray,
    output_beam: float,
    frames: np.ndarray,
    path_costs: np.ndarray,
    states: np.ndarray,
    arcs: np.ndarray,
) -> int:
    """Fill `arcs` from their end, and return the arc count, which may exceed `len(arcs)`.

    `path_costs` and `states` are scratch memory for each entry. `states` holds the lattice state
    that the entry leads to, numbered from the last until the final loop reverses that. The search
    has recorded each hypothesis's arcs contiguously, so they come sorted by source state.
    """
    for index in range(len(states)):
        path_costs[index], states[index] = np.inf, NO_ID
    path_costs[-1], states[-1] = -output_beam, 0
    arc_count, state_count, next_layer_frame = 0, 1, NO_ID
    first_source = first_target = layer_size = skipped_frames = first_blank_arc = 0
    for index in range(len(states) - 1, 0, -1):
        if path_costs[np.uint64(index)] > 0:
            continue
        entry, target = backpointers[np.uint64(index)], states[np.uint64(index)]
        propagate_path_cost(path_costs, entry, path_costs[np.uint64(index)])
        parent = np.uint64(entry.parent)
        if entry.token == MERGE:
            states[parent] = states[np.uint64(entry.alternative)] = target
            continue
        arc = graph.arcs[np.uint64(entry.arc)]
        end_frame = entry.frame + (arc.label != EPSILON)
        # An earlier layer begins. Its targets are copied for each blank frame that was skipped.
        if target >= first_source:
            first_target, layer_size = first_source, state_count - first_source
            skipped_frames, next_layer_frame = max(next_layer_frame - end_frame, 0), entry.frame
            first_blank_arc, arc_count = arc_count, arc_count + skipped_frames * layer_size
            first_source = state_count = state_count + skipped_frames * layer_size
        for copy in range(skipped_frames):
            state, frame = target + copy * layer_size, end_frame + skipped_frames - 1 - copy
            position = len(arcs) - 1 - first_blank_arc - (state - first_target)
            if position >= 0:
                source, score = state + layer_size, frames[frame].blank
                _set_arc(arcs[position], source, state, BLANK, score, arc.first_arc, frame)
        if entry.frame != BEFORE_START:
            if states[parent] == NO_ID:
                states[parent], state_count = state_count, state_count + 1
            arc_count, copy_count = arc_count + 1, skipped_frames * layer_size
            if arc_count <= len(arcs):
                layer = arcs[len(arcs) - arc_count : len(arcs) - first_blank_arc - copy_count]
                _insert_sorted_arc(layer, states[parent], target + copy_count, graph, entry)
    for written in arcs[max(len(arcs) - arc_count, 0) :]:
        written.source = state_count - 1 - written.source
        written.target = state_count - 1 - written.target
    return arc_count


@inline
def _insert_sorted_arc(
    arcs: np.ndarray, source: int, target: int, graph: IndexedFst, entry: Any
) -> None:
    """Insert the arc of `entry` in order among those from `source`. `arcs[0]` is free."""
    arc, index = graph.arcs[np.uint64(entry.arc)], 0
    label = to_int64(np.int32(arc.label))
    for later in arcs[1:]:
        is_in_order = later.label > label or (later.label == label and later.target <= target)
        if later.source != source or is_in_order:
            break
        _set_arc(
            arcs[index], source, later.target, later.label, later.score, later.arc, later.frame
        )
        index += 1
    graph_arc = entry.arc if entry.arc < graph.arc_count else NO_ID
    score = arc.score + entry.acoustic_score
    _set_arc(arcs[index], source, target, label, score, graph_arc, entry.frame)


@inline
def _set_arc(
    arc: Any, source: int, target: int, label: int, score: np.float32, graph_arc: int, frame: int
) -> None:
    arc.source, arc.target, arc.label = source, target, label
    arc.score, arc.arc, arc.frame = score, graph_arc, frame
