"""A decoding graph, validated and indexed for the search.

There is no table of states. Each arc holds the range of its target's arcs, so that a step through
the graph costs one cache miss and not two.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fltop.files import graphs
from fltop.runtime.jit import inline, kernel

# Labels are compared as unsigned integers, which is how k2 sorts them.
BLANK, EPSILON, FINAL = 0, graphs.EPSILON_LABEL % 2**32, graphs.FINAL_LABEL % 2**32
MAX_ARCS = 2**30

# A state's flags. HAS_BLANK_SELF_LOOP means that its only blank arc is a self-loop with score 0.
IS_FINAL, HAS_BLANK_SELF_LOOP, HAS_EPSILONS = 1, 2, 4
FLAG_BITS = 3

ARC = np.dtype(
    [
        ("label", np.uint32),
        ("score", np.float32),
        ("first_arc", np.uint32),  # The target state's first arc, which also serves as its id.
        ("state_info", np.uint32),  # The target state's `arc_count << FLAG_BITS | flags`.
    ],
    align=True,
)

UNSORTED_MESSAGE = "the graph is not arc-sorted; use k2.arc_sort(graph)"


class IndexedFst(NamedTuple):
    """One or more graphs. Their arcs keep their order, followed by one start arc for each graph."""

    arcs: np.ndarray
    arc_count: int  # Without the start arcs, which lead into the start states.
    max_label: int
    max_score: float  # Of any arc.
    has_epsilons: bool
    fan_out: float  # The mean number of a state's arcs, without blanks and a token's repeats.

    def list_start_arcs(self, utterance_count: int) -> list[int]:
        graph_count = len(self.arcs) - self.arc_count
        check_graph_count(graph_count, utterance_count)
        return [self.arc_count + index % graph_count for index in range(utterance_count)]


def index_graphs(arcs: np.ndarray, arc_splits: np.ndarray | None = None) -> IndexedFst:
    """Index k2's (n, 4) int32 `arcs`. Graph `g` has `arc_splits[g] : arc_splits[g + 1]`."""
    if len(arcs) > MAX_ARCS:
        raise ValueError(f"a graph may have up to {MAX_ARCS:,} arcs, not {len(arcs):,}")
    input_arcs = np.ascontiguousarray(arcs).view(graphs.K2_ARC)[:, 0]
    splits = [0, len(arcs)] if arc_splits is None else arc_splits.tolist()
    indexed = np.empty(len(arcs) + len(splits) - 1, ARC)
    state_count = 0
    for graph, (start, stop) in enumerate(pairwise(splits)):
        if start == stop:
            raise ValueError(f"graph {graph} is empty: it accepts nothing")
        states = np.zeros((_count_states(input_arcs[start:stop]), 2), np.int64)
        state_count += len(states)
        if not _index_arcs(input_arcs[start:stop], start, len(arcs) + graph, states, indexed):
            raise ValueError(UNSORTED_MESSAGE)
        if (count := states[:, 1].max() >> FLAG_BITS) > (limit := 2 ** (32 - FLAG_BITS) - 1):
            raise ValueError(f"a state may have up to {limit:,} arcs, not {count:,}")
    max_score, max_label = float(input_arcs["score"].max()), int(input_arcs["label"].max())
    if not max_score < np.inf:
        raise ValueError("the graph's scores hold NaN or +inf")
    has_epsilons = bool(input_arcs["label"].min() == graphs.EPSILON_LABEL)
    is_token = input_arcs["label"] != BLANK
    is_repeat = is_token & (input_arcs["source"] == input_arcs["target"])
    fan_out = (np.count_nonzero(is_token) - min(int(is_repeat.sum()), state_count)) / state_count
    return IndexedFst(indexed, len(arcs), max_label, max_score, has_epsilons, float(fan_out))


def check_graph_count(graph_count: int, utterance_count: int) -> None:
    if graph_count not in (1, utterance_count):
        raise ValueError(
            f"there are {graph_count} graphs for {utterance_count} segments; give one, or one each"
        )


def check_labels(max_label: int, vocab_size: int) -> None:
    if max_label >= vocab_size:
        raise ValueError(
            f"the graph has label {max_label}, but the emissions have only {vocab_size} columns; "
            "it was built for other tokens"
        )


def _count_states(arcs: np.ndarray) -> int:
    min_state, min_label = min(arcs["source"].min(), arcs["target"].min()), arcs["label"].min()
    max_state = int(max(arcs["source"].max(), arcs["target"].max()))
    if min_state < 0 or max_state >= MAX_ARCS or min_label < graphs.EPSILON_LABEL:
        raise ValueError(
            f"the graph is damaged: states must be in [0, {MAX_ARCS}) and labels >= -2, "
            f"got states [{min_state}, {max_state}] and minimum label {min_label}"
        )
    return max_state + 1


@kernel
def _index_arcs(
    input_arcs: np.ndarray, offset: int, start_arc: int, states: np.ndarray, arcs: np.ndarray
) -> bool:
    """Write one graph to `arcs[offset:]` and `arcs[start_arc]`. Return False if it is not sorted.

    `states` is zeroed scratch memory, with a row of (first_arc, state_info) for each state.
    """
    sort_key = 0
    for index in range(len(input_arcs)):
        arc = input_arcs[index]
        label, info = np.uint32(arc.label), states[arc.source, 1]
        previous_key, sort_key = sort_key, (np.int64(arc.source) << 32) + label
        if sort_key < previous_key:
            return False
        if info == 0:
            states[arc.source, 0] = offset + index
        if label == BLANK:
            is_self_loop = info == 0 and arc.target == arc.source and arc.score == 0
            info = info & ~HAS_BLANK_SELF_LOOP | HAS_BLANK_SELF_LOOP * is_self_loop
        info |= IS_FINAL * (label == FINAL) | HAS_EPSILONS * (label == EPSILON)
        states[arc.source, 1] = info + (1 << FLAG_BITS)
    for index, arc in enumerate(input_arcs):
        _set_arc(arcs[offset + index], arc.label, arc.score, states[arc.target])
    _set_arc(arcs[start_arc], FINAL, np.float32(0), states[0])
    return True


@inline
def _set_arc(arc: Any, label: int, score: np.float32, target: np.ndarray) -> None:
    arc.label, arc.score, arc.state_info = label, score, target[1]
    arc.first_arc = target[0] if target[1] else MAX_ARCS  # States without arcs share an unused id.
