"""Check and time the GPU path beside torchaudio's CUCTCDecoder. Needs no network.

Every row of a batch is 16 seconds of real utterances. No 5,000-token model is at hand, so that
case is the 1,025-token one with 3,975 more columns, copied from each frame's unlikely tokens.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.testing

import fltop
from benchmarks import ROOT
from benchmarks.common import join_pieces, load_corpus, print_table, read_token_names, time_call
from fltop.evaluation.wer import count_errors
from fltop.options import PruningRule
from fltop.pruning.cuda import get_buffer_offsets
from fltop.pruning.cuda_kernel import launch_kernel
from fltop.runtime.threads import get_core_count
from fltop.torchaudio import cuda_ctc_decoder

# Vocabulary size -> the model, and its frames in 16 seconds.
MODELS = {32: ("wav2vec2", 800), 1025: ("parakeet", 200), 5000: ("parakeet", 200)}
BATCH_SIZES = (1, 16, 256, 1024)
MIN_CALLS, MAX_CALLS, CELL_SECONDS = 3, 101, 0.3
# torchaudio's first kernel writes 12 bytes per beam entry past its shared memory. Up to a beam of 6
# that falls in padding; beyond, an H100 faults. A beam below fltop's 10 can only favour it.
STOCK_BEAM_SIZE = 6
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Decode = Callable[[torch.Tensor, torch.Tensor], Any]


class Case(NamedTuple):
    token_names: list[str]
    emissions: torch.Tensor  # (1024, T, V); the rows repeat after len(references).
    references: list[str]

    def split_batches(self, batch_size: int) -> list[torch.Tensor]:
        """As few batches as hold every distinct row."""
        return list(self.emissions.split(batch_size)[: -(-len(self.references) // batch_size)])


class Measurement(NamedTuple):
    wer: float
    milliseconds: list[float]  # For each of BATCH_SIZES.


@cache
def load_case(data: Path, vocab_size: int) -> Case:
    model, frame_count = MODELS[vocab_size]
    rows: list[tuple[np.ndarray, str]] = []
    utterances = zip(*load_corpus(data, model, "test-other"), strict=True)
    for emissions, text in sorted(utterances, key=lambda pair: -len(pair[0])):
        for index, (row, row_text) in enumerate(rows):  # First-fit packing.
            if len(row) + len(emissions) <= frame_count:
                rows[index] = np.concatenate([row, emissions]), f"{row_text} {text}"
                break
        else:
            rows += [(emissions, text)] * (len(emissions) <= frame_count)
    padded = [np.pad(row, ((0, frame_count - len(row)), (0, 0)), "edge") for row, _ in rows]
    batch, names = torch.from_numpy(np.stack(padded)).to(DEVICE), read_token_names(data, model)
    shift = len(names) - names.index("<pad>")  # torchaudio requires blank first.
    batch, names = batch.roll(shift, -1), names[-shift:] + names[:-shift]
    if extra_count := vocab_size - len(names):
        unlikely = batch.sort(-1).values[..., :512].repeat(1, 1, 8)[..., :extra_count]
        batch = torch.cat([batch, unlikely], -1).log_softmax(-1)
        names += [f"<{index}>" for index in range(extra_count)]
    return Case(names, batch[torch.arange(max(BATCH_SIZES)) % len(rows)], [t for _, t in rows])


def time_median(function: Callable[[Any], Any], inputs: list[Any]) -> float:
    """The median milliseconds of a call, over whole rounds of `inputs`, after one to warm up."""
    function(inputs[0])
    seconds: list[float] = []
    while len(seconds) < MIN_CALLS or (len(seconds) < MAX_CALLS and sum(seconds) < CELL_SECONDS):
        seconds += [time_call(partial(function, value))[0] for value in inputs]
    return 1e3 * statistics.median(seconds)


def get_best_tokens(hypotheses: list[Any]) -> list[int]:
    return list(map(int, hypotheses[0].tokens))


def measure_decoder(
    case: Case, decode: Decode, get_tokens: Callable[[Any], list[int]] = get_best_tokens
) -> Measurement:
    """Time `decode(batch, lengths)` from the tensor to Python results."""
    frame_count, row_count = case.emissions.shape[1], len(case.references)
    lengths = torch.full((max(BATCH_SIZES),), frame_count, dtype=torch.int32, device=DEVICE)
    results = decode(case.emissions[:row_count], lengths[:row_count])
    texts = [join_pieces(case.token_names[token] for token in get_tokens(r)) for r in results]
    milliseconds = [
        time_median(lambda batch, n=lengths[:size]: decode(batch, n), case.split_batches(size))
        for size in BATCH_SIZES
    ]
    return Measurement(count_errors(case.references, texts).percent, milliseconds)


def decode_greedily(batch: torch.Tensor, _: torch.Tensor) -> list[list[int]]:
    best = batch.argmax(-1).cpu().numpy()
    is_emitted = (np.diff(best, prepend=0) != 0) & (best != 0)
    return [row[mask].tolist() for row, mask in zip(best, is_emitted, strict=True)]


def measure_stock(data: Path, vocab_size: int) -> Measurement:
    from torchaudio.models.decoder import cuda_ctc_decoder as stock_decoder

    case = load_case(data, vocab_size)
    return measure_decoder(case, stock_decoder(case.token_names, beam_size=STOCK_BEAM_SIZE))


def measure_in_subprocess(measure: Callable[..., Measurement], *arguments: Any) -> Measurement:
    """A CUDA fault ends its process, so a peer runs in a separate one. A failure gives NaN."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(measure, *arguments).result()
    except Exception as error:
        print(f"{measure.__name__}{arguments} failed: {error!r}")
        return Measurement(np.nan, [np.nan] * len(BATCH_SIZES))


def measure_decoders(data: Path, vocab_size: int) -> dict[str, Measurement]:
    case = load_case(data, vocab_size)
    lexicon = data / MODELS[vocab_size][0] / "lexicon.txt"
    with_words = fltop.Decoder(case.token_names, data / "lm/3gram-pruned.arpa.gz", lexicon)
    return {
        "torchaudio": measure_in_subprocess(measure_stock, data, vocab_size),
        "fltop": measure_decoder(case, cuda_ctc_decoder(case.token_names)),
        "fltop, 1 thread": measure_decoder(case, cuda_ctc_decoder(case.token_names, threads=1)),
        "fltop, lexicon and LM": measure_decoder(case, with_words.decode_batch),
        "argmax": measure_decoder(case, decode_greedily, list),
    }


def print_decoder_table(results: dict[int, dict[str, Measurement]]) -> None:
    rows = [
        [vocab_size, name, f"{wer:.2f}", *(f"{float(f'{value:.3g}'):,g}" for value in milliseconds)]
        for vocab_size, measurements in results.items()
        for name, (wer, milliseconds) in measurements.items()
    ]
    header = ["Tokens", "Decoder", "WER", *(f"Batch of {size:,}" for size in BATCH_SIZES)]
    print_table("Milliseconds from a tensor to Python results", header, rows)


def measure_bandwidth(function: Callable[[], Any], byte_count: int) -> float:
    """Bytes per second."""
    return 1e3 * byte_count / triton.testing.do_bench(function, rep=20, return_mode="median")


def measure_kernel_bandwidth(emissions: torch.Tensor) -> float:
    rule, frame_count = PruningRule(), emissions.shape[0] * emissions.shape[1]
    top_n = rule.get_max_survivors(emissions.shape[-1])
    offsets = get_buffer_offsets(len(emissions), frame_count)
    arguments = emissions, None, 0, top_n, rule.log_threshold, offsets, frame_count * top_n
    return measure_bandwidth(partial(launch_kernel, *arguments), emissions.nbytes)


def print_bandwidth_table(data: Path) -> None:
    source = torch.rand(1 << 28, device="cuda")
    copy_rate = measure_bandwidth(
        partial(torch.empty_like(source).copy_, source), 2 * source.nbytes
    )
    batches = {vocab_size: load_case(data, vocab_size).emissions for vocab_size in MODELS}
    batches[50_000] = torch.nn.functional.pad(batches[5000][:64], (0, 45_000), value=-30.0)
    dtypes = torch.float32, torch.float16, torch.bfloat16
    rows = []
    for vocab_size, batch in batches.items():
        rates = [measure_kernel_bandwidth(batch.to(dtype)) for dtype in dtypes]
        cells = [f"{rate / 1e9:,.0f} ({rate / copy_rate:.0%})" for rate in rates]
        rows.append([f"{vocab_size:,}", f"{batch.shape[0] * batch.shape[1]:,}", *cells])
    title = f"The kernel in GB/s, and as a share of a device copy's {copy_rate / 1e9:,.0f} GB/s"
    print_table(title, ["Tokens", "Frames", *map(str, dtypes)], rows)


def print_host_table(data: Path) -> None:
    """Time what follows the kernel and the copy. This needs no GPU."""
    rows = []
    for vocab_size in 32, 1025:
        case = load_case(data, vocab_size)
        decoder = cuda_ctc_decoder(case.token_names)
        engine, batch = decoder._engine, case.emissions[:256]
        for threads in sorted({1, min(4, get_core_count()), get_core_count()}):
            decode = partial(
                engine.decode_validated_batch, threads=threads, build=decoder._build_results
            )
            milliseconds = time_median(decode, [engine.prune_batch(batch)])
            rows.append([f"{vocab_size:,}", threads, f"{milliseconds:.2f}"])
    title = "Milliseconds from the pruned frames of 256 utterances to Python results"
    print_table(title, ["Tokens", "Threads", "Milliseconds"], rows)


def time_gpu_decoding(data: Path) -> None:
    print_host_table(data)
    if DEVICE == "cpu":
        print("\nNo CUDA device is available, so the other tables are omitted.")
        return
    print(
        f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"
    )
    print_decoder_table({vocab_size: measure_decoders(data, vocab_size) for vocab_size in MODELS})
    print_bandwidth_table(data)


def run_gpu_checks(data: Path) -> None:
    """Run all GPU checks concurrently, then the benchmark. Exit with status 1 if a check failed."""
    if DEVICE == "cpu":
        sys.exit("gpu-checks needs a CUDA device, and none is available")
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
    marked = [*pytest, "-m", "gpu"]
    run_command = partial(
        subprocess.run,
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    with tempfile.TemporaryDirectory() as work_directory, ThreadPoolExecutor() as executor:
        recipe = ["./run.sh", "--python", sys.executable, "--work-dir", work_directory]
        commands = {
            "The Triton kernel": [*pytest, "tests/pruning/test_cuda.py", "-k", "not torch"],
            "Pruning with torch": [*pytest, "tests/pruning/test_cuda.py", "-k", "torch"],
            "Decoders and `fltop transcribe`": [*marked, "tests/test_cuda_tensors.py"],
            "Plugins": [*marked, "tests/torchaudio", "tests/pruning/test_k2_input.py"],
            "The manual's examples": [*marked, "tests/test_docs.py"],
            "The demo recipe": [*recipe, "--decoding-method", "greedy cuctc"],
        }
        results = dict(zip(commands, executor.map(run_command, commands.values()), strict=True))
    for name, result in results.items():
        lines = result.stdout.splitlines()[-60 if result.returncode else -8 :]
        print(f"\n### {name}: {'FAILED' if result.returncode else 'passed'}\n", *lines, sep="\n")
    time_gpu_decoding(data)
    sys.exit(any(result.returncode for result in results.values()))
