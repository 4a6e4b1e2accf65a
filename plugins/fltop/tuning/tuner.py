"""Tuning a decoder: first the weights, then the pruning and the beam."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from fltop.decoder.decoder import Decoder
from fltop.evaluation.bootstrap import MIN_UTTERANCES, Interval
from fltop.files.text import FilePath
from fltop.lm import LmSource
from fltop.options import MAX_BEAM_SIZE, SETTING_NAMES, select_keys, write_settings
from fltop.pruning.emissions import Array
from fltop.runtime.validation import check_count, check_number
from fltop.tuning.dev_set import DevSet, Options, Trial
from fltop.tuning.pruning_search import (
    MIN_ERRORS_TO_NARROW,
    PruningSearch,
    build_grids,
    compute_initial_beam_size,
)
from fltop.tuning.weight_search import Weights, name_weights, search_weights
from fltop.vocabulary.lexicon_formats import LexiconSource
from fltop.vocabulary.token_formats import TokenSource

REFERENCE_BEAM = 1000
# The default margin is the larger of these WER points and this fraction of the unpruned WER.
MIN_MARGIN, RELATIVE_MARGIN = 0.2, 0.02

_MAX_PLAUSIBLE_WER = 80


@dataclass(frozen=True)
class Tuning:
    """The settings that `tune` selected, and the trials that it ran.

    Example:
        tuning.save("settings.json")
    """

    settings: dict[str, Any]  # Keyword arguments of `Decoder`.
    weights: Weights | None  # None if no weight was tuned.
    reference: Trial  # The unpruned search, at the tuned weights.
    selected: Trial
    trials: list[Trial]  # All trials of the pruning search.
    margin: float  # In WER points.

    @property
    def difference(self) -> Interval:
        """The WER of `selected` minus the WER of `reference`."""
        return self.selected.compute_wer_difference(self.reference)

    def save(self, path: FilePath) -> None:
        write_settings(path, self.settings)

    def format_report(self) -> str:
        word_counts, metric, margin = self.selected.word_counts, self.selected.metric, self.margin
        unit = "words" if metric == "WER" else "characters"
        lines = [f"{len(word_counts):,} utterances, {word_counts.sum():,} {unit}"]
        if self.weights:
            lines += _format_weight_table(self.weights, metric, word_counts.sum())
        lines += [
            f"{'':9} {'top_n':>6} {'R':>7} {'beam':>6} {'threshold':>10} {metric:>7}  us/frame",
            _format_row("unpruned", self.reference),
            _format_row("selected", self.selected),
            f"{metric} against unpruned: {self.difference} (95% paired bootstrap); "
            f"margin {margin:.2f}",
        ]
        if self.difference.value > margin:
            lines.append("The fixed options cost more than the margin.")
        elif self.reference.wer > _MAX_PLAUSIBLE_WER:
            lines.append(
                f"At this {metric} the settings are unreliable. Check the text and tokens."
            )
        elif len(word_counts) < MIN_UTTERANCES:
            lines.append(f"The interval, and a narrower search, need {MIN_UTTERANCES} utterances.")
        elif self.difference.high > margin:
            lines.append("The interval exceeds the margin; a larger dev set would narrow it.")
        elif (
            margin
            and (required := math.ceil(100 * MIN_ERRORS_TO_NARROW / margin)) > word_counts.sum()
        ):
            lines.append(f"A narrower search at this margin needs {required:,} {unit}.")
        return "\n".join(lines)


def _format_weight_table(weights: Weights, metric: str, word_count: int) -> list[str]:
    header = "".join(f"{name:>11}" for name in name_weights(weights.selected))
    lines = [f"{'':10}{header} {metric:>7}"]
    rows = {"default": weights.initial, "best tried": weights.best, "selected": weights.selected}
    for label, row in rows.items():
        wer = 100 * weights.errors_by_weights[row].sum() / word_count
        lines.append(f"{label:10}{''.join(f'{value:11g}' for value in row)} {wer:7.2f}")
    return lines


def _format_row(label: str, trial: Trial) -> str:
    options = trial.options
    return (
        f"{label:9} {options['top_n'] or 'all':>6} {options['relative_threshold']:7g} "
        f"{options['beam_size']:6} {options['beam_threshold']:10g} "
        f"{trial.wer:7.2f} {trial.microseconds:9.2f}"
    )


def tune(
    emissions: Sequence[Array] | Mapping[str, Array],
    references: Sequence[str],
    tokens: TokenSource,
    lm: LmSource | None = None,
    lexicon: LexiconSource | None = None,
    *,
    margin: float | None = None,
    reference_beam: int = REFERENCE_BEAM,
    threads: int | None = None,
    progress: bool = False,
    **fixed: Any,
) -> Tuning:
    """Tune the weights, the pruning and the beam of a `Decoder` on a dev set.

    Args:
        emissions: (T, V) arrays, in a list or by utterance id.
        references: the reference transcripts, in the same order. What `tokens` cannot write, such
            as punctuation, is not an error.
        tokens, lm, lexicon: as for `Decoder`.
        margin: the tolerated WER increase over the unpruned search, in points.
        reference_beam: the beam size of the unpruned search.
        threads: the number of decoding threads. The default is one per core.
        progress: whether to show a progress bar on a terminal.
        **fixed: options of `Decoder` that are not tuned. They are included in the settings.

    Example:
        tune(emissions, references, "tokens.txt", "lm.arpa").save("settings.json")
    """
    if margin is not None:
        check_number("margin", margin, 0, math.inf)
    check_count("reference_beam", reference_beam, MAX_BEAM_SIZE)
    if "settings" in fixed:
        raise ValueError("tune takes fixed options as keyword arguments, not as settings")
    with tqdm(desc="tuning", unit=" runs", leave=False, disable=None if progress else True) as bar:
        decoder = Decoder(tokens, lm, lexicon, **fixed)
        dev = DevSet(emissions, references, threads, bar.update, decoder)
        dev.check_decodable(decoder)
        # With a lexicon, any finite unk_score would let <unk> appear in the transcripts.
        names = decoder.weight_names + ["unk_score"] * bool(decoder._engine.model.open_vocabulary)
        names = [name for name in names if name not in fixed]
        weights = _tune_weights(dev, decoder, names, fixed) if names else None
        tuned_weights = select_keys(name_weights(weights.selected), names) if weights else {}
        grids = build_grids(reference_beam, (decoder.weights | tuned_weights)["lm_weight"])
        search = PruningSearch(dev, decoder.with_options(**tuned_weights), grids, fixed)
        if margin is None:
            margin = max(MIN_MARGIN, RELATIVE_MARGIN * search.reference.wer)
        selected = search.select_trial(margin)
    settings = tuned_weights | selected.options | select_keys(fixed, SETTING_NAMES)
    return Tuning(settings, weights, search.reference, selected, [*search.trials.values()], margin)


def _tune_weights(dev: DevSet, decoder: Decoder, names: list[str], fixed: Options) -> Weights:
    def count_errors(*weights: float) -> np.ndarray:
        beam_size = fixed.get("beam_size", compute_initial_beam_size(weights[0]))
        return dev.run_trial(decoder, {"beam_size": beam_size, **name_weights(weights)}).errors

    lm_weight, word_score = decoder.weights["lm_weight"], decoder.weights["word_score"]
    return search_weights(count_errors, lm_weight=lm_weight, word_score=word_score, vary=names)
