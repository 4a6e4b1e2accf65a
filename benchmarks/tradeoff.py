"""The plot of WER against decoding time, for fltop and every baseline at four beams."""

import json
import subprocess
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from torchaudio.models.decoder import ctc_decoder as stock_ctc_decoder

import fltop
from benchmarks import ROOT, get_k2_python
from benchmarks.common import PAD_AS_BLANK, PAPER_OPTIONS, get_model_files, load_corpus, print_table
from benchmarks.decoders import (
    PYCTCDECODE_WEIGHTS,
    build_pyctcdecode_decoder,
    build_tuned_decoder,
    make_decoder_case,
    make_pyctcdecode_case,
    make_torchaudio_case,
)
from benchmarks.timing import time_interleaved

THRESHOLD_BY_BEAM_SIZE = {3: 8, 5: 10, 20: 12, 100: 25}
LINE_STYLES = {
    "fltop, lexicon": "C3o-",
    "fltop, open vocabulary": "C3s--",
    "fltop, k2's graph": "C3^:",
    "torchaudio, lexicon, top 4": "C0o-",
    "ctc-beam-decoder, open vocabulary": "C2s--",
    "pyctcdecode, open vocabulary": "C1s--",
    "k2, pruned-trigram graph": "C4^:",
}

type Curves = dict[str, list[tuple[float, float]]]  # (µs per frame, WER) points, by decoder.


def measure_curves(data: Path) -> Curves:
    corpus = load_corpus(data, "wav2vec2", "test-other")
    options = get_model_files(data, "wav2vec2") | PAPER_OPTIONS
    with_lexicon = fltop.Decoder(**options)
    open_vocabulary = build_tuned_decoder(data, "wav2vec2")
    ctc_beam_decoder, pyctcdecode = (
        build_pyctcdecode_decoder(data, "wav2vec2", package, **PYCTCDECODE_WEIGHTS["wav2vec2"])
        for package in ("ctc_beam_decoder", "pyctcdecode")
    )
    curves: Curves = {name: [] for name in LINE_STYLES}
    for beam_size, beam_threshold in THRESHOLD_BY_BEAM_SIZE.items():
        beam = {"beam_size": beam_size, "beam_threshold": beam_threshold}
        torchaudio = stock_ctc_decoder(**options | beam, **PAD_AS_BLANK, beam_size_token=4)
        cases = {
            "fltop, lexicon": make_decoder_case(with_lexicon.with_options(**beam), corpus),
            "fltop, open vocabulary": make_decoder_case(
                open_vocabulary.with_options(**beam), corpus
            ),
            "torchaudio, lexicon, top 4": make_torchaudio_case(torchaudio, corpus),
            "ctc-beam-decoder, open vocabulary": make_pyctcdecode_case(
                ctc_beam_decoder, corpus, beam_width=beam_size
            ),
            "pyctcdecode, open vocabulary": make_pyctcdecode_case(
                pyctcdecode, corpus, beam_width=beam_size
            ),
        }
        for name, (seconds, hypotheses) in time_interleaved(cases, seconds_per_case=1).items():
            point = corpus.to_microseconds_per_frame(seconds), corpus.compute_wer(hypotheses)
            curves[name].append(point)
    command = [get_k2_python(), "-m", "benchmarks", "k2-curves", "--data", data]
    k2_curve, fltop_curve = json.loads(subprocess.check_output(command, cwd=ROOT))
    return curves | {"k2, pruned-trigram graph": k2_curve, "fltop, k2's graph": fltop_curve}


def draw_curves(curves: Curves) -> Figure:
    figure = Figure(figsize=(9.5, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.semilogx(*zip(*points, strict=True), LINE_STYLES[name], label=name)
    axes.set(xlabel="µs per frame, on one core", ylabel="WER, %")
    axes.set_title("wav2vec2 on LibriSpeech test-other, at four beams")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def plot_tradeoff(data: Path) -> None:
    curves = measure_curves(data)
    rows = [
        [name, *(f"{microseconds:.2f} ({wer:.2f})" for microseconds, wer in points)]
        for name, points in curves.items()
    ]
    print_table("µs/frame (WER)", ["Decoder", "Narrowest", "", "", "Widest"], rows)
    draw_curves(curves).savefig(ROOT / "docs/peers.png", dpi=90)
