"""Lattices and best paths on small graphs, against k2 itself."""

import inspect
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fltop
import fltop.k2
import k2
from benchmarks.k2_utils import ICEFALL_BEAMS, get_shortest_path, get_stock_lattice
from fltop.k2 import best_path, get_lattice, intersect_dense_pruned
from fltop.search.graph.driver import GraphSearch

NO_PRUNING = {"top_n": None, "relative_threshold": 0}
WIDE_BEAMS = (np.inf, 1e4, 0, 100_000)


def decode_via_lattice(nnet_output, graph, segments, search_beam=20, **options):
    return get_shortest_path(
        get_lattice(nnet_output, graph, segments, search_beam, *ICEFALL_BEAMS[1:], **options)
    )


for_each_decode_function = pytest.mark.parametrize("decode", [decode_via_lattice, best_path])


def make_segments(nnet_output):
    return torch.tensor(
        [(row, 0, nnet_output.shape[1]) for row in range(len(nnet_output))], dtype=torch.int32
    )


def make_emissions(seed, batch_size=3, length=30, vocab_size=9):
    """Return speech-like emissions: runs of certain blanks, and frames with a few likely tokens."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(batch_size, length, vocab_size)) * 2
    logits[..., 0] += 25 * (rng.random((batch_size, length)) < 0.6)
    return torch.from_numpy(logits).float().log_softmax(-1)


def make_one_hot(*tokens, vocab_size=9, margin=12.0):
    """Return (1, T, V) scores: 0 for each frame's token in `tokens`, and `-margin` elsewhere."""
    return (margin * (torch.eye(vocab_size)[list(tokens)] - 1))[None]


def make_random_graph(seed, vocab_size=9):
    """Return a nondeterministic, unconnected graph with weighted blank arcs to any state."""
    rng = np.random.default_rng(seed)
    state_count = rng.integers(1, 12)
    arcs = [(state, rng.integers(state_count), 0) for state in range(state_count)]
    arcs += [
        (state, state_count, -1) for state in range(state_count) for _ in range(rng.integers(1, 3))
    ]
    arcs += [
        (*rng.integers(state_count, size=2), rng.integers(vocab_size))
        for _ in range(12 * state_count)
    ]
    graph = k2.Fsa(torch.tensor([(*arc, 0) for arc in sorted(arcs)], dtype=torch.int32))
    graph.scores = torch.from_numpy(rng.normal(size=len(arcs))).float()
    return k2.arc_sort(graph)


def make_weighted_topology(seed, vocab_size=9):
    """Return a CTC topology with random weights. Its free blank self-loop allows frame skipping."""
    graph = k2.ctc_topo(vocab_size - 1)
    scores = torch.from_numpy(np.random.default_rng(seed).normal(size=graph.num_arcs)).float()
    graph.scores = scores * (torch.arange(graph.num_arcs) > 0)
    return graph


def make_ctc_graphs(*transcripts):
    return k2.arc_sort(k2.ctc_graph(list(transcripts)))


def get_total_scores(fsas, log_semiring=False):
    return fsas.get_tot_scores(True, log_semiring).tolist()


def get_output_labels(paths):
    return [
        [label for label in paths[row].aux_labels.tolist() if label > 0]
        for row in range(paths.shape[0])
    ]


@pytest.mark.parametrize("seed", range(40))
def test_best_path_without_pruning_matches_k2(seed):
    graph, nnet_output = make_random_graph(seed), make_emissions(seed)
    graph.ids = torch.arange(graph.num_arcs, dtype=torch.int32)
    graph.aux_labels = k2.RaggedTensor([[arc] * (arc % 3) for arc in range(graph.num_arcs)])
    graph.note = "kept"
    expected = get_shortest_path(
        get_stock_lattice(nnet_output, graph, make_segments(nnet_output), *WIDE_BEAMS)
    )
    actual = best_path(nnet_output, graph, make_segments(nnet_output), 1000, **NO_PRUNING)
    assert get_total_scores(actual) == pytest.approx(get_total_scores(expected), abs=1e-4)
    # Two cycles with the same labels tie in either order.
    assert torch.equal(actual.arcs.values()[:, :3], expected.arcs.values()[:, :3])
    assert sorted(actual.ids.tolist()) == sorted(expected.ids.tolist())
    assert actual.aux_labels.tolist() == [[arc] * (arc % 3) for arc in actual.ids.tolist()]
    assert actual.note == "kept"


def list_timed_arcs(lattice):
    """Return each utterance's sorted (frame, graph arc, score), which determine its lattice."""
    return [
        sorted(zip(fsa.frame.tolist(), fsa.ids.tolist(), fsa.scores.tolist(), strict=True))
        for fsa in (lattice[row] for row in range(lattice.shape[0]))
    ]


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**32),
    make_graph=st.sampled_from([make_random_graph, make_weighted_topology]),
    output_beam=st.sampled_from([0.5, 3, 8, 1e4]),
)
def test_lattice_matches_k2_if_all_tokens_survive(seed, make_graph, output_beam):
    graph, nnet_output = make_graph(seed), make_emissions(seed, length=12)
    graph.ids = torch.arange(graph.num_arcs, dtype=torch.int32)
    arguments = (
        graph,
        k2.DenseFsaVec(nnet_output, make_segments(nnet_output)),
        1e4,
        output_beam,
        0,
        100_000,
        None,
        "frame",
    )
    expected = k2.intersect_dense_pruned(*arguments)
    actual = intersect_dense_pruned(
        *arguments, top_n=9, relative_threshold=0
    )  # Not delegated to k2.
    assert list_timed_arcs(actual) == list_timed_arcs(expected)
    assert torch.equal(actual.arcs.row_splits(1), expected.arcs.row_splits(1))
    assert get_total_scores(actual, True) == pytest.approx(
        get_total_scores(expected, True), abs=1e-4
    )
    required = k2.fsa_properties.ARC_SORTED | k2.fsa_properties.TOPSORTED_AND_ACYCLIC
    assert actual.properties & required == required


def test_long_lattice_matches_k2_after_garbage_collection(monkeypatch):
    monkeypatch.setattr("fltop.search.graph.driver._MIN_BACKPOINTERS_TO_PRUNE", 0)
    graph, nnet_output = make_weighted_topology(0), make_emissions(0, batch_size=1, length=3000)
    expected = get_stock_lattice(nnet_output, graph, make_segments(nnet_output), 1e4, 2, 0, 1000)
    actual = get_lattice(
        nnet_output,
        graph,
        make_segments(nnet_output),
        1e4,
        2,
        0,
        1000,
        top_n=9,
        relative_threshold=0,
    )
    assert actual.num_arcs == pytest.approx(expected.num_arcs, rel=1e-3)  # k2 sums in float32.
    assert get_total_scores(actual, True) == pytest.approx(
        get_total_scores(expected, True), abs=0.1
    )


@pytest.mark.parametrize("make_graph", [make_random_graph, make_weighted_topology])
@pytest.mark.parametrize("seed", range(15))
def test_strict_pruning_matches_k2_on_masked_emissions(make_graph, seed):
    graph, nnet_output, pruning = (
        make_graph(seed),
        make_emissions(seed),
        {"top_n": 3, "relative_threshold": 0.01},
    )
    masked, pruning = fltop.mask(nnet_output, **pruning), pruning | {"strict_pruning": True}
    expected = get_stock_lattice(
        masked.masked_fill(masked < -1e3, -np.inf), graph, make_segments(nnet_output), *WIDE_BEAMS
    )
    actual = get_lattice(nnet_output, graph, make_segments(nnet_output), *WIDE_BEAMS, **pruning)
    assert actual.num_arcs == expected.num_arcs
    assert get_total_scores(actual, True) == pytest.approx(
        get_total_scores(expected, True), abs=1e-4
    )
    for path in (
        get_shortest_path(actual),
        best_path(nnet_output, graph, make_segments(nnet_output), np.inf, **pruning),
    ):
        assert get_total_scores(path) == pytest.approx(get_total_scores(expected), abs=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_lattice_paths_have_one_arc_per_frame_with_its_acoustic_score(seed):
    nnet_output = make_emissions(seed, length=40)
    segments = torch.tensor([[2, 5, 20], [0, 0, 40], [2, 25, 18], [1, 39, 1]], dtype=torch.int32)
    graph = make_weighted_topology(seed)
    graph.lm_scores = graph.scores.clone()
    dense = k2.DenseFsaVec(nnet_output, segments, allow_truncate=3)
    lattice = intersect_dense_pruned(graph, dense, *ICEFALL_BEAMS, "row", "frame")
    from_get_lattice = get_lattice(
        nnet_output, graph, segments, *ICEFALL_BEAMS, subsampling_factor=4
    )
    assert torch.equal(lattice.arcs.values(), from_get_lattice.arcs.values())
    acoustic_scores = dense.scores[lattice.row.long(), lattice.labels.long() + 1]
    assert torch.allclose(lattice.scores, lattice.lm_scores + acoustic_scores)
    for paths, frames in zip(
        k2.random_paths(lattice, True, 5).tolist(), [20, 40, 15, 1], strict=True
    ):
        assert [lattice.frame[path].tolist() for path in paths] == [list(range(frames + 1))] * 5
    path = best_path(nnet_output, graph, segments, subsampling_factor=4)
    assert torch.allclose(path.scores, get_shortest_path(lattice).scores)


@for_each_decode_function
def test_per_utterance_graphs_decode_alike_batched_and_single(decode):
    transcripts = [[1, 2, 2], [8], [3, 7, 5, 3, 1]]
    nnet_output = make_emissions(0)
    nnet_output[1, :, 8] = -28  # Outside the beam.
    batched = decode(nnet_output, make_ctc_graphs(*transcripts), make_segments(nnet_output))
    assert get_output_labels(batched) == transcripts
    for row, transcript in enumerate(transcripts):
        single = decode(
            nnet_output, make_ctc_graphs(transcript), make_segments(nnet_output)[row : row + 1]
        )
        assert torch.equal(single.arcs.values(), batched[row].arcs.values())


def test_best_path_is_independent_of_threads_and_buffer_growth():
    nnet_output = torch.randn(6, 500, 300, generator=torch.Generator().manual_seed(0))
    graph = k2.ctc_topo(299)
    for threads in 1, 3:
        paths = best_path(
            nnet_output,
            graph,
            make_segments(nnet_output[:, :100]),
            3,
            threads=threads,
            **NO_PRUNING,
        )
        assert paths.labels.view(6, -1)[:, :-1].tolist() == nnet_output[:, :100].argmax(-1).tolist()
    paths = best_path(nnet_output, graph, make_segments(nnet_output), top_n=40, threads=3)
    assert paths.labels.view(6, -1)[:, :-1].tolist() == nnet_output.argmax(-1).tolist()


@for_each_decode_function
def test_decode_restores_pruned_token_to_complete_word(decode):
    words = k2.Fsa.from_str(
        "0 1 1 1 0\n0 0 4 4 0\n0 0 5 5 0\n0 3 -1 -1 0\n1 2 2 2 0\n2 0 3 3 0\n3", acceptor=False
    )
    graph = k2.arc_sort(k2.connect(k2.compose(k2.ctc_topo(8), k2.arc_sort(words))))
    nnet_output = make_one_hot(1, 2, 6, 4, 5, 4, 5, margin=15.0)
    nnet_output[0, 2, 3] = -9
    path = decode(nnet_output, graph, make_segments(nnet_output))
    assert get_output_labels(path) == [[1, 2, 3, 4, 5, 4, 5]]
    assert get_total_scores(path) == [-9]


@for_each_decode_function
def test_decode_never_restores_token_with_minus_infinity(decode, caplog):
    nnet_output = make_one_hot(0, 1, 0, 2, 0)
    nnet_output[..., 3] = -np.inf
    path = decode(
        nnet_output, make_ctc_graphs([1, 3]), make_segments(nnet_output), allow_partial=True
    )
    assert get_output_labels(path) == [[1]]
    assert np.isfinite(get_total_scores(path)[0]) and "partial path" in caplog.text


@for_each_decode_function
@pytest.mark.parametrize("ragged", [False, True])
def test_allow_partial_returns_and_logs_best_partial_path(decode, ragged, caplog):
    nnet_output = torch.cat([make_one_hot(1, 2, 0), make_one_hot(1, 2, 3)])
    graphs = make_ctc_graphs([1, 2], [1, 2, 3, 4, 5])
    if ragged:
        graphs.convert_attr_to_ragged_("aux_labels")
    paths = decode(nnet_output, graphs, make_segments(nnet_output), allow_partial=True)
    assert paths.labels.tolist() == [1, 2, 0, -1, 1, 2, 3, -1]
    assert [label for label in k2.invert(paths)[1].labels.tolist() if label] == [1, 2, 3, -1]
    assert [message[:30] for message in caplog.messages] == ["utterance 1 reaches no final s"]


@for_each_decode_function
def test_allow_partial_returns_prefix_if_beam_becomes_empty(decode, caplog):
    nnet_output = make_one_hot(1, 2, 0, 0, 0)
    path = decode(
        nnet_output, k2.linear_fsa([1, 2]), make_segments(nnet_output), allow_partial=True
    )
    assert path.labels.tolist() == [1, 2, -1]
    assert "through 2 of 5 frames" in caplog.text


@for_each_decode_function
def test_empty_result_is_logged_unless_input_is_silence(decode, caplog):
    nnet_output, graph = make_one_hot(0, 0, 0), k2.ctc_topo(2)
    segments = torch.tensor([[0, 0, 3], [0, 1, 0]], dtype=torch.int32)
    assert decode(nnet_output, graph, segments).labels.tolist() == [0, 0, 0, -1, -1]
    assert not caplog.text
    nnet_output[0, 1] = torch.tensor([-9.0, -20, -20, 0, -20, -20, -20, -20, -20])
    assert get_output_labels(decode(nnet_output, graph, make_segments(nnet_output))) == [[]]
    assert "utterance 0 is empty" in caplog.text
    caplog.clear()
    nnet_output[0, 1, 2] = -8  # Pruned, but the best token that the graph accepts.
    assert get_output_labels(decode(nnet_output, graph, make_segments(nnet_output))) == [[2]]
    assert not caplog.text


def test_lattice_is_delegated_to_k2_without_pruning(caplog):
    nnet_output, graph = make_emissions(1), make_weighted_topology(1)
    expected = get_stock_lattice(nnet_output, graph, make_segments(nnet_output), *ICEFALL_BEAMS)
    dense = k2.DenseFsaVec(nnet_output, make_segments(nnet_output))
    for actual in (
        get_lattice(nnet_output, graph, make_segments(nnet_output), *ICEFALL_BEAMS, **NO_PRUNING),
        intersect_dense_pruned(graph, dense, *ICEFALL_BEAMS, **NO_PRUNING),
    ):
        assert torch.equal(actual.arcs.values(), expected.arcs.values())
    assert not caplog.text
    get_lattice(
        nnet_output[:1, :1],
        make_ctc_graphs([1, 2]),
        make_segments(nnet_output[:1, :1]),
        *ICEFALL_BEAMS,
        **NO_PRUNING,
    )
    assert "utterance 0 is empty" in caplog.text


@for_each_decode_function
@pytest.mark.parametrize("pruning", [{}, NO_PRUNING])
@pytest.mark.parametrize("is_alignable", [[False], [True, False], [False, True, False]])
def test_impossible_alignment_has_no_path_as_in_k2(decode, pruning, is_alignable, caplog):
    nnet_output = make_one_hot(1, 2).repeat(len(is_alignable), 1, 1)
    graphs = make_ctc_graphs(*([1, 2] if flag else [1, 2, 3, 4] for flag in is_alignable))
    graphs.convert_attr_to_ragged_("aux_labels")
    actual = decode(nnet_output, graphs, make_segments(nnet_output), **pruning)
    expected = get_shortest_path(
        get_stock_lattice(nnet_output, graphs, make_segments(nnet_output), *ICEFALL_BEAMS)
    )
    assert (
        get_total_scores(actual)
        == get_total_scores(expected)
        == [0 if flag else -np.inf for flag in is_alignable]
    )
    assert torch.equal(actual.arcs.row_splits(1), expected.arcs.row_splits(1))
    assert len(caplog.messages) == is_alignable.count(False)
    partial = decode(nnet_output, graphs, make_segments(nnet_output), allow_partial=True, **pruning)
    assert partial.labels.tolist() == [1, 2, -1] * len(is_alignable)


@for_each_decode_function
@pytest.mark.parametrize(("strict", "expected"), [(False, [1, 0, 199, 2, 0, 0, -1]), (True, [])])
def test_alignment_uses_pruned_token_unless_strict(decode, strict, expected, caplog):
    nnet_output = make_one_hot(1, 0, 0, 2, 0, 0, vocab_size=200)
    nnet_output[0, :, 199], nnet_output[0, 2, 199] = (
        -60,
        -50,
    )  # Below the beam, and lower than every other token.
    path = decode(
        nnet_output,
        make_ctc_graphs([1, 199, 2]),
        make_segments(nnet_output),
        top_n=1,
        strict_pruning=strict,
    )
    assert path.labels.tolist() == expected
    assert ("has no path through the graph" in caplog.text) == strict


@for_each_decode_function
@pytest.mark.parametrize("allow_partial", [False, True])
def test_alignment_restores_pruned_last_token(decode, allow_partial):
    nnet_output = make_one_hot(1, 0, 0, 0, vocab_size=200)
    nnet_output[0, :, 2], nnet_output[0, 2, 2] = -16, -14  # Lower than every other token.
    path = decode(
        nnet_output,
        make_ctc_graphs([1, 2]),
        make_segments(nnet_output),
        allow_partial=allow_partial,
    )
    assert path.labels.tolist() == [1, 0, 2, 0, -1]


def test_allow_partial_searches_only_once():
    nnet_output, graph = make_one_hot(1, 2), make_ctc_graphs([1, 2, 3])
    with mock.patch.object(
        GraphSearch, "advance_decoding", autospec=True, side_effect=GraphSearch.advance_decoding
    ) as advance:
        assert get_output_labels(
            decode_via_lattice(nnet_output, graph, make_segments(nnet_output), allow_partial=True)
        ) == [[1, 2]]
    assert advance.call_count == 1


@pytest.mark.parametrize("trainable", ["emissions", "graph"])
def test_gradients_match_k2_despite_pruning_options(trainable):
    def compute_gradient(make_lattice):
        nnet_output, graph = make_emissions(2), make_weighted_topology(2)
        leaf = (nnet_output if trainable == "emissions" else graph.scores).requires_grad_(True)
        make_lattice(nnet_output, graph, make_segments(nnet_output)).get_tot_scores(
            True, True
        ).sum().backward()
        return leaf.grad

    expected = compute_gradient(lambda *inputs: get_stock_lattice(*inputs, *ICEFALL_BEAMS))
    assert torch.equal(
        compute_gradient(lambda *inputs: get_lattice(*inputs, *ICEFALL_BEAMS, top_n=1)), expected
    )
    expected = compute_gradient(
        lambda *inputs: get_shortest_path(get_stock_lattice(*inputs, *ICEFALL_BEAMS))
    )
    assert torch.equal(compute_gradient(lambda *inputs: best_path(*inputs, top_n=1)), expected)


@for_each_decode_function
def test_graph_cache_is_invalidated_when_scores_change(decode):
    nnet_output, graph = make_one_hot(1, vocab_size=40), k2.ctc_topo(39)
    nnet_output[0, 0, 2] = -1
    assert get_output_labels(decode(nnet_output, graph, make_segments(nnet_output))) == [[1]]
    graph.scores[2] = 3
    assert get_output_labels(decode(nnet_output, graph, make_segments(nnet_output))) == [[2]]
    graph.scores.numpy()[:] += 2
    assert get_total_scores(decode(nnet_output, graph, make_segments(nnet_output))) == [6]
    graph.scores = -graph.scores
    assert get_output_labels(decode(nnet_output, graph, make_segments(nnet_output))) == [[1]]


@pytest.mark.parametrize(
    "get_scores",
    [
        lambda graph: graph.scores.numpy(),
        lambda graph: graph.scores.data,
        lambda graph: graph.arcs.values().numpy().view(np.float32)[:, 3],
        lambda graph: k2.Fsa(graph.arcs).scores,
    ],
)
def test_untracked_write_to_one_score_is_detected(get_scores):
    nnet_output, graph = make_one_hot(1, vocab_size=200), k2.ctc_topo(199)
    nnet_output[0, 0, 2] = -1
    scores = get_scores(graph)
    for score, label in (0, 1), (3, 2), (-3, 1):
        scores[2] = score
        lattice = best_path(nnet_output, graph, make_segments(nnet_output))
        assert get_output_labels(lattice) == [[label]]


def test_frozen_graph_follows_torch_operations_and_refreezing():
    nnet_output, graph = make_one_hot(1, vocab_size=9), fltop.k2.freeze_graph(k2.ctc_topo(8))
    nnet_output[0, 0, 2] = -1
    arguments = nnet_output, graph, make_segments(nnet_output)
    assert get_output_labels(best_path(*arguments)) == [[1]]
    graph.scores[2] = 3
    assert get_output_labels(best_path(*arguments)) == [[2]]
    graph.scores.numpy()[2] = 0
    fltop.k2.freeze_graph(graph)
    assert get_output_labels(best_path(*arguments)) == [[1]]


def test_intersect_dense_pruned_starts_with_k2_parameters():
    expected = list(inspect.signature(k2.intersect_dense_pruned).parameters.values())
    actual = list(inspect.signature(fltop.k2.intersect_dense_pruned).parameters.values())
    for parameter, stock_parameter in zip(actual[: len(expected)], expected, strict=True):
        assert (parameter.name, parameter.default) == (
            stock_parameter.name,
            stock_parameter.default,
        )


@for_each_decode_function
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_dtypes_decode_like_float32(decode, dtype):
    nnet_output = make_emissions(3).to(dtype)
    actual, expected = (
        decode(scores, make_ctc_graphs([4, 1]), make_segments(nnet_output))
        for scores in (nnet_output, nnet_output.float())
    )
    assert torch.equal(actual.arcs.values(), expected.arcs.values())


def make_graph_with_nan():
    graph = k2.ctc_topo(8)
    graph.scores[3] = np.nan
    return graph


@for_each_decode_function
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"graph": k2.ctc_topo(9)}, "label 9, but the emissions have only 9 columns"),
        ({"graph": k2.ctc_topo(9), **NO_PRUNING}, "label 9"),
        ({"graph": k2.ctc_topo(8, modified=True)}, "k2.arc_sort"),
        ({"graph": make_ctc_graphs([1], [2])}, "2 graphs for 3 segments"),
        ({"graph": make_graph_with_nan()}, "NaN"),
        ({"graph": k2.connect(k2.Fsa.from_str("0 1 1 0\n2 3 -1 0\n3"))}, "graph 0 is empty"),
        ({"graph": "HLG.pt"}, "must be a k2.Fsa"),
        ({"segments": [[3, 0, 5]]}, "names sequence 3"),
        ({"segments": [[0, 0, 5], [1, 28, 5]]}, r"\[1\] has 5 frames from frame 28"),
        ({"segments": [[0, -1, 5]]}, "from frame -1"),
        ({"segments": [[0, 0, -5]]}, "has -5 frames"),
        ({"segments": [[0.0, 0.0, 5.0]]}, "integer rows"),
        ({"segments": [0, 0, 5]}, "integer rows"),
        ({"nnet_output": make_emissions(0)[0]}, r"\(N, T, C\)"),
        ({"nnet_output": make_emissions(0).numpy()}, "torch tensor"),
        ({"nnet_output": make_emissions(0).exp()}, "probabilities"),
        (
            {"nnet_output": make_emissions(0).index_fill(1, torch.tensor(7), np.nan)},
            "NaN in frame 7",
        ),
        ({"search_beam": -1}, "search_beam"),
        ({"top_n": 0}, "top_n"),
    ],
)
def test_decode_rejects_invalid_input(decode, overrides, message):
    inputs = {
        "nnet_output": make_emissions(0),
        "graph": k2.ctc_topo(8),
        "segments": make_segments(make_emissions(0)),
    } | overrides
    with pytest.raises(ValueError, match=message):
        decode(inputs.pop("nnet_output"), inputs.pop("graph"), inputs.pop("segments"), **inputs)


@pytest.mark.parametrize(
    "beams", [(20, 0, 0, 10), (20, 8, 10, 10), (20, 8, 0.5, 10), (20, 8, 0, 2**31)]
)
def test_get_lattice_rejects_invalid_beams(beams):
    with pytest.raises(ValueError, match=r"_beam|_states"):
        get_lattice(make_emissions(0), k2.ctc_topo(8), make_segments(make_emissions(0)), *beams)
