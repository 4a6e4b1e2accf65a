"""Forced alignment against torchaudio's `forced_align` and `merge_tokens`. Linux only."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import fltop
from benchmarks.common import FRAMES_PER_SECOND, Corpus, load_corpus, print_table
from benchmarks.resources import measure_peak_memory

ROUNDS = 3


def align_with_torchaudio(emissions: np.ndarray, text: str, names: list[str]) -> list[Any]:
    """Return the (start, end) frames of each word of `text`, with a separator after each word."""
    import torch
    from torchaudio.functional import forced_align, merge_tokens

    ids = {name: index for index, name in enumerate(names)}
    targets = torch.tensor([[ids[letter] for letter in "|".join([*text.split(), ""])]])
    path, scores = forced_align(torch.from_numpy(emissions)[None], targets)
    spans, times, offset = merge_tokens(path[0], scores[0].exp()), [], 0
    for word in text.split():
        times.append((spans[offset].start, spans[offset + len(word) - 1].end))
        offset += len(word) + 1
    return times


def join_utterances(corpus: Corpus, seconds: float) -> Corpus:
    """Return one utterance of at least `seconds`, with a line for each of `corpus`, repeated."""
    indices, frame_count = [], 0
    while frame_count < seconds * FRAMES_PER_SECOND:
        indices.append(len(indices) % len(corpus.emissions))
        frame_count += len(corpus.emissions[indices[-1]])
    emissions, references = corpus.select_utterances(indices)
    return Corpus([np.concatenate(emissions)], ["\n".join(references)])


def time_alignment(align: Callable[[np.ndarray, str], Any], corpus: Corpus) -> tuple[float, Any]:
    """Return the CPU seconds to align `corpus`, and the results."""
    start = time.process_time()
    results = list(map(align, *corpus, strict=True))
    return time.process_time() - start, results


def time_forced_alignment(data: Path) -> None:
    decoder = fltop.Decoder(data / "wav2vec2/tokens.txt")
    utterances, rows = load_corpus(data, "wav2vec2", "test-other"), []
    align_with_peer = partial(align_with_torchaudio, names=decoder.tokens)
    corpora = {"Utterances": utterances, "Ten minutes": join_utterances(utterances, 600)}
    for name, corpus in corpora.items():
        peer_seconds = seconds = np.inf
        for _ in range(ROUNDS):
            round_seconds, expected = time_alignment(align_with_peer, corpus)
            peer_seconds = min(peer_seconds, round_seconds)
            round_seconds, results = time_alignment(decoder.align_text, corpus)
            seconds = min(seconds, round_seconds)
        actual = [(word.start, word.end) for result in results for word in result.words]
        agreement = (np.concatenate(expected) == actual).all(axis=1).mean()
        speeds = (f"{corpus.to_microseconds_per_frame(s):.2f}" for s in (peer_seconds, seconds))
        rows.append([name, f"{agreement:.2%}", *speeds, f"{peer_seconds / seconds:.1f}x"])
    header = ["Input", "Words with equal times", "torchaudio, µs/frame", "fltop, µs/frame"]
    print_table("Forced alignment", [*header, "Speed-up"], rows)

    clean = join_utterances(utterances, 36_000)
    other_text = join_utterances(load_corpus(data, "wav2vec2", "test-clean"), 36_000).references
    corpora = {
        "test-other": clean,
        "Noisy speech": join_utterances(load_corpus(data, "noisy", "dev-clean"), 36_000),
        "test-other with an unrelated text": clean._replace(references=other_text),
    }
    rows = []
    for name, corpus in corpora.items():
        megabytes, (seconds, _) = measure_peak_memory(time_alignment, decoder.align_text, corpus)
        rows.append([name, f"{seconds:.1f}", f"{megabytes:.0f}"])
    print_table("Aligning ten hours", ["Input", "Seconds", "MB beyond the emissions"], rows)
