"""icefall's `get_lattice`, k2's `intersect_dense_pruned` and a best path, all with FLToP."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import k2
from fltop.decoder.lattices import (
    LATTICE_ARC,
    GraphSearchConfig,
    decode_lattices,
)
from fltop.k2.graphs import to_fsa, validate_graph
from fltop.k2.segments import build_segment_batch, validate_segments
from fltop.options import RELATIVE_THRESHOLD, TOP_N, PruningRule
from fltop.runtime.validation import check_count, check_number, logger

HAS_ALLOW_PARTIAL = (
    "allow_partial" in inspect.signature(k2.autograd.intersect_dense_pruned).parameters
)
SEARCH_BEAM, MIN_ACTIVE_STATES, MAX_ACTIVE_STATES = 20.0, 30, 10_000  # icefall's.
_MAX_STATES = 2**31 - 1


class PrunedLattice(k2.Fsa):
    """A lattice for a script under `install`, whose log-semiring total is still k2's.

    That total sums over all paths, so it is the denominator of a loss such as MMI, and pruning
    would change it. Under `no_grad`, nothing else distinguishes a loss from decoding.
    """

    @classmethod
    def convert(cls, lattice: k2.Fsa, run_k2_search: Callable[[], k2.Fsa]) -> k2.Fsa:
        # `Fsa.__setattr__` would store these as attributes that derived lattices inherit.
        object.__setattr__(lattice, "__class__", cls)
        vars(lattice)["_origin"] = run_k2_search, lattice.scores, lattice.scores._version
        return lattice

    def get_tot_scores(self, use_double_scores: bool, log_semiring: bool) -> torch.Tensor:
        run_k2_search, scores, version = self._origin
        if log_semiring and self.scores is scores and scores._version == version:
            return run_k2_search().get_tot_scores(use_double_scores, log_semiring)
        return super().get_tot_scores(use_double_scores, log_semiring)


def get_lattice(
    nnet_output: torch.Tensor,
    decoding_graph: k2.Fsa,
    supervision_segments: torch.Tensor,
    search_beam: float,
    output_beam: float,
    min_active_states: int,
    max_active_states: int,
    subsampling_factor: int = 1,
    *,
    allow_partial: bool = False,
    top_n: int | None = TOP_N,
    relative_threshold: float = RELATIVE_THRESHOLD,
    strict_pruning: bool = False,
    threads: int | None = None,
) -> k2.Fsa:
    """Return a lattice for each segment, as `icefall.decode.get_lattice` does.

    Every path has one arc for each frame of its segment, with its exact score, and then the final
    arc. The lattice of a segment that has no path is empty, and a warning is logged.

    Args:
        nnet_output: (N, T, C) emissions, with blank in column 0.
        decoding_graph: one arc-sorted graph, or one for each segment.
        supervision_segments: a (sequence, start, duration) row for each segment.
        search_beam: the maximum score gap to the best path during the search, in nats.
        output_beam: the maximum score gap to the best path in the lattice, in nats.
        min_active_states: if positive, the beam may widen to keep at least this many states.
        max_active_states: the maximum number of graph states per frame.
        subsampling_factor: a segment may exceed T by `subsampling_factor - 1` frames.
        allow_partial: if no path reaches a final state, return the partial paths.
        top_n, relative_threshold: FLToP's N and R.
        strict_pruning: never restore a pruned token.
        threads: the number of threads per batch. The default is one per core.

    Example:
        lattice = get_lattice(nnet_output, HLG, supervision_segments, 20, 8, 30, 10000)
    """
    rule = PruningRule(top_n, relative_threshold, strict_pruning)
    beams = _validate_beams(search_beam, output_beam, min_active_states, max_active_states)
    segments = validate_segments(nnet_output, supervision_segments, subsampling_factor)
    graph = validate_graph(decoding_graph, len(segments), nnet_output.shape[2])
    _check_devices(nnet_output, decoding_graph)
    if should_delegate_to_k2(rule, nnet_output, decoding_graph, allow_partial):
        dense = _make_dense_fsa_vec(nnet_output, segments)
        return _run_k2_search(decoding_graph, dense, allow_partial, *beams)
    config = GraphSearchConfig(
        graph.index,
        rule,
        search_beam,
        max_active_states,
        output_beam,
        min_active_states=min_active_states,
    )
    batch = build_segment_batch(nnet_output, segments)
    return to_fsa(decode_lattices(config, batch, allow_partial, threads), decoding_graph)


def intersect_dense_pruned(
    a_fsas: k2.Fsa,
    b_fsas: k2.DenseFsaVec,
    search_beam: float,
    output_beam: float,
    min_active_states: int,
    max_active_states: int,
    seqframe_idx_name: str | None = None,
    frame_idx_name: str | None = None,
    allow_partial: bool = False,
    *,
    top_n: int | None = TOP_N,
    relative_threshold: float = RELATIVE_THRESHOLD,
    strict_pruning: bool = False,
    threads: int | None = None,
) -> k2.Fsa:
    """Return what `k2.intersect_dense_pruned` does, pruned as in `get_lattice`.

    Args:
        a_fsas: one arc-sorted graph, or one for each segment.
        b_fsas: the emissions of the segments.
        search_beam, output_beam, min_active_states, max_active_states: as for `get_lattice`.
        seqframe_idx_name: if set, the attribute that receives each arc's row in `b_fsas`.
        frame_idx_name: if set, the attribute that receives each arc's frame in its segment.
        allow_partial, top_n, relative_threshold, strict_pruning, threads: as for `get_lattice`.

    Example:
        dense = k2.DenseFsaVec(nnet_output, supervision_segments)
        lattice = intersect_dense_pruned(HLG, dense, 20, 8, 30, 10000)
    """
    rule = PruningRule(top_n, relative_threshold, strict_pruning)
    beams = _validate_beams(search_beam, output_beam, min_active_states, max_active_states)
    if not isinstance(b_fsas, k2.DenseFsaVec):
        raise ValueError(f"b_fsas must be a k2.DenseFsaVec, not {type(b_fsas).__name__}")
    emissions = b_fsas.scores[None, :, 1:]
    graph = validate_graph(a_fsas, b_fsas.dim0(), emissions.shape[2])
    _check_devices(emissions, a_fsas)
    if should_delegate_to_k2(rule, b_fsas.scores, a_fsas, allow_partial):
        return _run_k2_search(
            a_fsas, b_fsas, allow_partial, *beams, seqframe_idx_name, frame_idx_name
        )

    durations = b_fsas.duration.numpy().astype(np.int64)
    starts = (durations + 1).cumsum() - (durations + 1)  # Each segment ends with a final row.
    segments = np.stack([np.zeros_like(starts), starts, durations], axis=1)
    config = GraphSearchConfig(
        graph.index,
        rule,
        search_beam,
        max_active_states,
        output_beam,
        min_active_states=min_active_states,
    )
    lattices = decode_lattices(
        config, build_segment_batch(emissions, segments), allow_partial, threads
    )
    lattice = to_fsa(lattices, a_fsas)
    for name, offsets in ((frame_idx_name, 0 * starts), (seqframe_idx_name, starts)):
        if name is not None:
            frames = np.concatenate(lattices).view(LATTICE_ARC)["frame"][:, 0]
            frames = frames + offsets.repeat(list(map(len, lattices)))
            setattr(lattice, name, torch.from_numpy(frames).to(lattice.device, torch.int32))
    return lattice


def best_path(
    nnet_output: torch.Tensor,
    decoding_graph: k2.Fsa,
    supervision_segments: torch.Tensor,
    search_beam: float | None = SEARCH_BEAM,
    *,
    max_active_states: int | None = MAX_ACTIVE_STATES,
    subsampling_factor: int = 1,
    allow_partial: bool = False,
    top_n: int | None = TOP_N,
    relative_threshold: float = RELATIVE_THRESHOLD,
    strict_pruning: bool = False,
    threads: int | None = None,
) -> k2.Fsa:
    """Return what `k2.shortest_path(get_lattice(...))` would, without making a lattice.

    The result is on the device of `nnet_output`, so the graph may stay on the CPU.

    Args:
        nnet_output, decoding_graph, supervision_segments: as for `get_lattice`.
        search_beam, max_active_states: as for `get_lattice`. None is adaptive.
        subsampling_factor, allow_partial: as for `get_lattice`.
        top_n, relative_threshold, strict_pruning, threads: as for `get_lattice`.

    Example:
        word_ids = icefall.utils.get_texts(best_path(nnet_output, HLG, supervision_segments))
    """
    rule = PruningRule(top_n, relative_threshold, strict_pruning)
    segments = validate_segments(nnet_output, supervision_segments, subsampling_factor)
    graph = validate_graph(decoding_graph, len(segments), nnet_output.shape[2])
    beams = _validate_beams(
        SEARCH_BEAM if search_beam is None else search_beam,
        1.0,  # Any output beam works.
        0,
        MAX_ACTIVE_STATES if max_active_states is None else max_active_states,
    )
    if _needs_gradients(nnet_output, decoding_graph):
        _check_devices(nnet_output, decoding_graph)
        dense = _make_dense_fsa_vec(nnet_output, segments)
        lattice = _run_k2_search(decoding_graph, dense, allow_partial, *beams)
        return k2.shortest_path(lattice, use_double_scores=True)
    min_active_states = 0 if search_beam is None else MIN_ACTIVE_STATES
    config = GraphSearchConfig(
        graph.index, rule, search_beam, max_active_states, min_active_states=min_active_states
    )
    paths = decode_lattices(
        config, build_segment_batch(nnet_output, segments), allow_partial, threads
    )
    return to_fsa(paths, decoding_graph).to(nnet_output.device)


def should_delegate_to_k2(
    rule: PruningRule, emissions: torch.Tensor, graph: k2.Fsa, allow_partial: bool = False
) -> bool:
    """Whether to call k2's search: for gradients, or if `rule` prunes nothing and k2 can comply."""
    is_unpruned = rule.top_n is None and rule.relative_threshold == 0
    is_supported = HAS_ALLOW_PARTIAL or not allow_partial
    return (is_unpruned and is_supported) or _needs_gradients(emissions, graph)


def _needs_gradients(emissions: torch.Tensor, graph: k2.Fsa) -> bool:
    return torch.is_grad_enabled() and (emissions.requires_grad or graph.requires_grad)


def _validate_beams(
    search_beam: float, output_beam: float, min_active_states: int, max_active_states: int
) -> tuple[float, float, int, int]:
    """Return the arguments, which are in the order of `k2.intersect_dense_pruned`."""
    check_number("search_beam", search_beam, 1e-6, np.inf)
    check_number("output_beam", output_beam, 1e-6, np.inf)
    check_count("max_active_states", max_active_states, _MAX_STATES)
    if min_active_states != 0:
        check_count("min_active_states", min_active_states, max_active_states - 1)
    return search_beam, output_beam, min_active_states, max_active_states


def _check_devices(emissions: torch.Tensor, graph: k2.Fsa) -> None:
    if emissions.device != graph.device:
        raise ValueError(
            f"the emissions are on {emissions.device}, but the graph on {graph.device}"
        )


def _make_dense_fsa_vec(nnet_output: torch.Tensor, segments: np.ndarray) -> k2.DenseFsaVec:
    try:
        return k2.DenseFsaVec(nnet_output.float(), torch.from_numpy(segments).int())
    except AssertionError:  # `validate_segments` accepts a duration of 0.
        raise ValueError("this k2 cannot search a segment of 0 frames without pruning") from None


def _run_k2_search(graph: k2.Fsa, dense: k2.DenseFsaVec, allow_partial: bool, *args: Any) -> k2.Fsa:
    """Call k2's `intersect_dense_pruned(graph, dense, *args)`, and warn about empty lattices."""
    if allow_partial and not HAS_ALLOW_PARTIAL:
        raise ValueError("gradients need k2's search, and this k2 has no allow_partial")
    options = {"allow_partial": allow_partial} if HAS_ALLOW_PARTIAL else {}
    lattice = k2.autograd.intersect_dense_pruned(graph, dense, *args, **options)
    final_arcs = (lattice.labels == -1).nonzero()[:, 0]
    complete_utterances = lattice.arcs.row_ids(1)[lattice.arcs.row_ids(2)[final_arcs].long()]
    for utterance in sorted(set(range(dense.dim0())) - set(complete_utterances.tolist())):
        logger.warning("utterance %d is empty: k2 reached no final state of the graph", utterance)
    return lattice
