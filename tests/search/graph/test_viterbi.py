"""The compiled Viterbi search, compared with `reference.py` on random graphs."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fltop.decoder.lattices import decode_lattices
from fltop.files.graphs import K2_ARC
from fltop.options import PruningRule
from fltop.pruning import make_batch
from fltop.search.graph.driver import GraphSearchConfig
from fltop.search.graph.fst import index_graphs
from fltop.search.graph.lattice_writer import LATTICE_ARC
from reference import find_viterbi_path

VOCAB_SIZE = 4
UNPRUNED = PruningRule(None, 0)


def make_random_arcs(rng, state_count):
    """Every state has emitting arcs and a final arc, so every beam has a complete path."""
    arcs = []
    for source in range(state_count):
        for label in np.sort(rng.integers(VOCAB_SIZE, size=rng.integers(1, 20))).tolist():
            arcs.append(
                (source, int(rng.integers(state_count)), label, float(np.float32(rng.normal())))
            )
        arcs.append((source, state_count, -1, float(np.float32(rng.normal()))))
    return arcs


def decode_lattice(arcs, emissions, *beams):
    graph = index_graphs(np.array(arcs, K2_ARC)[:, None].view(np.int32))
    [lattice] = decode_lattices(
        GraphSearchConfig(graph, UNPRUNED, *beams), make_batch([emissions]), False, 1
    )
    return lattice.view(LATTICE_ARC)[:, 0]


@settings(max_examples=200)
@given(
    seed=st.integers(0, 2**32),
    length=st.integers(0, 12),
    beam_size=st.sampled_from([1, 2, 4, 100]),
    threshold=st.sampled_from([0.5, 2, 5, math.inf]),
)
def test_best_path_matches_reference_viterbi(seed, length, beam_size, threshold):
    rng = np.random.default_rng(seed)
    arcs, emissions = (
        make_random_arcs(rng, 8),
        rng.normal(0, 2, (length, VOCAB_SIZE)).astype(np.float32),
    )
    path = decode_lattice(arcs, emissions, threshold, beam_size)
    score, expected = find_viterbi_path(arcs, emissions, beam_size, threshold)
    assert path["arc"].tolist() == expected
    assert path["score"].sum() == pytest.approx(score, abs=1e-3)


@settings(max_examples=50)
@given(seed=st.integers(0, 2**32), length=st.integers(0, 4), beam=st.sampled_from([0.5, 2, 6]))
def test_lattice_has_arcs_of_all_paths_within_output_beam(seed, length, beam):
    rng = np.random.default_rng(seed)
    arcs, emissions = (
        make_random_arcs(rng, 4),
        rng.normal(0, 2, (length, VOCAB_SIZE)).astype(np.float32),
    )
    paths = [(0.0, 0, ())]
    for scores in [*(dict(enumerate(frame)) for frame in emissions.tolist()), {-1: 0.0}]:
        paths = [
            (total + score + scores[label], target, (*indices, index))
            for total, state, indices in paths
            for index, (source, target, label, score) in enumerate(arcs)
            if source == state and label in scores
        ]
    min_score = max(paths)[0] - beam
    expected = {
        step for total, _, indices in paths if total >= min_score for step in enumerate(indices)
    }
    lattice = decode_lattice(arcs, emissions, math.inf, 100, beam)
    assert sorted(lattice[["frame", "arc"]].tolist()) == sorted(expected)
