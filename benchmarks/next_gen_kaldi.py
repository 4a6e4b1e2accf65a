"""fltop against Kaldi's `FasterDecoder` and icefall's greedy search. Neither table needs k2."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import kaldi_decoder
import kaldifst
import numpy as np
import torch

import fltop
import fltop.kaldi
from benchmarks.common import (
    PAPER_PRUNING,
    Corpus,
    join_pieces,
    load_corpus,
    pin_to_one_core,
    print_table,
    read_token_names,
    time_call,
)
from benchmarks.lang_dirs import build_lang_dir
from fltop.files.graphs import read_word_table
from fltop.icefall import ctc_prefix_beam_search

GRAPH_SCALE = 0.5
ROUND_COUNT = 5
BATCH_SIZE = 16
# (beam, max_active, min_active)
ICEFALL_OPTIONS = (16, 3000, 20)
TUNED_OPTIONS = (12, 3000, 0)  # The fastest that do not raise the WER on the dev sets.
NOISY_OPTIONS = (12, 500, 0)


def compare_best_rounds(
    title: str, corpus: Corpus, cases: dict[str, Callable[[], Iterable[str]]]
) -> None:
    """Print the best interleaved time of `cases`, which return hypotheses, against the first."""
    rounds = [{name: time_call(case) for name, case in cases.items()} for _ in range(ROUND_COUNT)]
    best_seconds = {name: min(runs[name][0] for runs in rounds) for name in cases}
    baseline_seconds = next(iter(best_seconds.values()))
    rows = [
        [
            name,
            f"{corpus.compute_wer(hypotheses):.2f}",
            f"{corpus.to_microseconds_per_frame(best_seconds[name]):.2f}",
            f"{baseline_seconds / best_seconds[name]:.1f}x",
        ]
        for name, (_, hypotheses) in rounds[0].items()
    ]
    print_table(title, ["Decoder", "WER", "µs/frame", "Speed-up"], rows)


def load_scaled_fst(path: Path) -> Any:
    """Load `path` with weights times `GRAPH_SCALE`, as a const FST, on which Kaldi is faster."""
    fst = kaldifst.StdVectorFst.read(str(path))
    for state in range(fst.num_states):
        fst.set_final(state, GRAPH_SCALE * fst.final(state).value)
        for arc in kaldifst.ArcIterator(fst, state):
            arc.weight = kaldifst.TropicalWeight(GRAPH_SCALE * arc.weight.value)
    return kaldifst.StdConstFst(fst)


def time_hlg_fst(data: Path) -> None:
    corpus = load_corpus(data, "wav2vec2", "test-other")
    noisy_corpus = load_corpus(data, "noisy", "dev-clean")
    lang_dir = build_lang_dir(data, "letters", "HLG.fst")
    fst = load_scaled_fst(lang_dir / "HLG.fst")
    word_table = read_word_table(lang_dir / "words.txt")

    def run_faster_decoder(
        module: ModuleType, beams: tuple[int, ...], corpus: Corpus = corpus, **pruning: Any
    ) -> list[str]:
        """Decode as icefall's scripts do, with a new `module.FasterDecoder` per utterance."""
        hypotheses = []
        for emissions in corpus.emissions:
            options = kaldi_decoder.FasterDecoderOptions(*beams)
            decoder = module.FasterDecoder(fst, options, **pruning)
            decoder.decode(module.DecodableCtc(emissions))
            labels = kaldifst.get_linear_symbol_sequence(decoder.get_best_path()[1])[2]
            hypotheses.append(" ".join(map(word_table.__getitem__, labels)))
        return hypotheses

    def make_graph_decoder_case(corpus: Corpus = corpus, **options: Any) -> Callable[[], list[str]]:
        decoder = fltop.GraphDecoder(lang_dir / "HLG.fst", lm_weight=GRAPH_SCALE, **options)
        return lambda: [best.text for [best] in decoder.decode_batch(corpus.emissions, threads=1)]

    cases = {
        "Kaldi, tuned": partial(run_faster_decoder, kaldi_decoder, TUNED_OPTIONS),
        "Kaldi, icefall's options": partial(run_faster_decoder, kaldi_decoder, ICEFALL_OPTIONS),
        "fltop.kaldi, icefall's options": partial(run_faster_decoder, fltop.kaldi, ICEFALL_OPTIONS),
        "fltop.kaldi, N=4, R=0.007, tuned": partial(
            run_faster_decoder, fltop.kaldi, TUNED_OPTIONS, **PAPER_PRUNING
        ),
        "GraphDecoder, defaults": make_graph_decoder_case(),
        "GraphDecoder, N=4, R=0.007, tuned": make_graph_decoder_case(
            beam_threshold=TUNED_OPTIONS[0], **PAPER_PRUNING
        ),
    }
    compare_best_rounds("An HLG.fst of letters", corpus, cases)
    noisy_cases = {
        "Kaldi, tuned": partial(run_faster_decoder, kaldi_decoder, NOISY_OPTIONS, noisy_corpus),
        "GraphDecoder, defaults": make_graph_decoder_case(noisy_corpus),
    }
    compare_best_rounds("The same on noisy speech", noisy_corpus, noisy_cases)


def time_prefix_search(data: Path) -> None:
    tokens = read_token_names(data, "parakeet")
    blank = tokens.index("<pad>")
    corpus = load_corpus(data, "parakeet", "test-other")
    # Sorting by length minimises the padding.
    corpus = corpus.select_utterances(np.argsort(list(map(len, corpus.emissions))).tolist())
    batches = []
    for start in range(0, len(corpus.emissions), BATCH_SIZE):
        tensors = list(map(torch.from_numpy, corpus.emissions[start : start + BATCH_SIZE]))
        padded = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)
        batches.append((padded, torch.tensor(list(map(len, tensors)))))
    pin_to_one_core()

    def run_greedy_search(ctc_output: torch.Tensor, lengths: torch.Tensor) -> list[list[int]]:
        """Run the operations of icefall's `ctc_greedy_search`; icefall is not on PyPI."""
        paths = zip(ctc_output.argmax(-1), lengths, strict=True)
        collapsed = (path[:length].unique_consecutive() for path, length in paths)
        return [path[path != blank].tolist() for path in collapsed]

    def run_nbest_search(ctc_output: torch.Tensor, lengths: torch.Tensor) -> list[list[int]]:
        nbests: Any = ctc_prefix_beam_search(ctc_output, lengths, blank_id=blank, return_nbest=True)
        return [next(iter(nbest)).ys for nbest in nbests]

    def decode_corpus(search: Callable[..., Any]) -> Iterable[str]:
        results = [token_ids for batch in batches for token_ids in search(*batch)]
        # A generator, so that the conversion to text is not timed.
        return (join_pieces(map(tokens.__getitem__, token_ids)).upper() for token_ids in results)

    searches = {
        "icefall's greedy search": run_greedy_search,
        "ctc_prefix_beam_search": partial(ctc_prefix_beam_search, blank_id=blank),
        "With return_nbest=True": run_nbest_search,
    }
    cases = {name: partial(decode_corpus, search) for name, search in searches.items()}
    compare_best_rounds("1,025 pieces, beam 4", corpus, cases)
