"""The beam of both searches: equal candidates merge, and the best become the next hypotheses.

    reset_candidates(beam, ...)
    ... if is_within_beam(beam, score, node): add_candidate(beam, score, ...)
    if not has_overflowed(beam): store_candidates(beam)

Only `store_candidates` changes the hypotheses. A step that overflows a buffer is aborted and rerun
after `grow_buffers`, so the buffers are only as large as a search needs them.
"""

from typing import Any, NamedTuple

import numpy as np

from fltop.runtime.jit import inline
from fltop.search.backpointers import (
    BACKPOINTER,
    BEFORE_START,
    MERGE,
    NO_ID,
    collect_garbage,
    create_union_dtype,
)

# The node between words. Its best candidate is retained in addition to the beam: if only unfinished
# words were left and their tokens never came, the rest of the utterance would be lost.
ROOT = 0

# Hypotheses merge if state_hash, node and last_token are equal.
HYPOTHESIS = create_union_dtype(
    score=(np.float64, 0),
    state_hash=(np.uint64, 8),
    node=(np.uint32, 16),
    last_token=(np.uint32, 20),
    lm_state=(np.uint32, 24),  # An offset in `LmScorer.contexts`, or a callback LM's id.
    backpointer=(np.uint32, 28),
    # The graph search's names for the same bytes. `fst.ARC` describes the first two.
    first_arc=(np.uint64, 8),
    state_info=(np.uint32, 20),
    has_pending_epsilons=(np.uint32, 24),
)

# The index of a hypothesis, and the trie node to which a token takes it.
TRANSITION = np.dtype([("source", np.uint32), ("target", np.uint32)], align=True)

BEAM_STATE = np.dtype(
    [
        ("size", np.int64),  # Kaldi's max_active.
        ("threshold", np.float64),  # In nats below the best candidate; Kaldi's beam.
        ("log_add", np.bool_),  # Whether a merge sums the probabilities, or takes the maximum.
        ("keeps_alternatives", np.bool_),  # Whether a merge records its loser, for a lattice.
        ("hypothesis_count", np.int64),
        ("backpointer_count", np.int64),  # Above the capacity after an overflow.
        ("backpointer_count_before_step", np.int64),
        ("candidate_count", np.int64),
        ("max_candidates", np.int64),  # Above this count, `limit_candidates` updates the cutoff.
        ("stamp", np.int64),  # A slot holds stamp + candidate index, and is free if below stamp.
        ("cutoff", np.float64),  # The lowest score within the beam.
        ("best_root_score", np.float64),  # Set it to +inf to retain no candidate at ROOT.
    ],
    align=True,
)

_SLOTS_PER_CANDIDATE = 4
_INITIAL_CANDIDATES, _MAX_CANDIDATES = 1 << 8, 1 << 25
_INITIAL_BACKPOINTERS, _MAX_BACKPOINTERS = 1 << 16, 1 << 29
_MIN_LOG_RATIO = -20  # A smaller log-probability ratio does not change a float32 sum.
_GRID = np.arange(0, _MIN_LOG_RATIO - 1, -1 / 8)
_SOFTPLUS_AND_SLOPE = np.stack([np.log1p(np.exp(_GRID)), 1 / (1 + np.exp(-_GRID))], axis=1)


class Beam(NamedTuple):
    state: np.ndarray  # One BEAM_STATE.
    hypotheses: np.ndarray  # The first is the best.
    candidates: np.ndarray
    slots: np.ndarray  # The candidates' hash table, with linear probing.
    scores: np.ndarray  # Scratch memory for quickselect.
    transitions: np.ndarray  # Scratch memory for the CTC search.
    backpointers: np.ndarray


def create_beam(
    size: int,
    threshold: float,
    log_add: bool = False,
    keeps_alternatives: bool = False,
    is_small: bool = False,
) -> Beam:
    """See BEAM_STATE. With `is_small` it starts with less memory and collects garbage sooner."""
    state = np.zeros(1, BEAM_STATE)
    state["size"], state["threshold"] = size, threshold
    state["log_add"], state["keeps_alternatives"] = log_add, keeps_alternatives
    capacity = max(_INITIAL_BACKPOINTERS // (16 if is_small else 1), 2)
    return _allocate_beam(state, _INITIAL_CANDIDATES, np.empty(capacity, BACKPOINTER))


def grow_buffers(beam: Beam) -> Beam:
    """Roll back an aborted step, and garbage-collect or enlarge the buffers that overflowed."""
    state, backpointers = beam.state[0], beam.backpointers
    hypotheses = beam.hypotheses[: state["hypothesis_count"]]
    count = state["backpointer_count_before_step"]
    step_count = state["backpointer_count"] - count
    if count + step_count >= len(backpointers):
        count = collect_garbage(backpointers, hypotheses, np.zeros(count, np.int32))
        if 2 * (count + step_count) > len(backpointers):
            capacity = _check_capacity(3 * (count + step_count), _MAX_BACKPOINTERS)
            backpointers = np.empty(capacity, BACKPOINTER)
            _copy_records(backpointers, beam.backpointers[:count])
    state["backpointer_count"] = count
    if state["candidate_count"] < len(beam.candidates):
        return beam._replace(backpointers=backpointers)
    capacity = _check_capacity(2 * len(beam.candidates), _MAX_CANDIDATES)
    larger = _allocate_beam(beam.state, capacity, backpointers)
    _copy_records(larger.hypotheses, hypotheses)
    return larger


def _allocate_beam(state: np.ndarray, capacity: int, backpointers: np.ndarray) -> Beam:
    return Beam(
        state,
        hypotheses=np.empty(capacity, HYPOTHESIS),
        candidates=np.empty(capacity, HYPOTHESIS),
        slots=np.full(_SLOTS_PER_CANDIDATE * capacity, -1, np.int64),
        scores=np.empty(capacity),
        transitions=np.empty(capacity, TRANSITION),
        backpointers=backpointers,
    )


def _copy_records(target: np.ndarray, source: np.ndarray) -> None:
    # As bytes, because NumPy copies records with overlapping fields one field at a time.
    target.view(np.uint8)[: source.nbytes] = source.view(np.uint8)


def _check_capacity(capacity: int, max_capacity: int) -> int:
    if capacity > max_capacity:
        raise ValueError(
            f"the search needs too much memory: a buffer of {capacity:,} entries, where the limit "
            f"is {max_capacity:,}; lower beam_size, nbest or top_n"
        )
    return capacity


@inline
def reset_beam(
    beam: Beam, state_hash: np.uint64, lm_state: int, last_token: int, start_token: int
) -> None:
    """Leave one hypothesis at ROOT, whose path has `start_token` (or NO_ID) before frame 0."""
    state = beam.state[0]
    state.hypothesis_count, state.backpointer_count = 1, 0
    backpointer = append_backpointer(beam, NO_ID, start_token, BEFORE_START, NO_ID)
    _set_hypothesis(beam.hypotheses[0], 0.0, state_hash, ROOT, last_token, lm_state, backpointer)


@inline
def reset_candidates(beam: Beam, min_best_score: float) -> None:
    """Begin a step whose best candidate is known to score at least `min_best_score`."""
    state = beam.state[0]
    state.stamp += state.candidate_count
    state.candidate_count, state.max_candidates = 0, 2 * state.size
    state.backpointer_count_before_step = state.backpointer_count
    state.cutoff, state.best_root_score = min_best_score - state.threshold, -np.inf


@inline
def is_within_beam(beam: Beam, score: float, node: int) -> bool:
    state = beam.state[0]
    return score >= (min(state.cutoff, state.best_root_score) if node == ROOT else state.cutoff)


@inline
def append_backpointer(beam: Beam, parent: int, token: int, frame: int, word: int) -> int:
    """Return the new entry's index. On overflow this overwrites the last entry."""
    state = beam.state[0]
    index = min(state.backpointer_count, len(beam.backpointers) - 1)
    state.backpointer_count += 1
    entry = beam.backpointers[np.uint64(index)]
    entry.parent, entry.token, entry.frame, entry.word = parent, token, frame, word
    return index


@inline
def add_candidate(
    beam: Beam,
    score: float,
    state_hash: np.uint64,
    node: int,
    last_token: int,
    lm_state: int,
    backpointer: int,
) -> None:
    state, mask = beam.state[0], np.uint64(len(beam.slots) - 1)
    slot = _hash_state(state_hash, node, last_token) & mask
    while beam.slots[slot] >= state.stamp:
        other = beam.candidates[np.uint64(beam.slots[slot] - state.stamp)]
        if (
            (other.state_hash == state_hash)
            & (other.node == node)
            & (other.last_token == last_token)
        ):
            score = _merge_candidate(beam, other, score, lm_state, backpointer)
            break
        slot = (slot + np.uint64(1)) & mask
    else:
        if state.candidate_count < len(beam.candidates):
            beam.slots[slot] = state.stamp + state.candidate_count
            candidate = beam.candidates[np.uint64(state.candidate_count)]
            _set_hypothesis(candidate, score, state_hash, node, last_token, lm_state, backpointer)
            state.candidate_count += 1
    state.cutoff = max(state.cutoff, score - state.threshold)
    if node == ROOT:
        state.best_root_score = max(state.best_root_score, score)


@inline
def has_overflowed(beam: Beam) -> bool:
    state, capacity = beam.state[0], len(beam.candidates)
    return state.candidate_count >= capacity or state.backpointer_count >= len(beam.backpointers)


@inline
def limit_candidates(beam: Beam) -> None:
    """Update the cutoff within a step that has many candidates, as flat emissions produce."""
    state = beam.state[0]
    # With log_add a candidate below the cutoff still adds to a sum.
    if state.candidate_count > state.max_candidates and not state.log_add:
        _update_cutoff(beam)
        state.max_candidates = state.candidate_count + state.size


@inline
def prune_dominated_candidates(beam: Beam, margin: float, hash_mask: np.uint64) -> None:
    """Limit the candidates to the size, then prune each that is `margin` below a similar one.

    Similar candidates have the same node, last token and `state_hash & hash_mask`. They accept the
    same continuations, so only the LM could reverse their order.
    """
    state, candidates, mask = beam.state[0], beam.candidates, np.uint64(len(beam.slots) - 1)
    if state.candidate_count > state.size:
        _update_cutoff(beam)
    state.stamp += state.candidate_count  # This invalidates all slots.
    for index in range(state.candidate_count):
        candidate = candidates[index]
        if candidate.score < state.cutoff:
            continue
        state_hash, node, last_token = candidate.state_hash, candidate.node, candidate.last_token
        slot = _hash_state(state_hash & hash_mask, node, last_token) & mask
        while beam.slots[slot] >= state.stamp:
            other = candidates[np.uint64(beam.slots[slot] - state.stamp)]
            is_similar = (other.node == node) & (other.last_token == last_token)
            if is_similar & ((other.state_hash ^ state_hash) & hash_mask == 0):
                break
            slot = (slot + np.uint64(1)) & mask
        best_index = beam.slots[slot] - state.stamp
        if best_index < 0 or candidate.score > candidates[np.uint64(best_index)].score:
            beam.slots[slot] = state.stamp + index
        beam.transitions[index].target = slot  # Scratch memory, now that the step has no more.
    for index in range(state.candidate_count):
        candidate = candidates[index]
        if candidate.score >= state.cutoff:
            best = candidates[np.uint64(beam.slots[beam.transitions[index].target] - state.stamp)]
            candidate.score = -np.inf if candidate.score < best.score - margin else candidate.score


@inline
def store_candidates(beam: Beam) -> None:
    """End a step: the candidates within the beam, and the best at ROOT, become the hypotheses."""
    state, hypotheses = beam.state[0], beam.hypotheses
    max_ties = _update_cutoff(beam) if state.candidate_count > state.size else state.candidate_count
    cutoff, count, best_index, best_score = state.cutoff, 0, 0, -np.inf
    # NaN equals no score: it means that no candidate at ROOT needs to be retained.
    root_score = state.best_root_score if state.best_root_score <= cutoff else np.nan
    for index in range(state.candidate_count):
        candidate = beam.candidates[index]
        score = candidate.score
        is_kept = score > cutoff
        if (score == cutoff) | (score == root_score):
            is_kept = score == cutoff and max_ties > 0
            max_ties -= is_kept
            if score == root_score and candidate.node == ROOT:
                is_kept, root_score = True, np.nan
        _copy_hypothesis(hypotheses[np.uint64(count)], candidate)
        if score > best_score:
            best_index, best_score = count, score
        count += is_kept
    state.hypothesis_count = count
    if best_index:  # Swap it to the front: extending it first gives a tight cutoff at once.
        _copy_hypothesis(beam.candidates[0], hypotheses[0])
        _copy_hypothesis(hypotheses[0], hypotheses[best_index])
        _copy_hypothesis(hypotheses[best_index], beam.candidates[0])


@inline
def _hash_state(state_hash: np.uint64, node: int, last_token: int) -> np.uint64:
    token_bits = np.uint64(last_token) << np.uint64(20)
    key = state_hash + token_bits + np.uint64(node) * np.uint64(0x1000193)
    return (key * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(36)


@inline
def _merge_candidate(
    beam: Beam, candidate: Any, score: float, lm_state: int, backpointer: int
) -> float:
    """Merge a new path into an equal `candidate`, which keeps the better path; return its score."""
    log_ratio, loser = -abs(score - candidate.score), backpointer
    if score > candidate.score:
        loser = candidate.backpointer
        candidate.score, candidate.lm_state, candidate.backpointer = score, lm_state, backpointer
    if beam.state[0].log_add:
        if log_ratio > _MIN_LOG_RATIO:
            candidate.score += _compute_softplus(log_ratio)
    elif beam.state[0].keeps_alternatives and loser != candidate.backpointer:
        candidate.backpointer = append_backpointer(beam, candidate.backpointer, MERGE, loser, 0)
        beam.backpointers[candidate.backpointer].extra_cost = -log_ratio
    return candidate.score


@inline
def _compute_softplus(x: float) -> float:
    """Return log(1 + exp(x)) to 1e-7 for x <= 0, by a Taylor series at the nearest grid point."""
    point = np.uint64(np.int64(0.5 - 8 * x))
    step, slope = x + np.int64(point) / 8, _SOFTPLUS_AND_SLOPE[point, 1]
    higher_order = slope * (1 - slope) * (0.5 + step * (1 - 2 * slope) * (1 / 6))
    return _SOFTPLUS_AND_SLOPE[point, 0] + step * (slope + step * higher_order)


@inline
def _update_cutoff(beam: Beam) -> int:
    """Raise the cutoff to the `size`-th best score, by quickselect (Kaldi's GetCutoff).

    Return how many candidates that tie with the cutoff fit in the beam.
    """
    state, scores, rank, count = beam.state[0], beam.scores, beam.state[0].size, 0
    for index in range(state.candidate_count):
        scores[np.uint64(count)] = beam.candidates[index].score
        count += beam.candidates[index].score >= state.cutoff
    if count <= rank:
        return count
    while True:
        first, middle, last = scores[0], scores[count >> 1], scores[count - 1]
        pivot = max(min(first, middle), min(max(first, middle), last))
        higher_count = lower_count = 0
        for index in range(count):
            higher_count += scores[np.uint64(index)] > pivot
            lower_count += scores[np.uint64(index)] < pivot
        if higher_count < rank <= count - lower_count:
            state.cutoff = pivot
            return rank - higher_count
        # Compact the side that contains the cutoff, without unpredictable branches.
        sign, kept_count = 1.0 if rank <= higher_count else -1.0, 0
        for index in range(count):
            scores[np.uint64(kept_count)] = score = scores[np.uint64(index)]
            kept_count += sign * score > sign * pivot
        rank, count = rank if sign > 0 else rank - (count - kept_count), kept_count


@inline
def _set_hypothesis(
    target: Any,
    score: float,
    state_hash: np.uint64,
    node: int,
    last_token: int,
    lm_state: int,
    backpointer: int,
) -> None:
    target.score, target.state_hash, target.node = score, state_hash, node
    target.last_token, target.lm_state, target.backpointer = last_token, lm_state, backpointer


@inline
def _copy_hypothesis(target: Any, source: Any) -> None:
    # Field by field, because Numba copies a whole record byte by byte.
    _set_hypothesis(
        target,
        source.score,
        source.state_hash,
        source.node,
        source.last_token,
        source.lm_state,
        source.backpointer,
    )
