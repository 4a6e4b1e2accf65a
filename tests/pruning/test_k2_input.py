"""The k2 plugin's handling of segments, on the CPU and on a GPU. These tests need no k2."""

import numpy as np
import pytest
import torch

from fltop.decoder.lattices import decode_lattices
from fltop.k2.segments import build_segment_batch, validate_segments
from fltop.options import PruningRule
from fltop.pruning import prune_batch
from fltop.search.graph.driver import GraphSearchConfig
from fltop.search.graph.fst import index_graphs
from fltop.search.graph.lattice_writer import LATTICE_ARC

RULE = PruningRule(4, 0.007)

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
with_each_layout = pytest.mark.parametrize(
    "segments", [[[0, 0, 40], [1, 0, 0], [2, 0, 17]], [[2, 5, 20], [0, 0, 42], [2, 25, 1]]]
)


def make_emissions(vocab_size, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(3, 40, vocab_size, generator=generator)
    logits[..., 0] += 25 * (torch.rand(3, 40, generator=generator) < 0.6)
    return logits.log_softmax(-1).to(dtype)


def make_batch(nnet_output, segments):
    return build_segment_batch(
        nnet_output, validate_segments(nnet_output, torch.tensor(segments), 4)
    )


@on_each_device
@with_each_layout
def test_graph_search_reads_exact_scores_of_pruned_tokens(device, segments):
    """The graph accepts only token 7 between blanks, and pruning usually removes that token."""
    arcs = np.array([[0, 0, 0, 0], [0, 1, 7, 0], [1, 1, 0, 0], [1, 2, -1, 0]], np.int32)
    task, nnet_output = GraphSearchConfig(index_graphs(arcs), RULE), make_emissions(100)
    lattices = decode_lattices(task, make_batch(nnet_output.to(device), segments), False, 2)
    paths = [links.view(LATTICE_ARC)[:, 0] for links in lattices]
    for (row, start, length), path in zip(segments, paths, strict=True):
        frames = nnet_output[row, start : start + length].numpy()
        assert np.array_equal(path["score"][:-1], frames[range(len(frames)), path["label"][:-1]])
        assert (path["label"] == 7).sum() == (length > 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "segments", [[[0, 0, 40], [1, 0, 40], [2, 0, 40]], [[1, 3, 30], [0, 0, 40]]]
)
def test_pruning_copies_under_2_percent_of_emissions_to_cpu(segments):
    nnet_output = make_emissions(5000).cuda()
    sparse = prune_batch(make_batch(nnet_output, segments), RULE, 0)
    assert (
        sparse.frames.nbytes + sparse.survivors.nbytes
        < nnet_output.numel() * nnet_output.element_size() / 50
    )
