"""The Python driver of the compiled graph search: it owns the buffers, and reads the best path."""

from typing import Any, NamedTuple

import numpy as np

from fltop.options import DEFAULTS, MAX_BEAM_SIZE, PRUNING_NAMES, PruningRule, select_keys
from fltop.pruning import Pruner
from fltop.pruning.restoration import fetch_missing_rows
from fltop.pruning.sparse_frames import NO_FRAMES, SparseFrames
from fltop.runtime.jit import allocating_kernel, kernel, skip_type_dispatch, to_int64
from fltop.runtime.threads import raise_if_cancelled
from fltop.runtime.validation import logger
from fltop.search.adaptive_beam import (
    MAX_EXHAUSTIVE_GRAPH_FAN_OUT,
    MIN_SIZE,
    WIDE_MIN_SIZE,
    create_adaptive_beam,
)
from fltop.search.backpointers import (
    BEFORE_START,
    NO_ID,
    Paths,
    allocate_paths,
    begin_path,
    find_common_ancestor_frame,
)
from fltop.search.beam import Beam, create_beam, grow_buffers
from fltop.search.graph.fst import BLANK, EPSILON, IS_FINAL, IndexedFst
from fltop.search.graph.lattice_writer import write_lattice
from fltop.search.graph.viterbi import CURSOR, search_frames
from fltop.search.interface import BestPaths, GraphOutput
from fltop.search.lattice import unlink_alternatives

_TYPICAL_ACTIVE_STATES = 100  # After token pruning.
_MIN_BACKPOINTERS_TO_PRUNE = 1 << 22  # Pruning fewer takes more time than it saves.


class OutputLabels(NamedTuple):
    """Arc `a` outputs `labels[starts[a] : starts[a + 1]]`. The start arc has an empty row."""

    starts: np.ndarray
    labels: np.ndarray


class GraphSearchConfig(NamedTuple):
    """The immutable inputs of a graph search, which threads share."""

    graph: IndexedFst
    rule: PruningRule
    search_beam: float | None = None  # None is adaptive.
    max_active_states: int | None = None  # None is adaptive.
    output_beam: float = 0.0  # The lattice beam. With 0, only the best path is kept.
    blank: int = BLANK  # Its column in the emissions.
    outputs: OutputLabels | None = None  # Required for best paths, but not for lattices.
    outputs_tokens: bool = False  # Whether the graph is a CTC topology, which has no words.
    min_active_states: int = 0  # If positive, the search may exceed `search_beam`, as Kaldi's does.
    lm_weight: float = 1.0  # The factor by which the graph's scores have been multiplied.
    is_exhaustive: bool = False  # Whether to read every arc's token, whatever the graph's fan-out.

    @property
    def typical_beam_size(self) -> int:
        return min(self.max_active_states or WIDE_MIN_SIZE, _TYPICAL_ACTIVE_STATES)


class GraphSearch:
    """The `Search` through a decoding graph. With `is_small` it starts with minimal buffers.

    Attributes:
        frame_count: the number of frames passed in since `init_decoding`.
    """

    pruner: Pruner
    accepts_batches = False

    def __init__(self, config: GraphSearchConfig, is_small: bool = False) -> None:
        self._config = config
        # The kernel sets the size and the threshold in each frame.
        self.beam = create_beam(1, 0, keeps_alternatives=config.output_beam > 0, is_small=is_small)
        self._adaptive_beams = _create_adaptive_beam(config)
        self._label_scores = np.full(config.graph.max_label + 2, -np.inf, np.float32)
        self._cursors = np.zeros(1, CURSOR)
        self._cursor = cursor = self._cursors[0]
        cursor["blank"] = config.blank
        has_low_fan_out = config.graph.fan_out <= MAX_EXHAUSTIVE_GRAPH_FAN_OUT
        cursor["is_always_exhaustive"] = config.is_exhaustive or has_low_fan_out
        self.init_decoding()

    @property
    def frames_decoded(self) -> int:
        """Less than `frame_count` if no arc could consume a frame."""
        return int(self._cursor["frames_decoded"])

    @property
    def reached_final(self) -> bool:
        """Whether any path is in a final state. If not, the results are partial paths."""
        return bool(self._cursor["is_complete"])

    def init_decoding(self, start_arc: int | None = None) -> None:
        """`start_arc` selects one of several indexed graphs. The default is the first."""
        self._cursor["start_arc"] = self._config.graph.arc_count if start_arc is None else start_arc
        self._cursor["frames_decoded"] = BEFORE_START
        self.frame_count, self.had_speech = 0, False

    def advance_decoding(self, sparse: SparseFrames) -> None:
        start, stop = sparse.spans.item(0), sparse.spans.item(1)
        self.frame_count += stop - start
        if not self.had_speech:
            frames = sparse.frames[start:stop]
            self.had_speech = bool(np.count_nonzero(frames["best"] > frames["blank"]))
        graph, self._cursor["chunk_offset"] = self._config.graph, 0
        cursors, adaptive_beams = self._cursors, self._adaptive_beams
        while not search_frames(
            cursors, adaptive_beams, graph, self.beam, self._label_scores, sparse
        ):
            raise_if_cancelled()
            fetch_missing_rows(sparse)
            entry_count = self.beam.state[0]["backpointer_count"]
            capacity = len(self.beam.backpointers)
            if self._config.output_beam and entry_count >= capacity > _MIN_BACKPOINTERS_TO_PRUNE:
                self.prune_lattice()
            self.beam = grow_buffers(self.beam)

    def finalize_decoding(self, sparse: SparseFrames = NO_FRAMES) -> BestPaths:
        self.advance_decoding(sparse)
        return self.trace_back(0, sparse)

    def get_best_paths(self) -> BestPaths:
        # The kernel evaluates the final arcs after every chunk, without changing the hypotheses.
        return self.finalize_decoding()

    def trace_back(self, first_frame: int, sparse: SparseFrames) -> BestPaths:
        """Return the best path from `first_frame` on, after the chunk `sparse` has been decoded."""
        config, last_index = self._config, self._get_best_backpointer()
        assert config.outputs is not None and not config.output_beam
        buffers = allocate_paths(1, min(self.frames_decoded - first_frame, last_index))
        labels, graph_score = _write_best_path(
            config.graph,
            config.outputs,
            self.beam.backpointers,
            last_index,
            first_frame,
            int(config.blank),
            buffers,
        )
        # The only candidate has the path's score. Header 1 has the offset of its first token.
        path = self.beam.candidates.item(0)[0], slice(None), slice(None)
        paths = BestPaths([[path]], buffers.headers.item(1)[1], labels[:, 0], buffers, sparse)
        paths.graph_output = GraphOutput(labels, graph_score)
        if config.outputs_tokens:
            paths.words = paths.tokens
        return paths

    def get_lattice(self, frames: np.ndarray) -> np.ndarray:
        """Return the arcs within `output_beam`, given all the FRAME records of the utterance."""
        graph, output_beam = self._config.graph, float(self._config.output_beam)
        last_index = self._get_best_backpointer()
        return write_lattice(graph, self.beam.backpointers, last_index, output_beam, frames)

    def prune_lattice(self) -> None:
        """Discard the alternatives that cannot be within `output_beam` of any best path."""
        hypotheses = self.beam.hypotheses[: self.beam.state[0]["hypothesis_count"]]
        path_costs = np.full(hypotheses["backpointer"].max() + 1, np.inf, np.float32)
        path_costs[hypotheses["backpointer"]] = -float(self._config.output_beam)
        unlink_alternatives(self.beam.backpointers, path_costs)

    def count_stable_frames(self) -> int:
        """Return the number of leading frames on which all hypotheses agree."""
        return _count_stable_frames(self.beam)

    def log_warnings(self, name: object, is_empty: bool) -> None:
        """Warn if the result for the utterance `name` is partial, or `is_empty` despite speech."""
        if not self.reached_final:
            logger.warning(
                "utterance %s reaches no final state of the graph; "
                "returning its best partial path, through %d of %d frames",
                *(name, self.frames_decoded, self.frame_count),
            )
        if is_empty and self.had_speech:
            logger.warning("utterance %s is empty: the graph prefers blanks to its tokens", name)

    def _get_best_backpointer(self) -> int:
        return int(self.beam.candidates["backpointer"][0])


def _create_adaptive_beam(config: GraphSearchConfig) -> np.ndarray:
    options: Any = DEFAULTS | select_keys(vars(config.rule), PRUNING_NAMES)
    options["beam_size"] = config.max_active_states and min(config.max_active_states, MAX_BEAM_SIZE)
    options["beam_threshold"] = config.search_beam
    options["lm_weight"] = config.lm_weight
    # Each word has at least one arc, so this bounds the size of the graph's lexicon.
    adaptive = create_adaptive_beam(options, True, True, config.graph.arc_count, WIDE_MIN_SIZE)
    adaptive["is_graph"] = True
    if config.min_active_states and not config.rule.strict_pruning:
        adaptive["min_active"] = max(config.min_active_states, MIN_SIZE)
    return adaptive


@skip_type_dispatch
@allocating_kernel
def _write_best_path(
    graph: IndexedFst,
    outputs: OutputLabels,
    backpointers: np.ndarray,
    index: int,
    first_frame: int,
    blank: int,
    paths: Paths,
) -> tuple[np.ndarray, float]:
    """Write to `paths` the tokens of the path to `backpointers[index]`, from `first_frame` on.

    Return the fields of its `GraphOutput`.
    """
    header, capacity = begin_path(paths, 0, 0.0), len(paths.tokens)
    labels, label_frames, graph_score = [], [], 0.0
    entry_frames = [to_int64(NO_ID)]  # The first belongs to no label.
    while index != NO_ID and backpointers[index].frame >= first_frame:
        arc_index, frame = backpointers[index].token, backpointers[index].frame
        arc, index = graph.arcs[arc_index], backpointers[index].parent
        graph_score += arc.score
        if arc.state_info & IS_FINAL and entry_frames[-1] == NO_ID:
            entry_frames[-1] = frame + (arc.label < EPSILON)
        for stop in range(outputs.starts[arc_index + 1], outputs.starts[arc_index], -1):
            labels.append(outputs.labels[stop - 1])
            label_frames.append(frame)
            entry_frames.append(NO_ID)
        if BLANK < arc.label < EPSILON:
            # The graph has blank first, so the labels up to its column are shifted by one.
            token, successor = arc.label - (arc.label <= blank), header.first_token
            # The same token in the next frame is a repeat, whose start moves to this frame.
            if (
                successor == capacity
                or paths.tokens[successor] != token
                or paths.frames[successor] > frame + 1
            ):
                header.first_token -= 1
            paths.tokens[header.first_token], paths.frames[header.first_token] = token, frame
    rows = np.empty((len(labels), 3), np.int32)
    for row in range(len(rows)):
        rows[-1 - row, 0], rows[-1 - row, 1] = labels[row], label_frames[row]
        rows[-1 - row, 2] = entry_frames[row + 1]
    return rows, graph_score


@skip_type_dispatch
@kernel
def _count_stable_frames(beam: Beam) -> int:
    hypothesis_count = beam.state[0].hypothesis_count
    return find_common_ancestor_frame(beam.backpointers, beam.hypotheses, hypothesis_count, False)
