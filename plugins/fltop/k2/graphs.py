"""Conversion from k2's graphs, and to its lattices."""

from functools import cached_property
from weakref import WeakKeyDictionary, WeakSet

import _k2
import numpy as np
import torch

import k2
from fltop.decoder.lattices import (
    LATTICE_ARC,
    UNSORTED_MESSAGE,
    IndexedFst,
    check_graph_count,
    check_labels,
    index_graphs,
)
from fltop.files.graphs import FINAL_LABEL, K2_ARC_FIELD_COUNT, read_k2_graph
from fltop.files.text import FilePath
from fltop.files.torch_archives import Ragged

_frozen_graphs: WeakSet[k2.Fsa] = WeakSet()


class CachedGraph:
    """The data derived from `fsa`, which is reused until `fsa` changes."""

    def __init__(self, fsa: k2.Fsa) -> None:
        self.arcs = fsa.arcs if len(fsa.shape) == 3 else _k2.fsa_to_fsa_vec(fsa.arcs)
        values = self.arcs.values()
        self.max_label = int(values[:, 2].max()) if len(values) else -1
        self._source_arcs, self._values = fsa.arcs, values
        self._scores, self._scores_version = fsa.scores, fsa.scores._version
        self._snapshot: torch.Tensor | bytearray | None = None
        if fsa not in _frozen_graphs:
            # A bytearray is compared with memcmp, which is faster than `torch.equal`.
            self._snapshot = values.clone() if values.is_cuda else bytearray(values.numpy())

    def is_up_to_date(self, fsa: k2.Fsa) -> bool:
        # Every byte is compared, because torch's version counter misses writes through NumPy,
        # `.data`, `arcs.values()` and another Fsa that shares the arcs.
        if fsa.arcs is not self._source_arcs:
            return False
        if self._snapshot is None:
            return fsa.scores is self._scores and fsa.scores._version == self._scores_version
        if isinstance(self._snapshot, bytearray):
            return self._snapshot == self._values.numpy().data
        return torch.equal(self._snapshot, self._values)

    @cached_property
    def index(self) -> IndexedFst:
        splits = self.arcs.row_splits(2)[self.arcs.row_splits(1).long()]
        index = index_graphs(self.arcs.values().cpu().numpy(), splits.cpu().numpy())
        if index.has_epsilons:
            raise ValueError(f"invalid graph: a k2 graph's labels must be >= {FINAL_LABEL}")
        return index


_graph_cache: WeakKeyDictionary[k2.Fsa, CachedGraph] = WeakKeyDictionary()


def freeze_graph(graph: k2.Fsa) -> k2.Fsa:
    """Promise not to modify `graph`, and return it. Searches then skip their pass over its arcs.

    Assignments to `graph.scores`, and torch's in-place operations on it, are still detected. After
    any other modification, call this function again.

    Args:
        graph: a decoding graph.

    Example:
        HLG = freeze_graph(load_graph("data/lang_bpe_500/HLG.pt"))
    """
    _frozen_graphs.add(graph)
    _graph_cache.pop(graph, None)
    return graph


def validate_graph(fsa: k2.Fsa, segment_count: int, vocab_size: int) -> CachedGraph:
    """Return the cached data of `fsa`. Reject a graph on which k2 would crash or abort."""
    if not isinstance(fsa, k2.Fsa):
        raise ValueError(f"the graph must be a k2.Fsa, not {type(fsa).__name__}")
    if not fsa.properties & k2.fsa_properties.ARC_SORTED:
        raise ValueError(UNSORTED_MESSAGE)
    graph = _graph_cache.get(fsa)
    if graph is None or not graph.is_up_to_date(fsa):
        graph = _graph_cache[fsa] = CachedGraph(fsa)
    check_graph_count(graph.arcs.dim0(), segment_count)
    check_labels(graph.max_label, vocab_size)
    return graph


def to_fsa(lattices: list[np.ndarray], graph: k2.Fsa) -> k2.Fsa:
    """Convert `lattices`, arrays of `LATTICE_ARC` rows, to an FsaVec on the device of `graph`.

    Each arc inherits the attributes of its arc in `graph`.
    """
    arc_rows = np.concatenate(lattices)
    # The target of a lattice's last arc is its last state.
    state_counts = [lattice.item(-1, 1) + 1 if len(lattice) else 0 for lattice in lattices]
    splits = np.cumsum([[0, *state_counts], [0, *map(len, lattices)]], axis=1)
    header = np.concatenate([[len(lattices), 0], *splits])
    # This is k2's serialization format for an FsaVec.
    packed = np.empty(len(header) + K2_ARC_FIELD_COUNT * len(arc_rows), np.int32)
    packed[: len(header)] = header
    packed[len(header) :].reshape(-1, K2_ARC_FIELD_COUNT)[:] = arc_rows[:, :K2_ARC_FIELD_COUNT]
    arcs = _k2.fsa_from_tensor(torch.from_numpy(packed).to(graph.device))
    graph_arc_ids = arc_rows.view(LATTICE_ARC)["arc"].flatten()
    arc_map = torch.from_numpy(graph_arc_ids).to(graph.device)
    fsa = k2.utils.fsa_from_unary_function_tensor(graph, arcs, arc_map)
    if graph_arc_ids.min(initial=0) < 0 and hasattr(fsa, "aux_labels"):
        fsa.aux_labels = _set_final_labels(fsa.aux_labels, arc_map < 0)
    return fsa


def load_graph(path: FilePath, device: torch.device | str = "cpu") -> k2.Fsa:
    """Load an HLG.pt, as `k2.Fsa.from_dict(torch.load(path))` would, but run no code from it.

    Args:
        path: a file that `torch.save(graph.as_dict(), path)` wrote.
        device: the device of the result.

    Example:
        HLG = load_graph("data/lang_bpe_500/HLG.pt")
    """

    def convert_attribute(value: object) -> object:
        if isinstance(value, Ragged):
            shape = k2.ragged.create_ragged_shape2(
                convert_attribute(value.row_splits), None, len(value.values)
            )
            return k2.RaggedTensor(shape, convert_attribute(value.values))
        return torch.tensor(value, device=device) if isinstance(value, np.ndarray) else value

    return k2.Fsa.from_dict(
        {name: convert_attribute(value) for name, value in read_k2_graph(path).attributes.items()}
    )


def _set_final_labels(
    labels: torch.Tensor | k2.RaggedTensor, is_synthetic: torch.Tensor
) -> torch.Tensor | k2.RaggedTensor:
    """Set `labels` to -1 on the synthetic final arcs of partial paths, as `k2.invert` requires."""
    if isinstance(labels, torch.Tensor):
        return labels.masked_fill(is_synthetic, -1)
    final_row = k2.RaggedTensor([[-1]], dtype=torch.int32).to(labels.device)
    rows = torch.arange(labels.dim0, dtype=torch.int32, device=labels.device)
    rows = rows.masked_fill(is_synthetic, labels.dim0)
    labels = k2.ragged.cat([labels, final_row], axis=0)
    return labels.index(rows, axis=0, need_value_indexes=False)[0]
