"""Decoding tasks on tiny models that together compile every kernel. A test checks that."""

import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fltop.decoder.decoder import Decoder, make_random_emissions
from fltop.decoder.graph_decoder import GraphDecoder
from fltop.files.graphs import OPENFST_MAGIC, read_openfst
from fltop.lm.kenlm_binary import compile_trie_kernels
from fltop.options import PruningRule
from fltop.pruning import make_batch, prune_batch
from fltop.search.graph.driver import GraphSearch, GraphSearchConfig
from fltop.search.graph.fst import index_graphs

_LETTERS, _PIECES = ["<blk>", "|", "a", "b"], ["<blk>", "▁ab", "▁b", "a"]
_LEXICON = {"ab": [["a", "b", "|"]], "ba": [["b", "a", "|"]]}
_ARPA = r"""\data\
ngram 1=4
ngram 2=1

\1-grams:
-99 <s> 0
-1 </s>
-1 ab 0
-1 ba 0

\2-grams:
-1 ab ba

\end\
"""
_FRAME_COUNT = 5000  # Enough for a stream to outgrow its initial buffers.


def list_compilation_tasks(directory: Path) -> list[Callable[[], object]]:
    """Write the models' files to `directory`, and return the tasks that read them."""
    lm_path, graph_path = directory / "lm.arpa", directory / "graph.fst"
    lm_path.write_text(_ARPA)
    graph_path.write_bytes(_serialize_token_loop(len(_LETTERS)))
    return [
        lambda: Decoder(_LETTERS).warm_up(),
        lambda: Decoder(_LETTERS, lm_path, _LEXICON).warm_up(),
        lambda: Decoder(_PIECES, lm_path).warm_up(),
        lambda: Decoder(_LETTERS).align_text(make_random_emissions(20, len(_LETTERS)), "ab 1"),
        compile_trie_kernels,
        lambda: _compile_graph_kernels(graph_path),
    ]


def _serialize_token_loop(vocab_size: int) -> bytes:
    """Return an FST in OpenFst's format that has one final state, with a self-loop per token."""
    types = b"".join(struct.pack("<I", len(name)) + name for name in (b"vector", b"standard"))
    header = struct.pack("<iiQqqq", 2, 0, 0, 0, 1, vocab_size)
    arcs = (struct.pack("<iifi", label, label, 0, 0) for label in range(1, vocab_size + 1))
    return OPENFST_MAGIC + types + header + struct.pack("<fq", 0, vocab_size) + b"".join(arcs)


def _compile_graph_kernels(path: Path) -> None:
    decoder = GraphDecoder(path, tokens=_LETTERS)
    emissions = make_random_emissions(_FRAME_COUNT, len(_LETTERS))
    _ = decoder.decode(emissions)[0].words
    stream = decoder.stream()
    for chunk in np.array_split(emissions, 10):
        stream.feed(chunk)
    stream.finish()
    graph, rule = index_graphs(read_openfst(path.read_bytes(), path).arcs), PruningRule()
    search = GraphSearch(GraphSearchConfig(graph, rule, output_beam=8))
    search.advance_decoding(sparse := prune_batch(make_batch([emissions]), rule, 0))
    search.get_lattice(sparse.frames)
    search.prune_lattice()  # The search calls this itself only for a very large lattice.
