"""Batching, lattice generation and rescoring with k2, as in icefall. The tests use these too."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

import k2
from fltop.files.graphs import read_word_table
from fltop.k2 import load_graph

# search_beam, output_beam, min_active_states, max_active_states
ICEFALL_BEAMS = (20, 8, 30, 10_000)

Batch = tuple[torch.Tensor, torch.Tensor]  # (B, T, V) nnet_output, (B, 3) supervision_segments


def load_hlg(lang_dir: Path, scale: float = 0.5) -> tuple[k2.Fsa, dict[int, str]]:
    """Return the HLG of `lang_dir` with its scores multiplied by `scale`, and its word table."""
    hlg = load_graph(lang_dir / "HLG.pt")
    hlg.scores *= scale
    hlg.lm_scores = hlg.scores.clone()
    return hlg, read_word_table(lang_dir / "words.txt")


def make_batches(emissions: Sequence[np.ndarray], batch_size: int, blank: int = 0) -> list[Batch]:
    """Pad the (T, V) `emissions` into batches, in order, with column `blank` moved to 0."""
    columns = [blank, *np.delete(np.arange(emissions[0].shape[1]), blank)]
    tensors = [torch.from_numpy(utterance.take(columns, axis=1)) for utterance in emissions]
    batches = []
    for start in range(0, len(tensors), batch_size):
        utterances = tensors[start : start + batch_size]
        nnet_output = torch.nn.utils.rnn.pad_sequence(utterances, batch_first=True)
        segments = [(row, 0, len(utterance)) for row, utterance in enumerate(utterances)]
        batches.append((nnet_output, torch.tensor(segments, dtype=torch.int32)))
    return batches


def get_stock_lattice(
    nnet_output: torch.Tensor, graph: k2.Fsa, segments: torch.Tensor, *beams: float
) -> k2.Fsa:
    """Run k2's search. `beams` has the order of `ICEFALL_BEAMS`."""
    return k2.intersect_dense_pruned(graph, k2.DenseFsaVec(nnet_output, segments), *beams)


def get_shortest_path(lattice: k2.Fsa) -> k2.Fsa:
    return k2.shortest_path(lattice, use_double_scores=True)


def get_texts(paths: k2.Fsa, word_table: Mapping[int, str]) -> list[str]:
    """Return the transcript of each linear FSA in `paths`, with the words of `word_table`."""
    texts = []
    for index in range(paths.shape[0]):
        if not paths.arcs.index(0, index)[0].num_elements():  # k2 cannot index an empty FSA.
            texts.append("")
            continue
        labels = paths[index].aux_labels
        labels = labels if isinstance(labels, torch.Tensor) else labels.values
        texts.append(" ".join(word_table[label] for label in labels.tolist() if label > 0))
    return texts


def load_rescoring_lm(path: Path) -> k2.Fsa:
    """Load G from `path` as a word acceptor with epsilon back-off arcs and epsilon self-loops."""
    grammar = k2.Fsa.from_openfst(path.read_text(), acceptor=False)
    grammar.labels = grammar.aux_labels  # They differ only where #0 outputs epsilon.
    del grammar.aux_labels
    grammar = k2.arc_sort(k2.add_epsilon_self_loops(k2.create_fsa_vec([grammar])))
    grammar.lm_scores = grammar.scores.clone()
    return grammar


def rescore_lattice(lattice: k2.Fsa, grammar: k2.Fsa, scale: float = 0.5) -> k2.Fsa:
    """Return the best paths of `lattice` with `scale` times `grammar`'s scores as the LM scores.

    This removes the original LM scores from `lattice`, in place.
    """
    lattice.scores = lattice.scores - lattice.lm_scores
    del lattice.lm_scores
    b_to_a_map = torch.zeros(lattice.shape[0], dtype=torch.int32)
    composed = k2.intersect_device(grammar, k2.invert(lattice), b_to_a_map, sorted_match_a=True)
    composed = k2.invert(k2.top_sort(k2.connect(composed)))
    composed.scores = composed.scores + (scale - 1) * composed.lm_scores
    return get_shortest_path(composed)
