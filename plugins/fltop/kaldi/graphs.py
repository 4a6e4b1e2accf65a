"""Conversion from kaldifst's graphs, and to its lattices."""

import tempfile
from collections import deque
from functools import lru_cache
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import kaldifst
import numpy as np

from fltop.decoder.lattices import LATTICE_ARC, IndexedFst, index_graphs
from fltop.files.graphs import read_openfst
from fltop.runtime.patching import Patch

# OpenFst has no properties in these bits. It never writes them to a file, and each of its mutating
# operations clears them, so they can hold a version number of the graph.
_VERSION_MASK = 0xFFFF << 48
_versions = cycle(range(1 << 48, 1 << 64, 1 << 48))


class CachedFst(NamedTuple):
    graph: IndexedFst
    output_labels: np.ndarray  # One label for each arc.
    version: int


_fst_cache: WeakKeyDictionary[Any, CachedFst] = WeakKeyDictionary()
_arc_hook = Patch()


def index_fst(fst: Any) -> CachedFst:
    """Return the index of `fst`, in constant time if `fst` is unchanged since the last call."""
    if not isinstance(fst, kaldifst.StdFst):
        raise ValueError(f"the graph must be an FST of kaldifst, not {type(fst).__name__}")
    cached, version = _fst_cache.get(fst), fst.properties(_VERSION_MASK, False)
    if cached is not None and cached.version == version:
        return cached
    if not version and isinstance(fst, kaldifst.StdVectorFst):  # The only mutable type.
        fst.set_properties(version := next(_versions), _VERSION_MASK)
    if "__setattr__" not in vars(kaldifst.StdArc):
        _arc_hook.replace(kaldifst.StdArc, "__setattr__", _set_arc_attribute)
    # Through a file, because kaldifst's arc iterator is far slower than the search.
    with tempfile.NamedTemporaryFile(suffix=".fst") as file:
        if not fst.write(file.name):
            raise OSError(f"the graph could not be written to {file.name}")
        graph = read_openfst(Path(file.name).read_bytes(), "the FST")
    output_labels = graph.attributes["aux_labels"]
    index = index_graphs(graph.arcs)
    cached = _fst_cache[fst] = CachedFst(index, output_labels, version)
    return cached


def _set_arc_attribute(arc: Any, name: str, value: object) -> None:
    """Clear the cache: an `ArcIterator` yields references, through which writes bypass OpenFst.

    The hook then removes itself, so that a loop over a graph's arcs runs at its normal speed.
    """
    _arc_hook.undo()
    _fst_cache.clear()
    setattr(arc, name, value)


def to_lattice(path: np.ndarray, fst: CachedFst, use_final_cost: bool) -> Any:
    """Convert the `LATTICE_ARC` rows `path` to a linear lattice. Input labels are token ids + 1."""
    # The arcs are added one by one, because `Lattice.read` fails on every file in kaldifst 1.9.
    arcs = path.view(LATTICE_ARC)[:-1, 0]
    input_labels = np.maximum(arcs["label"] + 1, 0).tolist()
    output_labels = fst.output_labels[arcs["arc"]].tolist()
    graph_costs = -fst.graph.arcs["score"][arcs["arc"]]
    acoustic_costs = -arcs["score"] - graph_costs
    weights = map(kaldifst.LatticeWeight, graph_costs.tolist(), acoustic_costs.tolist())
    sources, targets = range(len(arcs)), range(1, len(arcs) + 1)
    lattice_arcs = map(kaldifst.LatticeArc, input_labels, output_labels, weights, targets)
    # Copying states and deleting the excess is five times faster than adding each.
    lattice = kaldifst.Lattice(_create_states(1 << len(arcs).bit_length()))
    lattice.delete_states(range(len(arcs) + 1, lattice.num_states))
    deque(map(lattice.add_arc, sources, lattice_arcs), maxlen=0)
    final_cost = -path.view(LATTICE_ARC)["score"].item(-1) * use_final_cost
    lattice.set_final(len(arcs), kaldifst.LatticeWeight(final_cost, 0))
    return lattice


@lru_cache(maxsize=8)
def _create_states(state_count: int) -> Any:
    """Return a lattice of `state_count` states without arcs, which starts at state 0."""
    lattice = kaldifst.Lattice()
    for _ in range(state_count):
        lattice.add_state()
    lattice.start = 0
    return lattice
