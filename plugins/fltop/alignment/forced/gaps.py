"""The graph search in the gaps between anchors.

A gap's graph is the CTC graph of every spelling of its text, plus a *filler* state at each word
boundary. A filler consumes untranscribed speech, and skips unspoken words by an epsilon arc to the
next filler. Many gaps are searched in one call: their graphs and frames are concatenated, with a
*barrier* frame after each gap that only the arcs into the next graph can consume.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from fltop.alignment.forced.anchors import (
    UNTRANSCRIBED,
    GreedyStatistics,
    get_greedy_token,
)
from fltop.alignment.forced.spelling import (
    EMPTY_PIECE,
    LINE_BOUNDARY,
    PieceTrie,
    find_child,
    is_boundary,
    is_optional,
    is_space,
)
from fltop.files.graphs import EPSILON_LABEL, FINAL_LABEL
from fltop.options import MAX_BEAM_SIZE, PruningRule
from fltop.pruning import Pruner
from fltop.pruning.simd import LANES, load_score
from fltop.pruning.sparse_frames import NO_FRAMES, SparseFrames
from fltop.runtime.jit import allocating_kernel, inline, kernel, skip_type_dispatch, to_int64
from fltop.runtime.validation import RAISE_ON_ERROR
from fltop.search.backpointers import NO_ID
from fltop.search.graph.driver import GraphSearch, GraphSearchConfig, OutputLabels
from fltop.search.graph.fst import BLANK, index_graphs
from fltop.vocabulary.segmentation import SPACE


class Costs(NamedTuple):
    """The defaults are multiples of the deletion cost, which measures how peaked a model is."""

    filler: float = 0.75  # To enter a filler, and again to leave it.
    line_filler: float = 0.55  # The same at the start or the end of a line.
    garbage_token: float = 0.35  # For each token of the greedy path that a filler consumes.
    # For each token's worth of letters that is aligned. The same cost on skipped letters would give
    # the same best path, but the beam would then prune long skips.
    letter_reward: float = 0.45
    lookahead: float = 2.0  # To skip `_compute_lookahead` symbols. It bounds the active fillers.


class GapGraph(NamedTuple):
    """The arrays that `_build_graph` fills."""

    arcs: np.ndarray  # (A, 5): the fields of K2_ARC, and a row of `matches` or a negative marker.
    matches: np.ndarray  # (M, 4): the start and stop position of a piece, its id and its label.
    columns: np.ndarray  # (M, 2): the piece of each label from _FIRST_PIECE on, and its gap.
    counts: np.ndarray  # The rows in use of those three, and the maximum label. Can exceed them.


# Labels, which are also the columns of the gaps' scores. Each gap numbers its own pieces.
_GARBAGE, _BARRIER, _FIRST_PIECE = BLANK + 1, BLANK + 2, BLANK + 3
_ARCS, _MATCHES, _COLUMNS, _MAX_LABEL = range(4)

# Among paths with equal scores, a filler takes the most pauses and the fewest frames of tokens.
_TIE_BREAK = 1e-3
_MIN_LOOKAHEAD, _MAX_LOOKAHEAD_FRAME_PRODUCT = 60, 20_000_000
_MAX_CHUNK_SCORES = 1 << 20
_COSTS = Costs()
# The beams are multiples of the deletion cost too. See `_select_beam`.
_NARROW_BEAM, _DEFAULT_BEAM, _WIDE_BEAM = 3.0, 5.0, 30.0
_MAX_NARROW_GAP_LENGTH, _MAX_WIDE_GAP_LENGTH = 128, 1000  # In symbols.
_MAX_NARROW_MISMATCH = 16  # Between the numbers of symbols in the text and in the speech.
_RULE = PruningRule(top_n=1, restore_top_n=1)  # An exhaustive search reads the dense scores.


def search_gaps(
    sparse: SparseFrames,
    trie: PieceTrie,
    symbols: np.ndarray,
    gaps: np.ndarray,
    statistics: GreedyStatistics,
    path: np.ndarray,
) -> None:
    """Overwrite the frames of `gaps` in `path` with their best path through the text `symbols`."""
    costs = Costs(*[statistics.deletion_cost * cost for cost in _COSTS])
    costs = costs._replace(letter_reward=costs.letter_reward / statistics.letters_per_token)
    indices_by_beam = defaultdict(list)
    for index, (_, _, start, stop, greedy_length) in enumerate(gaps.tolist()):
        indices_by_beam[_select_beam(stop - start, greedy_length)].append(index)
    for beam, indices in indices_by_beam.items():
        search_beam = beam * statistics.deletion_cost
        _search_with_beam(sparse, trie, symbols, gaps.take(indices), costs, search_beam, path)


def _select_beam(text_length: int, greedy_length: int) -> float:
    """Return the beam for a gap that has these numbers of symbols in its text and its speech."""
    mismatch = greedy_length - text_length
    if text_length <= _MAX_NARROW_GAP_LENGTH and abs(mismatch) <= _MAX_NARROW_MISMATCH:
        return _NARROW_BEAM
    # Common words also occur in untranscribed speech. A path that aligns them there leads the
    # correct path until that reaches them.
    is_untranscribed = mismatch > 2 * _MAX_NARROW_MISMATCH
    return _WIDE_BEAM if is_untranscribed and text_length <= _MAX_WIDE_GAP_LENGTH else _DEFAULT_BEAM


def _search_with_beam(
    sparse: SparseFrames,
    trie: PieceTrie,
    symbols: np.ndarray,
    gaps: np.ndarray,
    costs: Costs,
    search_beam: float,
    path: np.ndarray,
) -> None:
    graph = _create_graph(trie, symbols, gaps, costs)
    arc_count, column_count = len(graph.arcs), max(graph.counts.item(_MAX_LABEL) + 1, LANES)
    output_starts = np.arange(arc_count + 2, dtype=np.int32)
    output_starts[-1] = arc_count
    search = GraphSearch(
        GraphSearchConfig(
            index_graphs(graph.arcs[:, :4]),
            _RULE,
            search_beam,
            MAX_BEAM_SIZE,
            outputs=OutputLabels(output_starts, graph.arcs[:, 4].copy()),
            is_exhaustive=True,
        )
    )
    rows, pruner = (
        _list_rows(gaps, graph.columns),
        Pruner(_RULE, BLANK, column_count, RAISE_ON_ERROR),
    )
    chunk_size = _MAX_CHUNK_SCORES // column_count + 1
    for start in range(0, len(rows), chunk_size):
        chunk = rows[start : start + chunk_size]
        scores = np.empty((len(chunk), column_count), np.float32)
        _gather_scores(sparse, trie, graph.columns, chunk, costs.garbage_token, scores, path)
        search.advance_decoding(pruner.prune(scores))
    output = search.trace_back(0, NO_FRAMES).graph_output
    assert output is not None and search.reached_final
    _write_path(sparse, trie, graph.matches, rows, output.labels, path)


def _create_graph(trie: PieceTrie, symbols: np.ndarray, gaps: np.ndarray, costs: Costs) -> GapGraph:
    """Call `_build_graph` with larger arrays until the graph fits."""
    match_capacity = 2 * sum(stop - start for _, _, start, stop, _ in gaps.tolist())
    arc_capacity = 5 * match_capacity + 8
    while True:
        graph = GapGraph(
            np.empty((arc_capacity, 5), np.int32),
            np.empty((match_capacity, 4), np.int32),
            np.empty((match_capacity, 2), np.int32),
            np.zeros(4, np.int64),
        )
        _build_graph(trie, symbols, gaps, costs, graph)
        arc_count, match_count, column_count, _ = graph.counts.tolist()
        if arc_count <= arc_capacity and match_count <= match_capacity:
            arcs, columns = graph.arcs[:arc_count], graph.columns[:column_count]
            return GapGraph(arcs, graph.matches, columns, graph.counts)
        match_capacity = max(match_capacity, match_count)
        arc_capacity = max(arc_count, 10 * match_capacity)


class _GapStates(NamedTuple):
    """A gap's state ids: `blanks + position`, `fillers + position` and `tokens + match row`."""

    blanks: int
    fillers: int
    tokens: int
    next_gap: int  # The first state of the next gap, or the one before the final state.


@skip_type_dispatch
@allocating_kernel
def _build_graph(
    trie: PieceTrie, symbols: np.ndarray, gaps: np.ndarray, costs: Costs, graph: GapGraph
) -> None:
    labels = np.zeros(len(trie.token_starts), np.int32)  # Of each piece in the current gap, or 0.
    match_starts = np.empty(len(symbols) + 2, np.int32)  # The first match at each position.
    first_state = 0
    for gap_index in range(len(gaps)):
        gap, first_match = gaps[gap_index], graph.counts[_MATCHES]
        _match_pieces(trie, symbols, gap, gap_index, labels, match_starts, graph)
        if graph.counts[_MATCHES] > len(graph.matches):
            continue
        size, blanks = gap.stop - gap.start + 1, first_state - gap.start
        tokens = first_state + 2 * size - first_match
        first_state = tokens + graph.counts[_MATCHES]
        states = _GapStates(blanks, blanks + size, tokens, first_state)
        for position in range(gap.start, gap.stop + 1):
            _add_ctc_state(graph, symbols, gap, costs, states, match_starts, position, NO_ID)
        _add_fillers(graph, symbols, gap, costs, states, match_starts)
        for match in range(first_match, graph.counts[_MATCHES]):
            position = graph.matches[match, 1]
            _add_ctc_state(graph, symbols, gap, costs, states, match_starts, position, match)
    _add_arc(graph, first_state, first_state + 1, FINAL_LABEL, 0.0, NO_ID)


@inline
def _match_pieces(
    trie: PieceTrie,
    symbols: np.ndarray,
    gap: Any,
    gap_index: int,
    labels: np.ndarray,
    match_starts: np.ndarray,
    graph: GapGraph,
) -> None:
    """Append to `graph.matches` each occurrence of a piece in `gap`, and assign the labels."""
    counts, first_column = graph.counts, graph.counts[_COLUMNS]
    for start in range(_skip_back(symbols, gap.start), gap.stop):
        match_starts[start], node = counts[_MATCHES], EMPTY_PIECE
        for position in range(start, gap.stop):
            symbol = symbols[position]
            piece = find_child(trie, node, SPACE if is_space(symbol) else symbol)
            if piece and trie.token_starts[piece + 1] > trie.token_starts[piece]:
                counts[_MATCHES] += 1
                if counts[_MATCHES] <= len(graph.matches):
                    if not labels[piece]:
                        labels[piece] = _FIRST_PIECE + counts[_COLUMNS] - first_column
                        column = graph.columns[counts[_COLUMNS]]
                        column[0], column[1] = piece, gap_index
                        counts[_COLUMNS] += 1
                    match = graph.matches[counts[_MATCHES] - 1]
                    match[0], match[1] = start, position + 1
                    match[2], match[3] = piece, labels[piece]
            # A piece can span an optional space within a line.
            if position == start or symbol == LINE_BOUNDARY or not is_optional(symbol):
                if not piece:
                    break
                node = piece
    match_starts[gap.stop] = match_starts[gap.stop + 1] = counts[_MATCHES]
    for column_index in range(first_column, counts[_COLUMNS]):
        labels[graph.columns[column_index, 0]] = 0
    counts[_MAX_LABEL] = max(counts[_MAX_LABEL], _BARRIER + counts[_COLUMNS] - first_column)


@inline
def _skip_back(symbols: np.ndarray, position: int) -> int:
    """Return the position of the space just before `position`, which several tokens may share."""
    return position - (position > 0 and is_space(symbols[position - 1]))


@inline
def _add_ctc_state(
    graph: GapGraph,
    symbols: np.ndarray,
    gap: Any,
    costs: Costs,
    states: _GapStates,
    match_starts: np.ndarray,
    position: int,
    match: int,
) -> None:
    """Add the arcs of the state at `position` after `match`, or after a blank if that is NO_ID."""
    state, label = states.blanks + position, BLANK
    if match != NO_ID:
        state, label = states.tokens + match, to_int64(graph.matches[match, 3])
        _add_arc(graph, state, state, label, 0.0, match)
    _add_arc(graph, state, states.blanks + position, BLANK, 0.0, NO_ID)
    first = _skip_back(symbols, position)
    last = position + (position < gap.stop and is_optional(symbols[position]))
    _add_piece_arcs(graph, symbols, costs, states, match_starts, state, first, last, label, 0.0)
    if last == gap.stop:
        _add_arc(graph, state, states.next_gap, _BARRIER, 0.0, NO_ID)
    boundary, cost = first, 0.0
    # The gap's start leads to its first filler even from within a word, so that one is active.
    while state == states.blanks + gap.start and (
        boundary < gap.start or not is_boundary(symbols[boundary])
    ):
        boundary, cost = boundary + 1, costs.filler
    if gap.start <= boundary < gap.stop and is_boundary(symbols[boundary]):
        cost += _get_filler_cost(symbols, costs, boundary)
        _add_arc(graph, state, states.fillers + boundary, EPSILON_LABEL, -cost, NO_ID)


@inline
def _add_fillers(
    graph: GapGraph,
    symbols: np.ndarray,
    gap: Any,
    costs: Costs,
    states: _GapStates,
    match_starts: np.ndarray,
) -> None:
    skip_cost, previous = costs.lookahead / _compute_lookahead(gap), NO_ID
    for position in range(gap.start, gap.stop):
        if is_boundary(symbols[position]):
            state, score = states.fillers + position, -_get_filler_cost(symbols, costs, position)
            if previous != NO_ID:
                skip_score = skip_cost * (previous - position)
                _add_arc(graph, states.fillers + previous, state, EPSILON_LABEL, skip_score, NO_ID)
            _add_arc(graph, state, state, _GARBAGE, _TIE_BREAK, UNTRANSCRIBED)
            end_score = score - skip_cost * (gap.stop - 1 - position)
            _add_arc(graph, state, states.next_gap, _BARRIER, end_score, NO_ID)
            _add_piece_arcs(
                graph, symbols, costs, states, match_starts, state, position, position + 1, 0, score
            )
            # The search never prunes its best final state, so some path passes each barrier.
            _add_arc(graph, state, state, FINAL_LABEL, 0.0, NO_ID)
            previous = position


@inline
def _compute_lookahead(gap: Any) -> int:
    """Return twice the length of the gap's unspoken text, within a bound on the search's work."""
    surplus = max(gap.stop - gap.start - gap.greedy_length, 0)
    limit = _MAX_LOOKAHEAD_FRAME_PRODUCT // (gap.stop_frame - gap.start_frame + 1)
    return _MIN_LOOKAHEAD + min(2 * surplus, limit)


@inline
def _get_filler_cost(symbols: np.ndarray, costs: Costs, position: int) -> float:
    return costs.line_filler if symbols[position] == LINE_BOUNDARY else costs.filler


@inline
def _add_piece_arcs(
    graph: GapGraph,
    symbols: np.ndarray,
    costs: Costs,
    states: _GapStates,
    match_starts: np.ndarray,
    state: int,
    first: int,
    last: int,
    last_label: int,
    score: float,
) -> None:
    """Add an arc for each piece that starts from `first` through `last`, except `last_label`."""
    for index in range(match_starts[first], match_starts[last + 1]):
        match = graph.matches[index]
        if match[3] != last_label:
            reward = costs.letter_reward * _count_letters(symbols[match[0] : match[1]])
            _add_arc(graph, state, states.tokens + index, match[3], score + reward, index)


@inline
def _count_letters(symbols: np.ndarray) -> int:
    letter_count = 0
    for symbol in symbols:
        letter_count += not is_space(symbol)
    return letter_count


@inline
def _add_arc(
    graph: GapGraph, source: int, target: int, label: int, score: float, output: int
) -> None:
    """Insert an arc among the last ones, which have the same `source`, in order of `label`."""
    arcs, index = graph.arcs, graph.counts[_ARCS]
    graph.counts[_ARCS] += 1
    if index < len(arcs):
        while (
            index
            and arcs[index - 1, 0] == source
            and np.uint32(arcs[index - 1, 2]) > np.uint32(label)
        ):
            for field in range(5):
                arcs[index, field] = arcs[index - 1, field]
            index -= 1
        arc = arcs[index]
        arc[0], arc[1], arc[2], arc[4] = source, target, label, output
        arc[3] = np.float32(score).view(np.int32)


@skip_type_dispatch
@allocating_kernel
def _list_rows(gaps: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """For each row of scores, return its frame or NO_ID for a barrier, and its `columns` slice."""
    row_count = stop = 0
    for gap in gaps:
        row_count += gap.stop_frame - gap.start_frame + 1
    rows, row_count = np.empty((row_count, 3), np.int32), 0
    for gap_index in range(len(gaps)):
        gap, start = gaps[gap_index], stop
        while stop < len(columns) and columns[stop, 1] == gap_index:
            stop += 1
        for frame in range(gap.start_frame, gap.stop_frame + 1):
            row, row_count = rows[row_count], row_count + 1
            row[0], row[1], row[2] = frame if frame < gap.stop_frame else NO_ID, start, stop
    return rows


@skip_type_dispatch
@kernel
def _gather_scores(
    sparse: SparseFrames,
    trie: PieceTrie,
    columns: np.ndarray,
    rows: np.ndarray,
    garbage_cost: float,
    scores: np.ndarray,
    path: np.ndarray,
) -> None:
    """Fill `scores` for `rows`, relative to each frame's best. Reset their frames in `path`."""
    for index in range(len(rows)):
        frame, row = rows[index, 0], scores[index]
        for label in range(len(row)):
            row[label] = -np.inf
        if frame == NO_ID:
            row[_BARRIER] = 0
            continue
        # A padding frame has blank's score only in `sparse`.
        blank_loss = sparse.frames[frame].best - sparse.frames[frame].blank
        loss = min(_find_best_token(sparse, trie, frame, EMPTY_PIECE)[1], blank_loss)
        record, row[BLANK], garbage_loss = path[frame], -loss, 2 * _TIE_BREAK * (loss > 0)
        record.token, record.loss = sparse.pruned.blank, loss
        if _count_new_letters(sparse, trie, frame):
            garbage_loss += min(garbage_cost, loss)
        row[_GARBAGE] = -garbage_loss
        for column in range(rows[index, 1], rows[index, 2]):
            loss = _find_best_token(sparse, trie, frame, columns[column, 0])[1]
            row[_FIRST_PIECE + column - rows[index, 1]] = -loss


@skip_type_dispatch
@kernel
def _write_path(
    sparse: SparseFrames,
    trie: PieceTrie,
    matches: np.ndarray,
    rows: np.ndarray,
    outputs: np.ndarray,
    path: np.ndarray,
) -> None:
    """Write to `path` the frames that are not blank, given the (output, row) of each arc."""
    for index in range(len(outputs)):
        output = outputs[index, 0]
        if output == NO_ID:
            continue
        frame = rows[outputs[index, 1], 0]
        record = path[frame]
        if output == UNTRANSCRIBED:
            if trie.letter_counts[get_greedy_token(sparse, frame)]:
                record.start, record.stop = UNTRANSCRIBED, _count_new_letters(sparse, trie, frame)
            continue
        token, record.loss = _find_best_token(sparse, trie, frame, matches[output, 2])
        if index and outputs[index - 1, 0] == output:
            record.token = path[frame - 1].token
        else:
            record.token, record.start, record.stop = token, matches[output, 0], matches[output, 1]


@inline
def _count_new_letters(sparse: SparseFrames, trie: PieceTrie, frame: int) -> int:
    token = get_greedy_token(sparse, frame)
    is_repeat = frame > 0 and token == get_greedy_token(sparse, frame - 1)
    return 0 if is_repeat else trie.letter_counts[token]


@inline
def _find_best_token(
    sparse: SparseFrames, trie: PieceTrie, frame: int, piece: int
) -> tuple[int, float]:
    """Return the best token of `piece` in `frame`, and how far it is below the frame's best."""
    address, _, stride, encoding = sparse.pruned.rows[0]
    best_token, best_score = trie.tokens[trie.token_starts[piece]], -np.inf
    for token in trie.tokens[trie.token_starts[piece] : trie.token_starts[piece + 1]]:
        score = load_score(address + frame * stride, encoding, token)
        if score > best_score:
            best_token, best_score = token, score
    return best_token, sparse.frames[frame].best - best_score
