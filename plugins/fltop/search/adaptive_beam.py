"""The policy of both searches: the beam's size and threshold, and which pruned tokens are restored.

A search calls `resize_beam` before a step, `compute_restore_cutoff` once it has tried the frame's
survivors, and `finish_step` at the end. The policy depends only on past frames, through two values:

- `ambiguity` is the running mean of the number of tokens that compete with each emitted one. An LM
  can rescue a token that an uncertain model ranks low, so the size grows with it.
- `lag` is how far the best hypothesis has recently fallen behind the frames' own best path. While
  it is high and the beam is nearly empty, the search has lost the model's path, and looks deeper.

A grammar or an alignment has no substitute for a path that loses a token, and has too few arcs for
token pruning to save time. Its search is `is_exhaustive`: it reads every token that it can use.

`DefaultPolicy` in tests/reference.py is the specification.
"""

from typing import Any

import numpy as np

from fltop.options import PRUNING_NAMES, PruningRule, SearchOptions, select_keys
from fltop.runtime.jit import inline, to_int64
from fltop.search.beam import Beam, store_candidates

# docs/architecture.md explains the constants. Sizes are in hypotheses; all else is in nats.
MIN_SIZE, MAX_SIZE = 30, 1000
WIDE_MIN_SIZE = 150  # For a graph, which has no dominance pruning, and for a small lexicon.
_SMALL_LEXICON_SIZE = 10_000  # Words. With fewer, speech often has words that the lexicon lacks.
# The size grows by this times (ambiguity * mean effective threshold) ** 3. In an open vocabulary,
# unknown words fill much of the beam.
_SIZE_SCALE_WITH_LEXICON, _SIZE_SCALE = 1.5, 5.0
_BASE_THRESHOLD = 10.0
_RARE_WORD_COST = 3.0  # Per unit of LM weight. The threshold allows for one such word.
_BEAM_DELTA = 1.0  # The threshold exceeds the last step's effective one by at most this.
_MARGIN = 4.0  # A token within this of the best is a competitor. A smaller gap or lag is ignored.
_FLAT_COMPETITOR_COUNT = 6  # A frame with this many is flat: a wider beam would not resolve it.
_INITIAL_AMBIGUITY, _MIN_WINDOW, _MAX_WINDOW = 0.4, 32, 256  # Windows are in steps.
_RESTORE_DEPTH_PER_AMBIGUITY = 2.0  # Per unit of LM weight.
RESTORE_SLACK = 2.0  # A smaller change to a cutoff seldom restores a token, or extends a path.
_RECOVERY_MARGIN = 7.0  # What a high lag adds to the threshold and the pruning margin.
_STATES_PER_LAG = 3.0  # A wrong path runs ahead of the right one by up to this many per nat.
# The highest mean number of continuations per node or state for which a search is exhaustive.
MAX_EXHAUSTIVE_TRIE_FAN_OUT, MAX_EXHAUSTIVE_GRAPH_FAN_OUT = 1.2, 1.5

# An n-best list combines the alternatives of a lattice, so a few of them fill it. A short, clear
# utterance has none near the best path, so the search starts wide and narrows with each step.
_MIN_NBEST = 100  # A shorter list is searched like one of this length.
# (Initial extra hypotheses per transcript, their decay factor in a frame with one token.)
_NBEST_EXTRA, _NBEST_EXTRA_WITH_LEXICON = (1, 0.91), (2, 0.97)
_THRESHOLD_PER_EXTRA_HYPOTHESIS = 3.0

ADAPTIVE_BEAM = np.dtype(
    [
        ("lm_weight", np.float64),  # The absolute value, and at least 1.
        ("log_threshold", np.float64),  # ln(relative_threshold).
        ("dominance_margin", np.float64),  # For `prune_dominated_candidates`; +inf disables it.
        ("min_size", np.int64),
        ("max_size", np.int64),
        ("size_scale", np.float64),
        ("min_active", np.int64),  # Kept beyond the threshold if exhaustive. 0 fixes the threshold.
        ("is_graph", np.bool_),  # Then `min_active` also applies while the lag is high.
        ("threshold", np.float64),
        ("adapts_threshold", np.bool_),
        ("is_greedy", np.bool_),  # Without hotwords, each frame's best token gives the best path.
        ("is_memoryless", np.bool_),  # Without hotwords, only the last token affects the future.
        ("is_exhaustive", np.bool_),
        ("has_lexicon", np.bool_),  # Without one any tokens can be output, so no path is lost.
        ("is_small_lexicon", np.bool_),
        ("initial_nbest_extra_size", np.float64),
        ("nbest_extra_decay", np.float64),
        # These change with each step.
        ("nbest_extra_size", np.float64),  # Additional hypotheses for the n-best list.
        ("effective_threshold", np.float64),  # The last step's best score minus its cutoff.
        ("mean_effective_threshold", np.float64),  # Over the steps that the size limited.
        ("ambiguity", np.float64),
        ("window", np.int64),  # Steps in the mean of `ambiguity`.
        ("last_best_token", np.int64),  # Of the last step's frame, or -1 for blank.
        ("lag", np.float64),
        ("recovery_margin", np.float64),  # Nonzero while the search has lost the model's path.
    ],
    align=True,
)


def create_adaptive_beam(
    options: SearchOptions, has_lm: bool, has_words: bool, lexicon_size: float, min_size: int
) -> np.ndarray:
    """Return an array of one ADAPTIVE_BEAM. A `beam_size` or `beam_threshold` stays fixed.

    `lexicon_size` is the number of words that can be output, or inf if any word can.
    """
    has_lexicon, is_small_lexicon = lexicon_size < np.inf, lexicon_size < _SMALL_LEXICON_SIZE
    min_size = WIDE_MIN_SIZE if is_small_lexicon else min_size
    adaptive, rule = np.zeros(1, ADAPTIVE_BEAM), PruningRule(**select_keys(options, PRUNING_NAMES))
    size, threshold, nbest = options["beam_size"], options["beam_threshold"], options["nbest"]
    adaptive["lm_weight"] = lm_weight = max(abs(options["lm_weight"]) * has_lm, 1)
    adaptive["log_threshold"] = rule.log_threshold
    adaptive["has_lexicon"], adaptive["is_small_lexicon"] = has_lexicon, is_small_lexicon
    adaptive["is_greedy"] = nbest == 1 and not (has_lm or has_words or options["log_add"])
    adaptive["dominance_margin"] = (
        np.inf
        if nbest > 1 or rule.strict_pruning
        else max(-rule.log_threshold, _MARGIN, _RARE_WORD_COST * lm_weight, (threshold or 0) / 4)
    )

    if nbest > 1 and threshold is None and (size or options["log_add"]):
        threshold = np.inf
    if nbest > 1 and options["log_add"]:
        # Sums leave no lattice, so a transcript takes two hypotheses: ending in blank, and not.
        size, min_size = size and max(size, 2 * nbest), 2 * max(_MIN_NBEST, nbest)
    elif nbest > 1:
        extra_size, decay = _NBEST_EXTRA_WITH_LEXICON if has_lexicon else _NBEST_EXTRA
        adaptive["initial_nbest_extra_size"] = extra_size * max(nbest, _MIN_NBEST)
        adaptive["nbest_extra_decay"] = decay
    max_size = max(min_size, MAX_SIZE) if has_lm or has_words else min_size
    adaptive["min_size"], adaptive["max_size"] = size or min_size, size or max_size
    adaptive["size_scale"] = _SIZE_SCALE_WITH_LEXICON if has_lexicon else _SIZE_SCALE

    word_margin = abs(options["word_score"]) * has_words
    default_threshold = _BASE_THRESHOLD + _RARE_WORD_COST * lm_weight + word_margin
    adaptive["threshold"] = default_threshold if threshold is None else threshold
    adaptive["adapts_threshold"] = threshold is None
    adaptive["min_active"] = MIN_SIZE * (threshold is None and not rule.strict_pruning)
    return adaptive


@inline
def reset_adaptive_beam(adaptive: Any) -> None:
    adaptive.nbest_extra_size = adaptive.initial_nbest_extra_size
    adaptive.effective_threshold, adaptive.mean_effective_threshold = np.inf, _BASE_THRESHOLD
    adaptive.ambiguity, adaptive.window = _INITIAL_AMBIGUITY, _MIN_WINDOW
    adaptive.last_best_token, adaptive.lag, adaptive.recovery_margin = -1, 0.0, 0.0


@inline
def resize_beam(adaptive: Any, beam_state: Any, hotword_margin: float) -> None:
    """Set the size and threshold. A hotword's tokens may lie `hotword_margin` below the best."""
    size = adaptive.min_size + _compute_size_increase(adaptive)
    beam_state.size = int(min(size, adaptive.max_size) + adaptive.nbest_extra_size)
    threshold = adaptive.threshold
    if adaptive.adapts_threshold:
        threshold = max(threshold, hotword_margin)
        threshold += _THRESHOLD_PER_EXTRA_HYPOTHESIS * adaptive.nbest_extra_size
    if adaptive.dominance_margin < np.inf:  # If the size was the limit, a wider step is wasted.
        threshold = min(threshold, adaptive.effective_threshold + _BEAM_DELTA)
    if _should_keep_min_active(adaptive):
        beam_state.size, threshold = max(beam_state.size, _compute_min_active(adaptive)), np.inf
    elif adaptive.min_active:
        threshold += adaptive.recovery_margin
    beam_state.threshold = threshold


@inline
def compute_restore_cutoff(adaptive: Any, frame: Any, score_gap: float) -> float:
    """Return the score above which to restore the frame's pruned tokens; +inf restores none.

    The rule then applies to the best token that the search could use, which is `score_gap` below
    the frame's best. The LM may overrule an uncertain model by more than that.
    """
    depth = score_gap + _RESTORE_DEPTH_PER_AMBIGUITY * adaptive.lm_weight * adaptive.ambiguity
    cutoff = frame.best - depth + adaptive.log_threshold if depth > RESTORE_SLACK else np.inf
    # The substitute for a missing word starts before any gap, and competes with dropping the word.
    if adaptive.is_small_lexicon and frame.blank - _MARGIN < frame.best + adaptive.log_threshold:
        cutoff = min(cutoff, frame.blank - _MARGIN)
    return cutoff


@inline
def filter_score_gap(score_gap: float) -> float:
    """Return `score_gap`, or 0 if it is no more than an LM typically costs."""
    return score_gap if score_gap > _MARGIN else 0.0


@inline
def finish_step(adaptive: Any, beam: Beam, frame: Any, survivors: np.ndarray) -> None:
    """Store the step's candidates as the hypotheses, and update the policy from the result."""
    state, max_score = beam.state[0], beam.hypotheses[0].score + frame.best
    keeps_min_active = _should_keep_min_active(adaptive)
    if keeps_min_active:
        count = min(_count_within_threshold(beam, adaptive.threshold), state.size)
        state.size = max(count, _compute_min_active(adaptive))
    store_candidates(beam)
    best_score = beam.hypotheses[0].score
    adaptive.effective_threshold = best_score - state.cutoff
    is_size_limited = state.cutoff > best_score - state.threshold
    if is_size_limited and not (adaptive.is_exhaustive or keeps_min_active):
        sample = min(adaptive.effective_threshold, 2 * _BASE_THRESHOLD)  # It may be unlimited.
        adaptive.mean_effective_threshold += (
            sample - adaptive.mean_effective_threshold
        ) / _MIN_WINDOW

    # A cumulative sum, less an allowance for the LM's scores.
    adaptive.lag = min(max(adaptive.lag + max_score - best_score - adaptive.lm_weight, 0), MAX_SIZE)
    is_lost = adaptive.has_lexicon & (adaptive.lag > _MARGIN) & (state.hypothesis_count < MIN_SIZE)
    adaptive.recovery_margin = _RECOVERY_MARGIN if is_lost else 0.0
    _update_ambiguity(adaptive, frame, survivors)
    # A frame with several tokens adds alternatives to the lattice, so fewer are still needed.
    adaptive.nbest_extra_size *= adaptive.nbest_extra_decay if frame.count else 1.0
    adaptive.nbest_extra_size *= adaptive.nbest_extra_decay if frame.count > 1 else 1.0


@inline
def _update_ambiguity(adaptive: Any, frame: Any, survivors: np.ndarray) -> None:
    """Count competitors only where a token starts. Elsewhere they differ in timing, not in text."""
    best_token, competitor_count = -1, 0
    if frame.best > frame.blank:
        best_token = to_int64(survivors[np.uint64(frame.first)].token)
    if best_token >= 0 and best_token != adaptive.last_best_token:
        for index in range(frame.first + 1, frame.first + frame.count):
            competitor_count += survivors[np.uint64(index)].score > frame.best - _MARGIN
    competitor_count *= competitor_count < _FLAT_COMPETITOR_COUNT
    adaptive.ambiguity += (competitor_count - adaptive.ambiguity) / adaptive.window
    adaptive.last_best_token, adaptive.window = best_token, min(adaptive.window + 1, _MAX_WINDOW)


@inline
def _compute_size_increase(adaptive: Any) -> float:
    """Where a full beam spans few nats, its hypotheses are near-ties, and more would not help."""
    return adaptive.size_scale * (adaptive.ambiguity * adaptive.mean_effective_threshold) ** 3


@inline
def _should_keep_min_active(adaptive: Any) -> bool:
    is_required = adaptive.is_graph & (adaptive.lag > _MARGIN)
    return (adaptive.min_active > 0) & (adaptive.is_exhaustive | is_required)


@inline
def _compute_min_active(adaptive: Any) -> int:
    """Return the number of hypotheses to keep whatever their scores."""
    count = adaptive.min_active + _compute_size_increase(adaptive) + _STATES_PER_LAG * adaptive.lag
    return int(min(count, adaptive.max_size) + adaptive.nbest_extra_size)


@inline
def _count_within_threshold(beam: Beam, threshold: float) -> int:
    candidates, best_score, count = beam.candidates[: beam.state[0].candidate_count], -np.inf, 0
    for candidate in candidates:
        best_score = max(best_score, candidate.score)
    for candidate in candidates:
        count += candidate.score >= best_score - threshold
    return count
