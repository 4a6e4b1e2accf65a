"""Peak memory and start-up time. Linux only.

Each measured process imports this module first, so it imports neither torch nor a model.
"""

import ctypes
import importlib
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import (
    FRAMES_PER_SECOND,
    PAD_AS_BLANK,
    PAPER_OPTIONS,
    get_model_files,
    load_corpus,
    print_table,
    time_call,
)
from fltop.evaluation.wer import count_errors

STOCK_MODULE = "torchaudio.models.decoder"
PLUGIN_MODULE = "fltop.torchaudio"

DECODER_SCRIPT = "import fltop, numpy; fltop.Decoder(['-', 'a']).decode(numpy.zeros((9, 2)) - 0.7)"
PLUGIN_SCRIPT = """
import time, torch
from torchaudio.models.decoder import ctc_decoder
start = time.perf_counter()
from fltop.torchaudio import ctc_decoder
ctc_decoder(None, ['-', '|'])(torch.zeros(1, 9, 2) - 0.7)
print(time.perf_counter() - start)
"""


def call_in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def run_python(*arguments: str, **environment: str) -> str:
    """Run Python with `arguments` and extra `environment` variables; return its output."""
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, text=True, env=os.environ | environment)


def read_status_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure_peak_memory(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    """Return the peak RSS increase in MB during `function(*args)`, and its result."""
    ctypes.CDLL(None).malloc_trim(0)  # Memory freed earlier would be reused and not counted.
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM, the peak RSS.
    initial_megabytes = read_status_megabytes("VmRSS")
    result = function(*args)
    return read_status_megabytes("VmHWM") - initial_megabytes, result


def measure_decoding_memory(module: str, data: Path) -> tuple[float, float]:
    """Decode ten minutes with `module.ctc_decoder`; return the peak RSS increase in MB, and WER."""
    import torch

    options = get_model_files(data, "wav2vec2") | PAD_AS_BLANK | PAPER_OPTIONS
    if module == PLUGIN_MODULE:
        options |= {"beam_size_token": 4, "relative_threshold": 0.007}
    decoder = importlib.import_module(module).ctc_decoder(**options)
    corpus = load_corpus(data, "wav2vec2", "test-other")
    end_frames = np.cumsum(list(map(len, corpus.emissions)))
    corpus = corpus.select_utterances(range(end_frames.searchsorted(600 * FRAMES_PER_SECOND) + 1))
    batch = torch.from_numpy(np.concatenate(corpus.emissions))[None]
    decoder(batch[:, :2])  # Warm-up.

    increase, words = measure_peak_memory(lambda: decoder(batch)[0][0].words)
    return increase, count_errors([" ".join(corpus.references)], [" ".join(words)]).percent


def measure_memory(data: Path) -> None:
    rows = []
    for name, module in ("torchaudio, all tokens", STOCK_MODULE), ("fltop", PLUGIN_MODULE):
        megabytes, wer = call_in_new_process(measure_decoding_memory, module, data)
        rows.append([name, f"{wer:.2f}", f"{megabytes:.1f}"])
    print_table("A ten-minute utterance at the paper's setting", ["Decoder", "WER", "MB"], rows)


def time_loading(module: str, options: dict[str, str]) -> float:
    """Return the seconds that `module.ctc_decoder(**options)` takes, without imports."""
    import torchaudio.models.decoder

    torchaudio.models.decoder.CTCDecoder  # noqa: B018 (triggers the lazy import of flashlight)
    build_decoder = importlib.import_module(module).ctc_decoder
    return time_call(lambda: build_decoder(**options))[0]


def time_cold_decode(*arguments: str) -> float:
    """Return the seconds that `fltop decode` takes on `arguments` with an empty JIT cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        command = "-m", "fltop", "decode", *arguments
        return time_call(lambda: run_python(*command, NUMBA_CACHE_DIR=cache_directory))[0]


def time_start_up(data: Path) -> None:
    files = get_model_files(data, "wav2vec2")
    rows = []
    for lm in "4gram.arpa.gz", "small.probing.bin":
        options = files | PAD_AS_BLANK | {"lm": str(data / "lm" / lm)}
        modules = STOCK_MODULE, PLUGIN_MODULE
        rounds = [
            [call_in_new_process(time_loading, module, options) for module in modules]
            for _ in range(3)
        ]
        cells = (f"{seconds:.2f}" for seconds in np.min(rounds, axis=0))
        rows.append([f"Load the lexicon and {lm}", *cells])

    seconds = min(time_call(lambda: run_python("-c", DECODER_SCRIPT))[0] for _ in range(5))
    rows.append(["Start Python, import and call `fltop.Decoder`", "", f"{seconds:.2f}"])
    seconds = min(float(run_python("-c", PLUGIN_SCRIPT)) for _ in range(3))
    rows.append(["Import and call `ctc_decoder`, after torchaudio", "", f"{seconds:.2f}"])

    lm_flag = f"--lm={data / 'lm/small.arpa'}"
    flags_by_search = {
        "no LM": [],
        "an ARPA file": [lm_flag],
        "an ARPA file and a lexicon": [lm_flag, f"--lexicon={files['lexicon']}"],
    }
    emissions_path = str(data / "wav2vec2/dev-other.npz")
    for search, flags in flags_by_search.items():
        seconds = min(time_cold_decode(emissions_path, *flags) for _ in range(3))
        rows.append([f"`fltop decode` with an empty cache and {search}", "", f"{seconds:.1f}"])
    print_table("Start-up, in seconds", ["Step", "torchaudio", "fltop"], rows)
