"""Interleaved timing of decoders, so that drift in the machine's speed affects them equally."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.common import Corpus, print_table, time_call

MAX_ROUNDS = 15
# The first round may compile, and the median of three rounds excludes it. Only a case that has
# already run for MAX_SECONDS_PER_CASE gets fewer.
MIN_ROUNDS = 3
MAX_SECONDS_PER_CASE = 30


class BenchmarkCase(NamedTuple):
    """One decoder on one corpus."""

    decode_corpus: Callable[[], list[Any]]  # Timed. Returns one result per utterance.
    get_text: Callable[[Any], str]  # Not timed. Converts a result to its transcript.


class Timing(NamedTuple):
    seconds: float
    hypotheses: list[str]


def time_interleaved(
    cases: dict[str, BenchmarkCase], seconds_per_case: float = 4
) -> dict[str, Timing]:
    """Run `cases` round-robin for about `seconds_per_case` each, and return their median times."""
    torch.set_num_threads(1)
    durations: dict[str, list[float]] = {name: [] for name in cases}
    hypotheses = {}
    for round_index in range(MAX_ROUNDS):
        time_limit = MAX_SECONDS_PER_CASE if round_index < MIN_ROUNDS else seconds_per_case
        for name, case in cases.items():
            if sum(durations[name]) < time_limit:
                seconds, results = time_call(case.decode_corpus)
                durations[name].append(seconds)
                hypotheses[name] = list(map(case.get_text, results))
                del results  # Otherwise garbage collections in the next case would traverse them.
    return {name: Timing(statistics.median(durations[name]), hypotheses[name]) for name in cases}


def run_benchmark(
    title: str,
    corpus: Corpus,
    cases: dict[str, BenchmarkCase],
    metrics: dict[str, Callable[[list[str]], float]] | None = None,
) -> None:
    """Time `cases` on `corpus`, and print a table of speed-ups over the first case.

    `metrics` maps a column name to a function of a case's hypotheses. The default is the WER.
    """
    metrics = metrics or {"WER": corpus.compute_wer}
    timings = time_interleaved(cases)
    baseline_seconds = next(iter(timings.values())).seconds
    rows = [
        [
            name,
            *(f"{metric(hypotheses):.2f}" for metric in metrics.values()),
            f"{corpus.to_microseconds_per_frame(seconds):.2f}",
            f"{baseline_seconds / seconds:,.2f}x",
        ]
        for name, (seconds, hypotheses) in timings.items()
    ]
    print_table(title, ["Decoder", *metrics, "µs/frame", "Speed-up"], rows)
