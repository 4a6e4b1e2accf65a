"""Tune a decoder's weights, pruning and beam on a dev set. See docs/tuning.md."""

from fltop.evaluation.bootstrap import Interval, compute_paired_interval, count_errors_per_utterance
from fltop.tuning.analysis import Study, study
from fltop.tuning.dev_set import DevSet, Trial
from fltop.tuning.tuner import Tuning, tune
from fltop.tuning.weight_search import Weights, search_weights

__all__ = [
    "DevSet",
    "Interval",
    "Study",
    "Trial",
    "Tuning",
    "Weights",
    "compute_paired_interval",
    "count_errors_per_utterance",
    "search_weights",
    "study",
    "tune",
]
