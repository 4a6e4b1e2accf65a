"""fltop.k2 against stock k2, on one core. The first run builds the graphs in build/langs."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

import k2
from benchmarks.common import (
    PAPER_PRUNING,
    Corpus,
    load_corpus,
    pin_to_one_core,
    print_table,
    read_token_names,
    time_call,
)
from benchmarks.k2_utils import (
    ICEFALL_BEAMS,
    Batch,
    get_shortest_path,
    get_stock_lattice,
    get_texts,
    load_hlg,
    load_rescoring_lm,
    make_batches,
    rescore_lattice,
)
from benchmarks.lang_dirs import MODEL_BY_UNITS, build_lang_dir, run_local_script
from fltop.k2 import best_path, freeze_graph, get_lattice

Search = Callable[[torch.Tensor, k2.Fsa, torch.Tensor], k2.Fsa]  # nnet_output, graph, segments

# The narrowest beams that do not raise the WER on the dev sets, in the order of ICEFALL_BEAMS.
TUNED_K2_BEAMS = {"letters": (8, 1, 10, 10_000), "pieces": (16, 1, 0, 10_000)}
TUNED_FLTOP_BEAMS = (14, 1, 0, 10_000)  # Tuned on letters.
CURVE_SEARCH_BEAMS = (6, 8, 14, 20)

BATCH_SIZE = 16
LATTICE_BATCH_SIZE = 8
UNKNOWN_WORD_ID = -2  # Matches no label.


def load_batches(data: Path, units: str, batch_size: int) -> tuple[Corpus, list[Batch]]:
    """Load test-other for the model whose `units` are "letters" or "pieces"."""
    corpus = load_corpus(data, MODEL_BY_UNITS[units], "test-other")
    blank = read_token_names(data, MODEL_BY_UNITS[units]).index("<pad>")
    return corpus, make_batches(corpus.emissions, batch_size, blank)


def make_k2_search(beams: tuple[int, ...]) -> Search:
    return lambda *inputs: get_stock_lattice(*inputs, *beams)


def make_fltop_search(beams: tuple[int, ...], **pruning: Any) -> Search:
    return lambda *inputs: get_lattice(*inputs, *beams, threads=1, **pruning)


def append_shortest_path(lattice_search: Search) -> Search:
    return lambda *inputs: get_shortest_path(lattice_search(*inputs))


LATTICE_SEARCHES = {
    "k2": make_k2_search(ICEFALL_BEAMS),
    "get_lattice, N=4, R=0.007": make_fltop_search(ICEFALL_BEAMS, **PAPER_PRUNING),
    "get_lattice, defaults": make_fltop_search(ICEFALL_BEAMS),
}


def make_best_path_searches(units: str) -> dict[str, Search]:
    lattice_searches = LATTICE_SEARCHES | {
        "k2, tuned beams": make_k2_search(TUNED_K2_BEAMS[units]),
        "get_lattice, N=4, R=0.007, tuned beams": make_fltop_search(
            TUNED_FLTOP_BEAMS, **PAPER_PRUNING
        ),
    }
    return {
        **{name: append_shortest_path(search) for name, search in lattice_searches.items()},
        "best_path, N=4, R=0.007": partial(best_path, threads=1, **PAPER_PRUNING),
        "best_path, defaults": partial(best_path, threads=1),
        "best_path, N=4, R=0.007, tuned beam": partial(
            best_path, search_beam=TUNED_FLTOP_BEAMS[0], threads=1, **PAPER_PRUNING
        ),
    }


def time_letters(data: Path) -> None:
    time_hlg(data, "letters", round_count=3)


def time_word_pieces(data: Path) -> None:
    time_hlg(data, "pieces", round_count=1)


def time_hlg(data: Path, units: str, round_count: int) -> None:
    """Time every search on the HLG of `units`, with the best of `round_count` runs per batch."""
    corpus, batches = load_batches(data, units, BATCH_SIZE)
    graph, word_table = load_hlg(build_lang_dir(data, units))
    freeze_graph(graph)
    pin_to_one_core()
    searches = make_best_path_searches(units)
    nnet_output, segments = batches[0]
    for search in searches.values():
        search(nnet_output, graph, segments[:1])  # Warm-up.

    # Interleaved per batch, so that drift in the machine's speed affects all searches equally.
    durations = {name: np.empty((round_count, len(batches))) for name in searches}
    hypotheses: dict[str, list[str]] = {name: [] for name in searches}
    for round_index, batch_index in np.ndindex(round_count, len(batches)):
        nnet_output, segments = batches[batch_index]
        for name, search in searches.items():
            seconds, paths = time_call(partial(search, nnet_output, graph, segments))
            durations[name][round_index, batch_index] = seconds
            if round_index == 0:
                hypotheses[name] += get_texts(paths, word_table)

    total_seconds = {name: durations[name].min(axis=0).sum() for name in searches}
    rows = [
        [
            name,
            f"{corpus.compute_wer(hypotheses[name]):.2f}",
            hypotheses[name].count(""),
            f"{corpus.to_microseconds_per_frame(seconds):.2f}",
            f"{total_seconds['k2'] / seconds:.1f}x",
        ]
        for name, seconds in total_seconds.items()
    ]
    title = f"{units}: {corpus.frame_count:,} frames, {graph.num_arcs:,} arcs"
    print_table(title, ["Decoder", "WER", "Empty results", "µs/frame", "Speed-up"], rows)


def compare_lattices(data: Path) -> None:
    pin_to_one_core()
    for units in MODEL_BY_UNITS:
        measure_lattice_quality(data, units)


def measure_lattice_quality(data: Path, units: str) -> None:
    corpus, batches = load_batches(data, units, LATTICE_BATCH_SIZE)
    lang_dir = build_lang_dir(data, units)
    graph, word_table = load_hlg(lang_dir)
    grammar_path = lang_dir / "G_4_gram.fst.txt"
    if not grammar_path.exists():
        run_local_script("prepare_g.py", lang_dir, data / "lm/4gram.arpa.gz", grammar_path)
    grammar = load_rescoring_lm(grammar_path)
    word_ids = {word: word_id for word_id, word in word_table.items()}
    references = [
        np.array([word_ids.get(word, UNKNOWN_WORD_ID) for word in reference.split()])
        for reference in corpus.references
    ]
    rows = []
    for name, search in LATTICE_SEARCHES.items():
        first_pass: list[str] = []
        second_pass: list[str] = []
        arc_count = oracle_errors = 0
        for nnet_output, segments in batches:
            lattices = search(nnet_output, graph, segments)
            for index in range(len(segments)):  # k2.connect is slow on a batch.
                lattice = k2.create_fsa_vec([lattices[index]])
                oracle_errors += count_oracle_errors(lattice, references[len(first_pass)])
                arc_count += lattice.num_arcs
                first_pass += get_texts(get_shortest_path(lattice), word_table)
                second_pass += get_texts(rescore_lattice(lattice, grammar), word_table)
        oracle_wer = 100 * oracle_errors / sum(map(len, references))
        wers = corpus.compute_wer(first_pass), corpus.compute_wer(second_pass), oracle_wer
        density = arc_count / corpus.frame_count
        rows.append([name, f"{density:.1f}", *(f"{wer:.2f}" for wer in wers)])
    print_table(units, ["Lattice", "Arcs/frame", "WER", "Rescored WER", "Oracle WER"], rows)


def count_oracle_errors(lattice: k2.Fsa, reference: np.ndarray) -> int:
    """Return the minimum edit distance from the word ids `reference` to a path of `lattice`."""
    words = lattice.aux_labels.remove_values_leq(0)
    arcs, row_splits = lattice.arcs.values().numpy(), words.shape.row_splits(1).numpy()
    return _compute_min_edit_distance(arcs, row_splits, words.values.numpy(), reference)


@numba.njit
def _compute_min_edit_distance(
    arcs: np.ndarray, row_splits: np.ndarray, words: np.ndarray, reference: np.ndarray
) -> int:
    """`arcs` are top-sorted, and arc i outputs `words[row_splits[i] : row_splits[i + 1]]`."""
    # distances[state, n] is the minimum over paths to `state`, against reference[:n].
    distances = np.full((arcs[:, 1].max() + 1, len(reference) + 1), 1 << 20)
    distances[0] = np.arange(len(reference) + 1)
    for arc_index, (source, target, _, _) in enumerate(arcs):
        row = distances[source]
        for word in words[row_splits[arc_index] : row_splits[arc_index + 1]]:
            previous_row, row = row, row + 1
            for position in range(len(reference)):
                substitution = previous_row[position] + (word != reference[position])
                row[position + 1] = min(row[position + 1], row[position] + 1, substitution)
        distances[target] = np.minimum(distances[target], row)
    return distances[-1, -1]


def print_curves(data: Path) -> None:
    """Print the (µs per frame, WER) points of k2 and of `best_path`, as two lists in JSON."""
    pin_to_one_core()
    corpus, batches = load_batches(data, "letters", BATCH_SIZE)
    graph, word_table = load_hlg(build_lang_dir(data, "letters"))

    def measure_point(search: Search) -> tuple[float, float]:
        runs = [time_call(partial(search, output, graph, segments)) for output, segments in batches]
        wer = corpus.compute_wer(text for _, paths in runs for text in get_texts(paths, word_table))
        return corpus.to_microseconds_per_frame(sum(seconds for seconds, _ in runs)), wer

    best_path(batches[0][0], graph, batches[0][1])  # Warm-up.
    k2_curve, fltop_curve = [], []
    for beam in CURVE_SEARCH_BEAMS:
        k2_curve.append(measure_point(append_shortest_path(make_k2_search((beam, 1, 10, 10_000)))))
        fltop_curve.append(measure_point(partial(best_path, search_beam=beam, threads=1)))
    print(json.dumps([k2_curve, fltop_curve]))
