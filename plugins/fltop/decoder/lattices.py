"""Lattices through a decoding graph, and all else of the graph search that the plugins use."""

import numpy as np

from fltop.pruning import (
    SparseFrames,
    count_utterances,
    map_pruned_sub_batches,
)
from fltop.pruning.emissions import CpuBatch, CudaBatch
from fltop.runtime.validation import logger
from fltop.search.graph.driver import GraphSearch, GraphSearchConfig
from fltop.search.graph.fst import (
    BLANK,
    UNSORTED_MESSAGE,
    IndexedFst,
    check_graph_count,
    check_labels,
    index_graphs,
)
from fltop.search.graph.lattice_writer import LATTICE_ARC, LATTICE_ARC_FIELD_COUNT

__all__ = [
    "BLANK",
    "LATTICE_ARC",
    "UNSORTED_MESSAGE",
    "GraphSearch",
    "GraphSearchConfig",
    "IndexedFst",
    "check_graph_count",
    "check_labels",
    "decode_lattices",
    "index_graphs",
]


def decode_lattices(
    config: GraphSearchConfig, batch: CpuBatch | CudaBatch, allow_partial: bool, threads: int | None
) -> list[np.ndarray]:
    """Return each utterance's lattice as int32 rows of LATTICE_ARC's fields.

    Unless `allow_partial`, the lattice of an utterance that reaches no final state has no rows.
    """
    if count_utterances(batch):
        check_labels(config.graph.max_label, batch.vocab_size)
    start_arcs = config.graph.list_start_arcs(count_utterances(batch))

    def decode_utterance(search: GraphSearch, sparse: SparseFrames, index: int) -> np.ndarray:
        frames = sparse.frames[slice(*sparse.spans[0])]
        search.init_decoding(start_arcs[index])
        search.advance_decoding(sparse)
        if not (search.reached_final or allow_partial):
            logger.warning("utterance %d has no path through the graph", index)
            return np.empty((0, LATTICE_ARC_FIELD_COUNT), np.int32)
        arcs = search.get_lattice(frames)
        search.log_warnings(index, is_empty=arcs.view(LATTICE_ARC)["label"].max() <= BLANK)
        return arcs

    def decode_sub_batch(sparse: SparseFrames, first_index: int) -> list[np.ndarray]:
        search = GraphSearch(config)
        return [
            decode_utterance(search, sparse.slice_utterances(index, index + 1), first_index + index)
            for index in range(len(sparse.spans))
        ]

    return map_pruned_sub_batches(
        decode_sub_batch, batch, config.rule, config.blank, threads, config.typical_beam_size
    )
