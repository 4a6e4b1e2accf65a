"""Data loading and table output for all benchmarks. The k2 environment imports this too."""

import importlib
import itertools
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fltop.evaluation.wer import count_errors, read_references

PAPER_OPTIONS = {"beam_size": 1000, "beam_threshold": 25, "lm_weight": 1.0, "word_score": 0.95}
PAPER_PRUNING = {"top_n": 4, "relative_threshold": 0.007}
NARROW_OPTIONS = PAPER_OPTIONS | {"beam_size": 20, "beam_threshold": 12}
PAD_AS_BLANK = {"blank_token": "<pad>"}  # `ctc_decoder` does not detect the blank token.
FRAMES_PER_SECOND = 50  # wav2vec2's frame rate.


class Corpus(NamedTuple):
    """The (T, V) emissions of some utterances, and their reference transcripts."""

    emissions: list[np.ndarray]
    references: list[str]

    @property
    def frame_count(self) -> int:
        return sum(map(len, self.emissions))

    def compute_wer(self, hypotheses: Iterable[str]) -> float:
        """Return the WER of `hypotheses` in percent."""
        return count_errors(self.references, hypotheses).percent

    def select_utterances(self, indices: Sequence[int]) -> "Corpus":
        return Corpus([self.emissions[i] for i in indices], [self.references[i] for i in indices])

    def to_microseconds_per_frame(self, seconds: float) -> float:
        return 1e6 * seconds / self.frame_count


def load_corpus(data: Path, model: str, *subsets: str) -> Corpus:
    """Load the float32 emissions of `model` for LibriSpeech's `subsets` from directory `data`."""
    corpus = Corpus([], [])
    for subset in subsets:
        references = read_references(data / "text" / f"{subset}.txt")
        with np.load(data / model / f"{subset}.npz") as archive:
            corpus.emissions.extend(archive[key].astype(np.float32) for key in archive)
            corpus.references.extend(references[key] for key in archive)
    return corpus


def get_model_files(data: Path, model: str, use_lexicon: bool = True) -> dict[str, Any]:
    """Return the paths of `model`'s tokens and lexicon and of the 4-gram, as decoder arguments."""
    return {
        "tokens": str(data / model / "tokens.txt"),
        "lm": str(data / "lm/4gram.arpa.gz"),
        "lexicon": str(data / model / "lexicon.txt") if use_lexicon else None,
    }


def read_token_names(data: Path, model: str) -> list[str]:
    return (data / model / "tokens.txt").read_text(encoding="utf-8").split()


def read_words_of_subset(data: Path, subset: str) -> list[str]:
    """Return all running words in the transcripts of LibriSpeech's `subset`."""
    return " ".join(read_references(data / "text" / f"{subset}.txt").values()).split()


def join_pieces(pieces: Iterable[str]) -> str:
    return "".join(pieces).replace("|", " ").replace("\N{LOWER ONE EIGHTH BLOCK}", " ")


def pin_to_one_core() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # k2 prunes on a second thread.
    importlib.import_module("torch").set_num_threads(1)


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the wall-clock seconds that `function()` takes, and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table. Each of `rows` is printed as soon as it is produced."""
    print(f"\n### {title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
