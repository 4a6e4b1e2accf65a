"""Δ and Θ at a few unigram sizes. These vocabularies are not nested, so each needs a training."""

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sentencepiece
from sentencepiece import SentencePieceProcessor
from tqdm import tqdm

from fltop.calculus.alignment import CtcLengths
from fltop.calculus.corpus import Corpus
from fltop.calculus.cost import Cost
from fltop.calculus.curve import (
    DEFAULT_MAX_SIZE,
    MIN_NUM_SIZES,
    Curve,
    check_size_range,
    compute_imbalance,
)
from fltop.calculus.trainer import (
    ICEFALL,
    CharacterVocabulary,
    TrainerOptions,
    encode_words,
    list_pieces,
    train_model,
)
from fltop.files.atomic import atomic_write
from fltop.files.text import FilePath
from fltop.runtime.threads import get_core_count

# The search ends when adjacent sizes are within these ratios.
_MAX_RATIO_AT_MINIMUM = 1.3  # The cost is flat there, and the fit interpolates.
_MAX_RATIO_AT_ALIGNMENT_LIMIT = 1.05


def get_default_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fltop" / "unigram"


class _Measurement(NamedTuple):
    model: SentencePieceProcessor
    delta: float
    theta: int
    unalignable: float


class UnigramSweep:
    """Trains and measures the requested unigram sizes, in parallel.

    Args:
        corpus: the counted transcripts, made with `keep_sentences=True`.
        options: sentencepiece's training options.
        cache: a directory that stores every trained model, so that a later sweep resumes.
        jobs: the number of parallel trainings; by default one per core.
        progress: show progress bars.

    Example:
        corpus = Corpus.from_utterances(read_utterances("data/train/text"), keep_sentences=True)
        sweep = UnigramSweep(corpus)
        sweep.measure_sizes([60, 300])
        print(sweep.curve.sizes, sweep.curve.theta)
    """

    def __init__(
        self,
        corpus: Corpus,
        options: TrainerOptions = ICEFALL,
        *,
        cache: FilePath | None = None,
        jobs: int | None = None,
        progress: bool = False,
    ) -> None:
        if jobs is not None and jobs < 1:
            raise ValueError(f"jobs must be at least 1, not {jobs}")
        self._corpus, self._options, self._progress = corpus, options, progress
        self._jobs = jobs or get_core_count()
        self._cache = None if cache is None else _make_cache_directory(cache, corpus, options)
        # The smallest vocabulary is the character model, which saves the slowest training.
        self.characters = CharacterVocabulary(corpus, options)
        self.min_size = len(self.characters.pieces)
        self._measurements = {self.min_size: self._measure_model(self.characters.model)}

    @property
    def curve(self) -> Curve:
        """The measurements so far."""
        sizes = sorted(self._measurements)
        _, *columns = zip(*(self._measurements[size] for size in sizes), strict=True)
        delta, theta, unalignable = map(np.array, columns)
        has_frame_rate = self._corpus.short_utterances is not None
        return Curve(np.array(sizes), delta, theta, unalignable if has_frame_rate else None)

    def get_model(self, size: int) -> SentencePieceProcessor:
        """Return the model of `size` pieces: the measured one, a cached one, or a new one."""
        if size in self._measurements and size != self.min_size:
            return self._measurements[size].model
        for path in self._cache.glob(f"{size}-*.model") if self._cache else ():
            proto = path.read_bytes()
            if path.name == _make_cache_name(size, proto):  # Otherwise the file is corrupt.
                return SentencePieceProcessor(model_proto=proto)
        model = train_model(self._corpus, "unigram", size, self._options)
        if self._cache:
            proto = model.serialized_model_proto()
            with atomic_write(self._cache / _make_cache_name(size, proto)) as temporary_path:
                temporary_path.write_bytes(proto)
        return model

    def search_minimum(self, cost: Cost, max_size: int = DEFAULT_MAX_SIZE) -> None:
        """Measure a geometric grid up to `max_size`, then refine it around the minimum `cost`."""
        check_size_range(self.min_size, max_size)
        # The grid does not depend on the number of jobs, so neither does the result.
        self.measure_sizes(np.geomspace(self.min_size, max_size, MIN_NUM_SIZES), "whole range")
        if len(self._measurements) < MIN_NUM_SIZES:  # The corpus supports fewer than `max_size`.
            sizes = np.geomspace(self.min_size, max(self._measurements), MIN_NUM_SIZES)
            self.measure_sizes(sizes, "supported range")
        num_measured = 0
        while num_measured < len(self._measurements):
            num_measured = len(self._measurements)
            self.measure_sizes(_select_next_sizes(self.curve, cost), "refining")

    def measure_sizes(self, sizes: Iterable[float], label: str = "unigram") -> None:
        """Add `sizes` to the curve, under a progress bar named `label`.

        A size that the corpus does not support adds the largest size that it does.
        """
        new_sizes = {round(size) for size in sizes} - self._measurements.keys()
        if not new_sizes:
            return
        pool = ThreadPoolExecutor(self._jobs)  # sentencepiece releases the GIL while it trains.
        try:
            futures = [pool.submit(self.get_model, size) for size in sorted(new_sizes)]
            for future in tqdm(
                as_completed(futures), label, len(futures), unit="size", disable=not self._progress
            ):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)  # On Ctrl-C, running trainings are still cached.
        for model in (future.result() for future in futures):
            self._measurements.setdefault(len(model), self._measure_model(model))

    def _measure_model(self, model: SentencePieceProcessor) -> _Measurement:
        corpus = self._corpus
        encoded_words = encode_words(model, corpus)
        counts = corpus.count_tokens(encoded_words, len(model))
        num_unalignable = 0
        if corpus.short_utterances is not None:
            word_indices = corpus.short_utterances.find_word_indices(corpus.word_counts)
            lengths = CtcLengths.from_sequences(encoded_words)
            for batch in corpus.short_utterances.batches:
                indices = word_indices[batch.word_ids.values]
                num_unalignable += int(batch.find_unalignable(lengths, indices).sum())
        delta = compute_imbalance(counts[self.characters.make_imbalance_mask(list_pieces(model))])
        unalignable = num_unalignable / corpus.num_utterances
        return _Measurement(model, delta, int(counts.sum()), unalignable)


def _select_next_sizes(curve: Curve, cost: Cost) -> list[float]:
    """Return up to two sizes that narrow the bracket around the best alignable size."""
    costs = cost.evaluate_curve(curve)
    index = curve.find_best_alignable_index(costs)
    if index is None:
        return []
    below, best, above = curve.sizes[np.clip([index - 1, index, index + 1], 0, len(costs) - 1)]
    if costs[index] > costs.min() and best / below > _MAX_RATIO_AT_ALIGNMENT_LIMIT:
        return list(np.geomspace(below, best, 4)[1:3])  # The alignment limit is in this interval.
    intervals = [(below, best), (best, above)]
    return [np.sqrt(low * high) for low, high in intervals if high / low > _MAX_RATIO_AT_MINIMUM]


def _make_cache_directory(root: FilePath, corpus: Corpus, options: TrainerOptions) -> Path:
    """Create the subdirectory of `root` whose name is a hash of all the inputs of training."""
    digest = hashlib.sha256(f"{sentencepiece.__version__} {options}".encode())
    for sentence in corpus.sentences or ():
        digest.update(f"\n{sentence}".encode())
    directory = Path(root, digest.hexdigest()[:16])
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(
            f"cannot use {root} as the cache ({error.strerror}); pass --cache or --no-cache"
        ) from None
    return directory


def _make_cache_name(size: int, proto: bytes) -> str:
    return f"{size}-{hashlib.sha256(proto).hexdigest()[:16]}.model"
