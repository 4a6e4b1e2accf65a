"""The k2 plugin on real emissions and real HLG graphs."""

import numpy as np
import pytest
import torch

import k2
from benchmarks.k2_utils import (
    ICEFALL_BEAMS,
    get_shortest_path,
    get_stock_lattice,
    get_texts,
    load_hlg,
    load_rescoring_lm,
    make_batches,
    rescore_lattice,
)
from fltop.cli import main
from fltop.evaluation.wer import count_errors, read_references
from fltop.icefall import ctc_prefix_beam_search
from fltop.k2 import best_path, get_lattice


@pytest.mark.parametrize(
    ("model", "blank", "indices", "pruning"),
    [
        ("wav2vec2", 0, range(24), {"top_n": 4, "relative_threshold": 0.007}),
        # Utterance 2 has three words outside the lexicon, and a separate test. k2 substitutes other
        # words for them through pruned tokens, and makes two or three fewer errors.
        ("parakeet", 1024, [0, 1, 3, 4, 5, 6], {}),
    ],
)
def test_wer_is_at_most_k2_wer(lang, utterances, model, blank, indices, pruning):
    emissions, references = ([part[i] for i in indices] for part in utterances(model, "dev-other"))
    hlg, words = load_hlg(lang(model))
    grammar = load_rescoring_lm(lang(model) / "G.fst.txt")
    batches = make_batches(emissions, 4, blank)  # k2.connect is slow on large batches.

    def compute_wer(paths):
        hypotheses = [text for part in paths for text in get_texts(part, words)]
        assert all(hypotheses)
        return count_errors(references, hypotheses).percent

    stock = [
        get_stock_lattice(nnet_output, hlg, segments, *ICEFALL_BEAMS)
        for nnet_output, segments in batches
    ]
    pruned = [
        get_lattice(nnet_output, hlg, segments, *ICEFALL_BEAMS, **pruning)
        for nnet_output, segments in batches
    ]
    max_wer = compute_wer(map(get_shortest_path, stock)) + 0.1
    assert compute_wer(map(get_shortest_path, pruned)) <= max_wer < 15
    assert (
        compute_wer(
            best_path(nnet_output, hlg, segments, **pruning) for nnet_output, segments in batches
        )
        <= max_wer
    )
    max_wer = compute_wer(rescore_lattice(lattice, grammar) for lattice in stock) + 0.1
    assert compute_wer(rescore_lattice(lattice, grammar) for lattice in pruned) <= max_wer


@pytest.mark.parametrize(("model", "blank"), [("wav2vec2", 0), ("parakeet", 1024)])
def test_paths_have_exact_scores_batched_and_single(lang, utterances, model, blank):
    hlg, _ = load_hlg(lang(model))
    [(nnet_output, segments)] = make_batches(utterances(model, "dev-other")[0][:24], 24, blank)
    for decode in (
        best_path,
        lambda *inputs: get_shortest_path(get_lattice(*inputs, *ICEFALL_BEAMS)),
    ):
        batched = decode(nnet_output, hlg, segments)
        for row, _, length in segments.tolist():
            path = decode(nnet_output, hlg, segments[row : row + 1])
            assert torch.equal(path.arcs.values(), batched[row].arcs.values())
            acoustic_scores = nnet_output[row, torch.arange(length), path.labels[:-1].long()]
            assert torch.allclose(path.scores[:-1], path.lm_scores[:-1] + acoustic_scores)


def test_restoring_pruned_tokens_lowers_wer_of_long_recording(lang, utterances):
    emissions, references = (part[:40] for part in utterances("wav2vec2", "dev-other"))
    [(nnet_output, segments)] = make_batches([emissions[0], np.concatenate(emissions)], 2)
    (hlg, words), aggressive_pruning = (
        load_hlg(lang("wav2vec2")),
        {"top_n": 2, "relative_threshold": 0.5},
    )

    def compute_wer(paths):
        path = paths[1]
        acoustic_scores = nnet_output[
            1, torch.arange(nnet_output.shape[1]), path.labels[:-1].long()
        ]
        assert torch.allclose(path.scores[:-1], path.lm_scores[:-1] + acoustic_scores)
        return count_errors([" ".join(references)], get_texts(paths, words)[1:]).percent

    max_wer = compute_wer(best_path(nnet_output, hlg, segments, **aggressive_pruning))
    assert (
        compute_wer(
            get_shortest_path(
                get_lattice(nnet_output, hlg, segments, *ICEFALL_BEAMS, **aggressive_pruning)
            )
        )
        < max_wer + 0.5
    )
    assert (
        compute_wer(
            best_path(nnet_output, hlg, segments, strict_pruning=True, **aggressive_pruning)
        )
        > max_wer
    )


def test_short_lattices_are_arc_sorted_and_top_sorted(lang, utterances):
    hlg, _ = load_hlg(lang("wav2vec2"))
    frames = np.concatenate(utterances("wav2vec2", "dev-other")[0])
    required = k2.fsa_properties.ARC_SORTED | k2.fsa_properties.TOPSORTED_AND_ACYCLIC
    for nnet_output, segments in make_batches(np.array_split(frames, 700), 16):
        assert (
            get_lattice(nnet_output, hlg, segments, 14, 1, 0, 10_000).properties & required
            == required
        )


@pytest.mark.parametrize("search_beam", [20, None])
def test_best_path_recovers_after_out_of_vocabulary_word(lang, utterances, search_beam):
    """Every hypothesis in the beam enters the word ZODANGA, where the speaker says "zodiac"."""
    hlg, words = load_hlg(lang("parakeet"))
    [(nnet_output, segments)] = make_batches(utterances("parakeet", "dev-other")[0][2:3], 1, 1024)
    [text] = get_texts(best_path(nnet_output, hlg, segments, search_beam), words)
    assert text.endswith("THE PHASES OF THE MOON")


def test_ctc_topology_gives_greedy_score(utterances):
    [(nnet_output, segments)] = make_batches(utterances("parakeet", "dev-other")[0][:8], 8, 1024)
    topology = k2.ctc_topo(1024)
    greedy = [
        nnet_output[row, :length].max(-1).values.sum().item()
        for row, _, length in segments.tolist()
    ]
    for actual in (
        best_path(nnet_output, topology, segments),
        get_lattice(nnet_output, topology, segments, *ICEFALL_BEAMS),
    ):
        assert actual.get_tot_scores(True, False).tolist() == pytest.approx(greedy, abs=1e-4)


@pytest.mark.parametrize(("model", "blank"), [("wav2vec2", 0), ("parakeet", 1024)])
def test_decode_command_matches_best_path(lang, data, utterances, tmp_path, model, blank):
    command = [data / model / "dev-other.npz", "--graph", lang(model) / "HLG.pt"]
    command += ["--tokens", data / model / "tokens.txt"] if blank else []
    assert main(["decode", *map(str, command), "--lm-weight=0.5", f"-o{tmp_path / 'out'}"]) == 0
    hlg, words = load_hlg(lang(model))
    [(nnet_output, segments)] = make_batches(utterances(model, "dev-other")[0], 1000, blank)
    expected = get_texts(best_path(nnet_output, hlg, segments, None, max_active_states=None), words)
    assert list(read_references(tmp_path / "out").values()) == expected


@pytest.mark.parametrize("allow_partial", [False, True])
def test_alignment_of_corrupted_transcripts_matches_k2(utterances, allow_partial):
    [(nnet_output, segments)] = make_batches(utterances("parakeet", "dev-other")[0][:16], 16, 1024)
    rng, transcripts = np.random.default_rng(0), ctc_prefix_beam_search(nnet_output, segments[:, 2])
    for tokens in transcripts:
        tokens[rng.integers(len(tokens))] = int(rng.integers(1, 1025))
    graphs = k2.arc_sort(k2.ctc_graph(transcripts))
    expected = get_stock_lattice(nnet_output, graphs, segments, *ICEFALL_BEAMS).get_tot_scores(
        True, False
    )
    actual = best_path(nnet_output, graphs, segments, allow_partial=allow_partial)
    assert torch.allclose(actual.get_tot_scores(True, False), expected, atol=1e-3)
