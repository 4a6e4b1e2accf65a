"""Decoding a dev set under different options."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fltop.decoder.decoder import Decoder
from fltop.evaluation.bootstrap import Interval, compute_paired_interval
from fltop.evaluation.references import References
from fltop.pruning.emissions import Array
from fltop.pruning.sparse_frames import prefix_errors_with_utterance

Options = Mapping[str, Any]

_PROFILE_FRAMES = 10_000  # The approximate size of the subset that `estimate_cost` decodes.
_FRAME_OVERHEAD = 20  # Reading and pruning a frame take as long as this many extensions.


@dataclass(frozen=True, eq=False)
class Trial:
    """The result of decoding a dev set once with `options`.

    Example:
        trial = dev.run_trial(decoder, {"beam_size": 10})
        print(trial.wer, trial.compute_wer_difference(dev.run_trial(decoder, {})))
    """

    options: dict[str, Any]
    errors: np.ndarray  # Per utterance.
    word_counts: np.ndarray  # Per reference.
    microseconds: float  # CPU time per frame, measured once.
    metric: str = "WER"  # "CER" for an unspaced script, where each character counts as a word.

    @property
    def wer(self) -> float:
        return float(100 * self.errors.sum() / self.word_counts.sum())

    def compute_wer_difference(self, baseline: "Trial") -> Interval:
        return compute_paired_interval(self.errors, baseline.errors, self.word_counts)


class DevSet:
    """Utterances with their references, to be decoded under different options.

    Args:
        emissions: (T, V) arrays, in a list or by utterance id.
        references: the reference transcripts, in the same order.
        threads: the number of decoding threads. The default is one per core.
        on_trial: called after each `run_trial`.
        decoder: if given, what its tokens cannot write, such as punctuation, is not an error.

    Example:
        wer = DevSet(emissions, references).run_trial(decoder, {"top_n": 4}).wer
    """

    def __init__(
        self,
        emissions: Sequence[Array] | Mapping[str, Array],
        references: Sequence[str],
        threads: int | None = None,
        on_trial: Callable[[], object] = lambda: None,
        decoder: Decoder | None = None,
    ) -> None:
        self._emissions_by_id: dict[object, Array] = dict(
            emissions.items() if isinstance(emissions, Mapping) else enumerate(emissions)
        )
        self.emissions, self.references = list(self._emissions_by_id.values()), list(references)
        self._threads, self._on_trial = threads, on_trial
        if len(self.emissions) != len(self.references):
            raise ValueError(f"got {len(emissions)} utterances for {len(references)} references")
        model = decoder and decoder._engine.model
        self._scorer = (
            References(references, model.tokens, model.lexicon.words if model.lexicon else ())
            if model
            else References(references)
        )
        self.word_counts = self._scorer.word_counts

    @cached_property
    def frame_count(self) -> int:
        return sum(map(len, self.emissions))

    def check_decodable(self, decoder: Decoder) -> None:
        """Raise for an utterance that `decoder` rejects. This also loads the kernels untimed."""
        decoder = decoder.with_options(warn_if_empty=False)
        for key, emissions in self._emissions_by_id.items():
            with prefix_errors_with_utterance(key):
                decoder.decode(emissions)
        if not self.frame_count:
            raise ValueError("the emissions contain no frames")

    def run_trial(self, decoder: Decoder, options: Options) -> Trial:
        # Some trials prune too much by design. Their empty results already show in the WER.
        decoder = decoder.with_options(warn_if_empty=False, **options)
        start = time.process_time()
        results = decoder.decode_batch(self.emissions, threads=self._threads)
        microseconds = 1e6 * (time.process_time() - start) / self.frame_count
        errors = self._scorer.count_errors([nbest[0].text for nbest in results])
        self._on_trial()
        return Trial(dict(options), errors, self.word_counts, microseconds, self._scorer.metric)

    def estimate_cost(self, decoder: Decoder, options: Options) -> float:
        """Return the hypothesis extensions per frame, a deterministic proxy for decoding time."""
        subset = list(filter(len, self.emissions))[:: math.ceil(self.frame_count / _PROFILE_FRAMES)]
        profiles = map(decoder.with_options(**options).profile, subset)
        token_counts, hypothesis_counts, _ = map(np.concatenate, zip(*profiles, strict=True))
        return _FRAME_OVERHEAD + float(hypothesis_counts.mean() * token_counts.mean())
