"""Speed and WER of the CTC search, against torchaudio, ctc-beam-decoder and pyctcdecode."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchaudio.models.decoder import ctc_decoder as stock_ctc_decoder

import fltop
from benchmarks.accuracy_regression import UNPRUNED
from benchmarks.common import (
    NARROW_OPTIONS,
    PAD_AS_BLANK,
    PAPER_OPTIONS,
    Corpus,
    get_model_files,
    join_pieces,
    load_corpus,
    print_table,
    read_token_names,
    time_call,
)
from benchmarks.decoders import (
    PYCTCDECODE_ALTERNATIVE_WEIGHTS,
    PYCTCDECODE_WEIGHTS,
    build_pyctcdecode_decoder,
    build_tuned_decoder,
    make_batch_case,
    make_decode_beams_case,
    make_decoder_case,
    make_pyctcdecode_case,
    make_torchaudio_case,
    split_into_chunks,
)
from benchmarks.timing import BenchmarkCase, run_benchmark
from fltop.torchaudio import ctc_decoder

STREAM_ROUNDS = 3


def make_plugin_cases(corpus: Corpus, **options: Any) -> dict[str, BenchmarkCase]:
    """Return the cases of fltop's single-threaded `ctc_decoder(**options)`."""
    decoder = ctc_decoder(**options, threads=1)
    return {
        "fltop `ctc_decoder`, one call per utterance": make_torchaudio_case(decoder, corpus),
        "fltop `ctc_decoder`, one padded batch": make_torchaudio_case(decoder, corpus, True),
    }


def time_paper_setting(data: Path) -> None:
    corpus = load_corpus(data, "wav2vec2", "test-other")
    options = get_model_files(data, "wav2vec2") | PAD_AS_BLANK | PAPER_OPTIONS
    cases = {
        "torchaudio, all tokens": make_torchaudio_case(stock_ctc_decoder(**options), corpus),
        **make_plugin_cases(corpus, **options, beam_size_token=4, relative_threshold=0.007),
    }
    run_benchmark("The paper's setting", corpus, cases)


def time_narrow_beam(data: Path) -> None:
    corpus = load_corpus(data, "wav2vec2", "test-other")
    options = get_model_files(data, "wav2vec2") | PAD_AS_BLANK | NARROW_OPTIONS
    options["beam_size_token"] = 4
    baseline = build_pyctcdecode_decoder(data, "wav2vec2", **PYCTCDECODE_ALTERNATIVE_WEIGHTS)
    cases = {
        "torchaudio, top 4": make_torchaudio_case(stock_ctc_decoder(**options), corpus),
        "ctc-beam-decoder": make_pyctcdecode_case(baseline, corpus, beam_width=20),
        **make_plugin_cases(corpus, **options, relative_threshold=0.001),
    }
    run_benchmark("A narrow beam", corpus, cases)


def time_word_pieces(data: Path) -> None:
    corpus = load_corpus(data, "parakeet", "test-other")
    tokens = read_token_names(data, "parakeet")
    options = {"lexicon": None, "tokens": tokens, "blank_token": "<pad>", "sil_token": "<pad>"}
    options |= {"beam_size": 10, "beam_size_token": 4}

    def collapse_path(path: np.ndarray) -> str:
        pieces = (tokens[token] for token in torch.tensor(path).unique_consecutive())
        return join_pieces(piece for piece in pieces if piece != "<pad>")

    cases = {
        "torchaudio, top 4": make_torchaudio_case(stock_ctc_decoder(**options), corpus),
        "fltop `Decoder`, N=8": make_decoder_case(fltop.Decoder(tokens, beam_size=10), corpus),
        **make_plugin_cases(corpus, **options),
        "NumPy's `argmax` alone": BenchmarkCase(
            lambda: [emissions.argmax(1) for emissions in corpus.emissions], collapse_path
        ),
    }
    run_benchmark("Word pieces", corpus, cases)


def time_weak_model(data: Path) -> None:
    corpus = load_corpus(data, "weak", "dev-clean")
    options = get_model_files(data, "weak") | {"lm_weight": 2.5, "word_score": 1.5}
    wide_beam = {"beam_size": 1000, "beam_size_token": 16, "beam_threshold": 20}
    baseline = stock_ctc_decoder(**options, **wide_beam, blank_token="<blk>", sil_token="<blk>")
    cases = {
        "torchaudio, beam 1000, top 16, threshold 20": make_torchaudio_case(baseline, corpus),
        "fltop `Decoder`, defaults": make_decoder_case(fltop.Decoder(**options), corpus),
    }
    run_benchmark("A weak model", corpus, cases)


def time_noisy_speech(data: Path) -> None:
    options = get_model_files(data, "wav2vec2") | {"lm_weight": 2, "word_score": 1}
    decoder, corpus = fltop.Decoder(**options), load_corpus(data, "noisy", "dev-clean")
    unpruned = decoder.with_options(**UNPRUNED)
    wide_beam = {"beam_size": 500, "beam_size_token": 12, "beam_threshold": 20}
    baseline = stock_ctc_decoder(**options, **wide_beam, **PAD_AS_BLANK)
    cases = {
        "torchaudio, beam 500, top 12, threshold 20": make_torchaudio_case(baseline, corpus),
        "fltop `Decoder`, defaults": make_decoder_case(decoder, corpus),
        "fltop `Decoder`, unpruned": make_decoder_case(unpruned, corpus),
    }
    run_benchmark("Noisy speech", corpus, cases)


def time_open_vocabulary(data: Path) -> None:
    for model in "wav2vec2", "parakeet":
        corpus = load_corpus(data, model, "test-other")
        baseline = build_pyctcdecode_decoder(data, model, **PYCTCDECODE_WEIGHTS[model])
        alternative = build_pyctcdecode_decoder(data, model, **PYCTCDECODE_ALTERNATIVE_WEIGHTS)
        tuned = build_tuned_decoder(data, model)
        default = tuned.with_options(beam_size=None, beam_threshold=None, lm_weight=1, word_score=0)
        without_lm = fltop.Decoder(data / model / "tokens.txt")
        cases = {
            "ctc-beam-decoder, tuned": make_pyctcdecode_case(baseline, corpus, beam_width=20),
            "ctc-beam-decoder, beam 5": make_pyctcdecode_case(baseline, corpus, beam_width=5),
            "ctc-beam-decoder, alpha 0.4": make_pyctcdecode_case(
                alternative, corpus, beam_width=20
            ),
            "fltop, tuned": make_decoder_case(tuned, corpus),
            "fltop, tuned, one batch": make_batch_case(tuned, corpus),
            "fltop, defaults at beam 20": make_decoder_case(
                default.with_options(beam_size=20), corpus
            ),
            "fltop, defaults": make_decoder_case(default, corpus),
            "fltop, no LM": make_decoder_case(without_lm, corpus),
        }
        run_benchmark(model, corpus, cases)


def time_pyctcdecode(data: Path) -> None:
    case_factories = {"decode": make_pyctcdecode_case, "decode_beams": make_decode_beams_case}
    for model in "wav2vec2", "parakeet":
        corpus = load_corpus(data, model, "test-other")
        decoders = {
            package: build_pyctcdecode_decoder(data, model, package, alpha=0.5, beta=1.0)
            for package in ("ctc_beam_decoder", "pyctcdecode", "fltop.pyctcdecode")
        }
        for method, make_case in case_factories.items():
            cases = {package: make_case(decoder, corpus) for package, decoder in decoders.items()}
            run_benchmark(f"{model}, `{method}`", corpus, cases)


def time_chunks(process_chunk: Callable[[Any], Any], emissions: Any) -> list[float]:
    """Return the seconds that `process_chunk` takes on each chunk of `emissions`."""
    return [time_call(partial(process_chunk, chunk))[0] for chunk in split_into_chunks(emissions)]


def time_torchaudio_stream(
    decoder: Any, emissions: np.ndarray, read_words: bool
) -> tuple[list[float], str]:
    """Return the seconds per chunk and the transcript. `read_words` adds partial results."""

    def process_chunk(chunk: torch.Tensor) -> None:
        decoder.decode_step(chunk)
        if read_words:
            decoder.get_final_hypothesis()

    decoder.decode_begin()
    latencies = time_chunks(process_chunk, torch.from_numpy(emissions))
    decoder.decode_end()
    return latencies, " ".join(decoder.get_final_hypothesis()[0].words)


def time_fltop_stream(decoder: fltop.Decoder, emissions: np.ndarray) -> tuple[list[float], str]:
    """Return the seconds per chunk and the transcript."""
    stream = decoder.stream()
    return time_chunks(stream.feed, emissions), stream.finish()[0].text


def time_streaming(data: Path) -> None:
    torch.set_num_threads(1)
    corpus = load_corpus(data, "wav2vec2", "test-other")
    options = get_model_files(data, "wav2vec2") | NARROW_OPTIONS
    baseline = stock_ctc_decoder(**options, **PAD_AS_BLANK, beam_size_token=4)
    cases = {
        "torchaudio `decode_step`": partial(time_torchaudio_stream, baseline, read_words=False),
        "With `get_final_hypothesis`": partial(time_torchaudio_stream, baseline, read_words=True),
        "fltop `feed`": partial(time_fltop_stream, fltop.Decoder(**options, top_n=4)),
    }
    results: dict[str, list[tuple[list[float], str]]] = {name: [] for name in cases}
    for _ in range(STREAM_ROUNDS):
        for name, time_stream in cases.items():
            results[name] += map(time_stream, corpus.emissions)
    rows = []
    for name in cases:
        latencies, hypotheses = zip(*results[name], strict=True)
        wer = corpus.compute_wer(hypotheses[: len(corpus.emissions)])
        percentiles = 1e6 * np.percentile(np.concatenate(latencies), [50, 99])
        rows.append([name, f"{wer:.2f}", *(f"{value:,.0f}" for value in percentiles)])
    print_table("µs per chunk", ["Decoder", "WER", "Median", "99th percentile"], rows)
