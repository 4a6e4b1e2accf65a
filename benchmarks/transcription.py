"""Transcription from audio with wav2vec2-base-960h: live accuracy, and the command's speed."""

import itertools
import resource
import statistics
import time
from pathlib import Path

import numpy as np
import soundfile
import torch

from benchmarks.common import print_table, time_call
from benchmarks.resources import run_python
from fltop.evaluation.wer import count_errors, read_references
from fltop.transcription import DEFAULT_MODEL, Transcriber

SAMPLE_RATE = 16000
CHUNK_SAMPLES = 1600
LIVE_SECONDS = 200  # The model takes about as long as this on one core.
COMMAND_ROUNDS = 3

PIPELINE_SCRIPT = f"""
import sys, soundfile, transformers
pipe = transformers.pipeline("automatic-speech-recognition", "{DEFAULT_MODEL}", device="cpu")
for path in sys.argv[1:]:
    print(path, pipe(soundfile.read(path, dtype="float32")[0])["text"], sep="\\t")
"""


def list_test_files(data: Path) -> list[Path]:
    return sorted((data / "LibriSpeech/test-other").rglob("*.flac"))


def stream_recording(transcriber: Transcriber, samples: np.ndarray, delays: list[float]) -> str:
    """Return the live transcript, and append the seconds until each word was final to `delays`."""
    stream = transcriber.open_stream(SAMPLE_RATE)
    for start in range(0, len(samples), CHUNK_SAMPLES):
        final, _ = stream.feed(samples[start : start + CHUNK_SAMPLES])
        delays += [stream.duration - word.end for word in final]
    return stream.finish().text


def measure_live_wer(data: Path) -> None:
    torch.set_num_threads(1)
    texts = read_references(data / "text/test-other.txt")
    recordings, references = [], []
    for _, group in itertools.groupby(list_test_files(data), lambda path: path.parent):
        paths = list(group)  # The utterances of one chapter.
        recordings.append(np.concatenate([soundfile.read(path)[0] for path in paths]))
        references.append(" ".join(texts[path.stem] for path in paths))
        if (duration := sum(map(len, recordings)) / SAMPLE_RATE) >= LIVE_SECONDS:
            break
    transcriber = Transcriber(lm=data / "lm/4gram.arpa.gz", device="cpu")
    transcriber.transcribe(recordings[0][:SAMPLE_RATE], SAMPLE_RATE)  # Loads the kernels.
    delays: list[float] = []
    cases = {
        "`transcribe`": lambda samples: transcriber.transcribe(samples, SAMPLE_RATE).text,
        "`open_stream`": lambda samples: stream_recording(transcriber, samples, delays),
    }
    rows = []
    for name, transcribe in cases.items():
        start = time.process_time()
        counts = count_errors(references, list(map(transcribe, recordings)))
        cost = (time.process_time() - start) / duration
        rows.append([name, counts.errors, f"{counts.percent:.2f}", f"{cost:.2f}"])
    word_count = len(" ".join(references).split())
    title = f"{len(recordings)} recordings, {duration:.0f} s, {word_count} words"
    print_table(title, ["Method", "Errors", "WER", "CPU seconds per second of audio"], rows)
    median, high = np.percentile(delays, [50, 95])
    print(f"\nA word is final {median:.1f} s after its end (median; 95th percentile {high:.1f} s).")


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_command(data: Path) -> None:
    paths = list_test_files(data)[::8]
    texts = read_references(data / "text/test-other.txt")
    lm_flag = f"--lm={data / 'lm/4gram.arpa.gz'}"
    commands = {
        "transformers' pipeline, greedy": ["-c", PIPELINE_SCRIPT],
        "`fltop transcribe`, 4-gram": ["-m", "fltop", "transcribe", "--device=cpu", lm_flag],
    }
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
    wers = {}
    for _, (name, command) in itertools.product(range(COMMAND_ROUNDS), commands.items()):
        start = get_child_cpu_seconds()
        seconds, output = time_call(lambda c=command: run_python(*c, *map(str, paths)))
        times[name].append((seconds, get_child_cpu_seconds() - start))
        results = dict(line.split("\t") for line in output.splitlines())
        hypotheses = [results[str(path)] for path in paths]
        wers[name] = count_errors([texts[path.stem] for path in paths], hypotheses).percent
    rows = [
        [name, f"{wers[name]:.2f}"]
        + [f"{statistics.median(column):.1f}" for column in zip(*times[name], strict=True)]
        for name in commands
    ]
    duration = sum(soundfile.info(path).duration for path in paths)
    title = f"{len(paths)} files, {duration:.0f} s, from the start of the process to its exit"
    print_table(title, ["Program", "WER", "Seconds", "CPU seconds"], rows)
