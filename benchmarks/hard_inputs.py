"""Every interface against its fastest baseline, on inputs that no default was tuned on."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from torchaudio.models.decoder import ctc_decoder as stock_ctc_decoder

import fltop
from benchmarks.common import (
    FRAMES_PER_SECOND,
    NARROW_OPTIONS,
    PAD_AS_BLANK,
    Corpus,
    get_model_files,
    load_corpus,
    print_table,
    read_token_names,
)
from benchmarks.decoders import (
    FLTOP_WEIGHTS,
    PYCTCDECODE_WEIGHTS,
    build_pyctcdecode_decoder,
    make_decode_beams_case,
    make_decoder_case,
    make_pyctcdecode_case,
    make_torchaudio_case,
    split_into_chunks,
)
from benchmarks.timing import BenchmarkCase, time_interleaved
from fltop.evaluation.wer import count_errors, read_references
from fltop.torchaudio import ctc_decoder, cuda_ctc_decoder
from fltop.transcription.pretrained import PretrainedModel

OFFLINE_BASELINES = "torchaudio", "ctc-beam-decoder"
BASELINES_BY_INTERFACE = {
    "Decoder": OFFLINE_BASELINES,
    "ctc_decoder": OFFLINE_BASELINES,
    "cuda_ctc_decoder": OFFLINE_BASELINES,
    "Open vocabulary": ("ctc-beam-decoder",),
    "Stream": ("decode_step",),
}


def split_into_seconds(corpus: Corpus, separator: int) -> Corpus:
    """Split each utterance at the first word boundary (token `separator`) of each second."""
    segments = []
    for emissions in corpus.emissions:
        is_separator = (emissions.argmax(1) == separator).astype(int)
        word_ends = np.flatnonzero(np.diff(is_separator) < 0) + 1
        is_first_in_second = np.diff(word_ends // FRAMES_PER_SECOND, prepend=0) > 0
        segments += np.split(emissions, word_ends[is_first_in_second])
    return Corpus(segments, corpus.references)


def concatenate_to_one_hour(corpus: Corpus) -> Corpus:
    repeats = -(-3600 * FRAMES_PER_SECOND // corpus.frame_count)
    return Corpus([np.concatenate(corpus.emissions * repeats)], corpus.references * repeats)


def make_noisy_corpus(data: Path) -> Corpus:
    """Run wav2vec2 on a sample of test-clean with white noise at an SNR of 0 dB."""
    model = PretrainedModel()
    rng = np.random.default_rng(0)
    paths = sorted((data / "LibriSpeech/test-clean").rglob("*.flac"))[::6]
    waveforms = (soundfile.read(path)[0] for path in paths)
    references = read_references(data / "text/test-clean.txt")
    return Corpus(
        [model.compute_emissions(rng.normal(waveform, waveform.std())) for waveform in waveforms],
        [references[path.stem] for path in paths],
    )


def make_untrained_corpus(vocab_size: int) -> Corpus:
    """Return 10 utterances of 100 frames with the Gaussian logits of a new output layer."""
    logits = np.random.default_rng(0).normal(0, 0.5, (10, 100, vocab_size))
    logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
    return Corpus(list(logits.astype(np.float32)), [])


def decode_with_torchaudio_stream(decoder: Any, emissions: torch.Tensor) -> Any:
    decoder.decode_begin()
    for chunk in split_into_chunks(emissions):
        decoder.decode_step(chunk)
    decoder.decode_end()
    return decoder.get_final_hypothesis()[0]


def decode_with_fltop_stream(decoder: fltop.Decoder, emissions: np.ndarray) -> str:
    stream = decoder.stream()
    for chunk in split_into_chunks(emissions):
        stream.feed(chunk)
    return stream.finish()[0].text


class DecoderSet:
    """All of wav2vec2's decoders with N=4, at the narrow beam or at one of size `2 * nbest`."""

    def __init__(self, data: Path, nbest: int = 1) -> None:
        files = get_model_files(data, "wav2vec2")
        options = NARROW_OPTIONS | {"nbest": nbest}
        if nbest > 1:
            options |= {"beam_size": 2 * nbest, "beam_threshold": 100}
        self.nbest = nbest
        self.ctc_beam_decoder = build_pyctcdecode_decoder(
            data, "wav2vec2", **PYCTCDECODE_WEIGHTS["wav2vec2"]
        )
        self.torchaudio = stock_ctc_decoder(**files, **PAD_AS_BLANK, **options, beam_size_token=4)
        self.plugin = ctc_decoder(**files, **PAD_AS_BLANK, **options, beam_size_token=4)
        self.decoder = fltop.Decoder(**files, **options, top_n=4)
        self.open_vocabulary = fltop.Decoder(
            files["tokens"], files["lm"], **options | FLTOP_WEIGHTS["wav2vec2"], top_n=4
        )
        # Its beam counts prefixes, each of which is two hypotheses: ending in blank or not.
        options |= {"beam_size": options["beam_size"] // 2, "blank_id": self.plugin.blank}
        self.prefix_search = cuda_ctc_decoder(**files, **options, top_n=4)

    def make_cases(self, corpus: Corpus) -> dict[str, BenchmarkCase]:
        def join_words(best: Any) -> str:
            return " ".join(best.words)

        if self.nbest == 1:
            baseline = make_pyctcdecode_case(self.ctc_beam_decoder, corpus, beam_width=20)
        else:
            # With its default `token_min_logp`, its lists are a third as long.
            beam = {"beam_width": self.nbest, "beam_prune_logp": -100, "token_min_logp": -6.9}
            baseline = make_decode_beams_case(self.ctc_beam_decoder, corpus, **beam)
        tensors = list(map(torch.from_numpy, corpus.emissions))
        return {
            "torchaudio": make_torchaudio_case(self.torchaudio, corpus),
            "ctc-beam-decoder": baseline,
            "decode_step": BenchmarkCase(
                lambda: [decode_with_torchaudio_stream(self.torchaudio, x) for x in tensors],
                join_words,
            ),
            "Decoder": make_decoder_case(self.decoder, corpus),
            "ctc_decoder": make_torchaudio_case(self.plugin, corpus),
            "cuda_ctc_decoder": BenchmarkCase(
                lambda: [self.prefix_search(x[None])[0][0] for x in tensors], join_words
            ),
            "Stream": BenchmarkCase(
                lambda: [decode_with_fltop_stream(self.decoder, x) for x in corpus.emissions], str
            ),
            "Open vocabulary": make_decoder_case(self.open_vocabulary, corpus),
        }

    def measure_row(self, title: str, corpus: Corpus) -> list[str]:
        """Return `title`, the baselines' µs per frame on `corpus`, and fltop's speed-ups."""
        for case in self.make_cases(Corpus([corpus.emissions[0][:50]], [])).values():
            case.decode_corpus()  # Warm-up.
        timings = time_interleaved(self.make_cases(corpus), seconds_per_case=1.5)

        def format_wer(name: str) -> str:
            if not corpus.references:
                return ""
            # Joined, because segments and references do not correspond one to one.
            hypothesis = " ".join(timings[name].hypotheses)
            return f" ({count_errors([' '.join(corpus.references)], [hypothesis]).percent:.1f})"

        row = [title]
        for name in OFFLINE_BASELINES:
            microseconds = corpus.to_microseconds_per_frame(timings[name].seconds)
            row.append(f"{microseconds:,.1f}{format_wer(name)}")
        for name, baselines in BASELINES_BY_INTERFACE.items():
            baseline_seconds = min(timings[baseline].seconds for baseline in baselines)
            row.append(f"{baseline_seconds / timings[name].seconds:.1f}x{format_wer(name)}")
        return row


def measure_rows(data: Path) -> Iterator[list[str]]:
    corpus = load_corpus(data, "wav2vec2", "test-clean")
    tokens = read_token_names(data, "wav2vec2")
    decoders = DecoderSet(data)
    yield decoders.measure_row("Whole utterances", corpus)
    yield decoders.measure_row("One-second segments", split_into_seconds(corpus, tokens.index("|")))
    yield decoders.measure_row("A one-hour utterance", concatenate_to_one_hour(corpus))
    yield decoders.measure_row("White noise at 0 dB", make_noisy_corpus(data))
    yield decoders.measure_row("An untrained model", make_untrained_corpus(len(tokens)))
    sample = corpus.select_utterances(range(0, len(corpus.emissions), 6))
    yield DecoderSet(data, nbest=100).measure_row("`nbest=100`", sample)


def time_hard_inputs(data: Path) -> None:
    torch.set_num_threads(1)
    header = ["Input", *(f"{name}, µs/frame" for name in OFFLINE_BASELINES)]
    header += BASELINES_BY_INTERFACE
    print_table("Speed-up over the fastest baseline (WER)", header, measure_rows(data))
