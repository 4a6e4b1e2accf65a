"""The CTC beam search through a lexicon trie. It maximizes, over alignments and their words,

    sum of emission scores + lm_weight * log10 P(words) + word bonuses + sil_score * silent frames
    + hotword weights

A search without a lexicon is the same search, through a trie in which each token is a word. With an
`expander` the trie holds an LM's words, letter by letter. `rescoring.py` evaluates the terms of
this objective for one finished path.
"""

from typing import Any, NamedTuple

import numpy as np

from fltop.lm.ngram import prefetch_word
from fltop.pruning.restoration import is_row_missing, restore_pruned_tokens
from fltop.pruning.sparse_frames import SCORE_FLOOR, SparseFrames
from fltop.runtime.intrinsics import prefetch_item
from fltop.runtime.jit import inline, to_int64
from fltop.search.adaptive_beam import (
    RESTORE_SLACK,
    compute_restore_cutoff,
    filter_score_gap,
    finish_step,
    reset_adaptive_beam,
    resize_beam,
)
from fltop.search.backpointers import MERGE, NO_ID, Paths, begin_path, prepend_backpointer
from fltop.search.beam import (
    ROOT,
    Beam,
    has_overflowed,
    is_within_beam,
    limit_candidates,
    prune_dominated_candidates,
    reset_beam,
    reset_candidates,
)
from fltop.search.ctc.context_graph import (
    ContextGraph,
    get_context_state,
    get_node_score,
    get_start_state,
    match_token,
    pack_state_hash,
)
from fltop.search.ctc.lexicon_trie import NO_CHILD, find_child, get_added_word_node
from fltop.search.ctc.lm_state import reset_lm_states
from fltop.search.ctc.open_vocabulary import CharacterExpander
from fltop.search.ctc.transitions import (
    SearchState,
    extend_with_blank_or_repeat,
    extend_with_letters,
    extend_with_sentence_end,
    extend_with_token,
)

# After its frames, a call does nothing; writes the best path so far; or also ends the utterance.
ADVANCE, PEEK, FINISH = range(3)

_MAX_LOG_PROBABILITY = 1e-3  # Zero, plus rounding error.
_MIN_HYPOTHESES_FOR_DOMINANCE = 5  # With fewer, pruning dominated ones costs more than it saves.
_REPEAT = ROOT  # As the target of a transition: the last token continues for another frame.


class _RestoreLimits(NamedTuple):
    """What a frame's survivors imply for its pruned tokens. All values are in nats."""

    score_gap: float  # How far the best candidate is below the best hypothesis plus `frame.best`.
    token_cutoff: float  # The tokens above this have been restored.
    min_score: float  # A hypothesis takes a token only if the sum of their scores reaches this.


def search_frames(
    state: SearchState,
    expander: CharacterExpander | None,
    context_graph: ContextGraph | None,
    sparse: SparseFrames,
    paths: Paths,
    beam_sizes: np.ndarray,
    mode: int,
    start_frame: int,
) -> bool:
    """Decode `sparse` from the cursor on. Return False if a buffer overflowed or the LM failed.

    Unless `mode` is ADVANCE, write each utterance's best path from `start_frame` on to `paths`,
    and leave the last utterance's complete hypotheses as the beam's candidates. `beam_sizes` is
    empty, or receives each frame's hypothesis count. Compile this with `specialize_kernel`.
    """
    cursor, beam = state.cursor[0], state.beam
    search = SearchState(cursor, state.adaptive_beam[0], state.trie, state.scorer, beam)
    while cursor.utterance < len(sparse.spans):
        if not cursor.is_started:
            _start_utterance(search, context_graph)
        start, stop = sparse.spans[cursor.utterance, 0], sparse.spans[cursor.utterance, 1]
        for index in range(start + cursor.chunk_offset, stop):
            if not _decode_frame(search, expander, context_graph, sparse, index):
                cursor.chunk_offset = index - start
                return False
            cursor.frames_decoded += 1
            if index < len(beam_sizes):
                beam_sizes[index] = beam.state[0].hypothesis_count
        if mode != ADVANCE:
            cursor.chunk_offset = stop - start
            reset_candidates(beam, -np.inf)
            for index in range(beam.state[0].hypothesis_count):
                extend_with_sentence_end(search, expander, context_graph, beam.hypotheses[index])
            if _is_step_aborted(search):
                return False
            _write_best_path(beam, paths, cursor.utterance, start_frame)
            cursor.is_started = mode == PEEK
        cursor.utterance, cursor.chunk_offset = cursor.utterance + 1, 0
    cursor.utterance = 0
    return True


@inline
def _start_utterance(search: SearchState, context_graph: ContextGraph | None) -> None:
    cursor, (lm_state, lm_hash) = search.cursor, reset_lm_states(search.scorer)
    last_token = cursor.blank if cursor.edge_token == NO_ID else cursor.edge_token
    state_hash = pack_state_hash(context_graph, lm_hash, get_start_state(context_graph))
    reset_beam(search.beam, state_hash, lm_state, last_token, cursor.edge_token)
    reset_adaptive_beam(search.adaptive_beam)
    cursor.is_started, cursor.is_after_blank, cursor.had_speech = True, False, False
    cursor.frames_decoded, cursor.skipped_blank_score = 0, 0.0


@inline
def _decode_frame(
    search: SearchState,
    expander: CharacterExpander | None,
    context_graph: ContextGraph | None,
    sparse: SparseFrames,
    index: int,
) -> bool:
    """Consume `sparse.frames[index]`, or leave it and the beam unchanged and return False."""
    frame = sparse.frames[np.uint64(index)]
    original_first, original_count = frame.first, frame.count
    _restore_in_advance(search, sparse, index)
    survivor_count = to_int64(frame.count)  # What the hotwords restore below serves only them.
    if _skip_blank_frame(search.cursor, context_graph, sparse, index):
        return True
    if frame.count == 0:  # Its dense scores are still on the GPU.
        reset_candidates(search.beam, -np.inf)
        return False
    _begin_step(search, expander, context_graph, frame, sparse.survivors)
    # One loop takes the survivors and then the restored tokens, so that its body is inlined once.
    rank, limits, is_restored = 0, _RestoreLimits(0.0, -np.inf, -np.inf), False
    while rank < frame.count or not is_restored:
        if rank >= survivor_count and not is_restored:
            limits, is_restored = _restore_tokens(search, context_graph, sparse, index), True
            continue
        survivor = sparse.survivors[np.uint64(frame.first + rank)]
        is_usable = _extend_with_survivor(search, expander, context_graph, frame, survivor, limits)
        rank = rank + 1 if is_usable else to_int64(frame.count)
    _extend_with_blank(search, context_graph, frame, limits)
    if _is_step_aborted(search) or is_row_missing(sparse, search.cursor.utterance):
        frame.first, frame.count = original_first, original_count
        return False
    _end_step(search, context_graph, frame, sparse.survivors)
    return True


@inline
def _restore_in_advance(search: SearchState, sparse: SparseFrames, index: int) -> None:
    """Restore the tokens that the policy needs whatever the survivors give, even beside blank."""
    adaptive = search.adaptive_beam
    if adaptive.is_exhaustive or adaptive.recovery_margin:
        depth = np.inf if adaptive.is_exhaustive else adaptive.recovery_margin
        cutoff = sparse.frames[np.uint64(index)].best + adaptive.log_threshold - depth
        restore_pruned_tokens(sparse, search.cursor.utterance, index, cutoff)


@inline
def _skip_blank_frame(
    cursor: Any, context_graph: ContextGraph | None, sparse: SparseFrames, index: int
) -> bool:
    """Return whether the frame has only blank, even after restoring tokens for the hotwords."""
    frame = sparse.frames[np.uint64(index)]
    if is_row_missing(sparse, cursor.utterance):
        return False
    # `blank_skip_threshold` applies only to what can be log-probabilities, and not to logits.
    if cursor.blank_skip_threshold <= frame.blank < _MAX_LOG_PROBABILITY and (
        frame.count == 0 or sparse.survivors[frame.first].score <= cursor.max_skipped_token_score
    ):
        cursor.is_after_blank = True
        return True
    if context_graph is not None:
        cutoff = frame.best - context_graph.pruning_margin
        restore_pruned_tokens(sparse, cursor.utterance, index, cutoff)
    if frame.count or is_row_missing(sparse, cursor.utterance):
        return False
    cursor.skipped_blank_score += frame.blank
    cursor.is_after_blank = True
    return True


@inline
def _begin_step(
    search: SearchState,
    expander: CharacterExpander | None,
    context_graph: ContextGraph | None,
    frame: Any,
    survivors: np.ndarray,
) -> None:
    cursor, adaptive, _, _, beam = search
    best_token = survivors[np.uint64(frame.first)].token
    cursor.had_speech |= (frame.best > frame.blank) & (best_token != cursor.separator)
    hotword_margin = 0.0 if context_graph is None else context_graph.pruning_margin
    resize_beam(adaptive, beam.state[0], hotword_margin)
    if context_graph is None and adaptive.is_greedy:
        beam.state[0].threshold = 0.0
    best_score = _get_settled_score(context_graph, beam.hypotheses[0])
    reset_candidates(beam, best_score + _get_blank_score(frame))
    if expander is not None:  # Every word can end, so no hypothesis at ROOT needs to be retained.
        beam.state[0].best_root_score = np.inf


@inline
def _restore_tokens(
    search: SearchState, context_graph: ContextGraph | None, sparse: SparseFrames, index: int
) -> _RestoreLimits:
    """Apply the pruning rule again, relative to the best token that the hypotheses could use."""
    beam, frame = search.beam, sparse.frames[np.uint64(index)]
    best_score = _get_settled_score(context_graph, beam.hypotheses[0])
    score_gap = filter_score_gap(frame.best - _get_blank_score(frame))
    for candidate in beam.candidates[: beam.state[0].candidate_count]:
        score = _get_settled_score(context_graph, candidate)
        score_gap = filter_score_gap(min(score_gap, best_score + frame.best - score))
        if not score_gap:  # Usually at the first candidate.
            break
    token_cutoff = compute_restore_cutoff(search.adaptive_beam, frame, score_gap)
    min_score = -np.inf
    if token_cutoff < np.inf:
        restore_pruned_tokens(sparse, search.cursor.utterance, index, token_cutoff)
        if context_graph is None:  # The deeper the token, the fewer hypotheses take it.
            min_score = best_score - score_gap + token_cutoff - RESTORE_SLACK
    return _RestoreLimits(score_gap, token_cutoff, min_score)


@inline
def _extend_with_survivor(
    search: SearchState,
    expander: CharacterExpander | None,
    context_graph: ContextGraph | None,
    frame: Any,
    survivor: Any,
    limits: _RestoreLimits,
) -> bool:
    """Extend the hypotheses with one token. Return False if it, and so any worse, is too low."""
    cursor, beam, token = search.cursor, search.beam, survivor.token
    count, all_below_cutoff = _list_transitions(
        search, expander, context_graph, survivor, limits.min_score
    )
    if all_below_cutoff:
        return False
    if context_graph is not None and survivor.score <= limits.token_cutoff:
        depth = frame.best - survivor.score
        count = _keep_hotword_transitions(beam, context_graph, count, token, depth)
    token_score = survivor.score + (cursor.sil_score if token == cursor.separator else 0.0)
    for index in range(count):
        transition = beam.transitions[index]
        source = beam.hypotheses[transition.source]
        score = source.score + token_score
        if transition.target == _REPEAT:
            extend_with_blank_or_repeat(search, context_graph, source, token, score)
        elif expander is None:
            extend_with_token(search, context_graph, source, transition.target, token, score)
        else:
            extend_with_letters(search, expander, context_graph, source, token, score)
    limit_candidates(beam)
    return True


@inline
def _list_transitions(
    search: SearchState,
    expander: CharacterExpander | None,
    context_graph: ContextGraph | None,
    survivor: Any,
    min_score: float,
) -> tuple[int, bool]:
    """Fill `beam.transitions` for one token. Return `(count, all_below_cutoff)`.

    This pass prefetches the targets' trie nodes and n-grams, so that their cache misses overlap.
    """
    cursor, _, trie, scorer, beam = search
    token, count, all_below_cutoff = to_int64(survivor.token), 0, True
    label = token if expander is None else expander.letters.symbols[expander.letters.starts[token]]
    repeated_token = NO_ID if cursor.is_after_blank else token
    max_gain = survivor.score + cursor.max_bonus + scorer.state[0].max_score
    if context_graph is not None:
        max_gain += context_graph.max_gain
    for index in range(beam.state[0].hypothesis_count):
        source, transition = beam.hypotheses[index], beam.transitions[np.uint64(count)]
        max_score = source.score + max(-trie.nodes[source.node].lookahead, 0.0) + max_gain
        if not is_within_beam(beam, max_score, ROOT) or source.score + survivor.score < min_score:
            continue
        child, all_below_cutoff = find_child(trie, source.node, label), False
        if context_graph is not None and child == NO_CHILD:
            context = context_graph.states[get_context_state(context_graph, source)]
            child = get_added_word_node(trie) if context.leads_to_added_word else NO_CHILD
        is_repeat = source.last_token == repeated_token
        transition.source, transition.target = index, _REPEAT if is_repeat else child
        prefetch_item(trie.nodes, child)
        count += is_repeat | (child != NO_CHILD)
    for index in range(count if len(scorer.cells) else 0):
        node = trie.nodes[beam.transitions[index].target]
        if node.ending_count:
            lm_state = beam.hypotheses[beam.transitions[index].source].lm_state
            prefetch_item(trie.endings, node.first_ending)
            prefetch_word(scorer.cells, scorer.tables, scorer.contexts, lm_state, node.lm_word)
    return count, all_below_cutoff


@inline
def _keep_hotword_transitions(
    beam: Beam, context_graph: ContextGraph, count: int, token: int, depth: float
) -> int:
    """Keep the transitions in which `token`, `depth` nats below the best, continues a hotword."""
    kept_count = 0
    for index in range(count):
        source, target = beam.transitions[index].source, beam.transitions[index].target
        context_state = get_context_state(context_graph, beam.hypotheses[source])
        if target != _REPEAT:
            context_state = match_token(context_graph, context_state, token)[0]
        beam.transitions[kept_count].source, beam.transitions[kept_count].target = source, target
        kept_count += context_graph.states[context_state].pruning_margin > depth
    return kept_count


@inline
def _extend_with_blank(
    search: SearchState,
    context_graph: ContextGraph | None,
    frame: Any,
    limits: _RestoreLimits,
) -> None:
    """Prune blank like any other token, unless ROOT would be left without a candidate."""
    beam, state, blank_score = search.beam, search.beam.state[0], _get_blank_score(frame)
    hotword_margin = 0.0 if context_graph is None else context_graph.pruning_margin
    depth = limits.score_gap + max(search.adaptive_beam.dominance_margin, hotword_margin)
    start, stop = 0, state.hypothesis_count
    is_pruned = blank_score < min(frame.best - depth, limits.token_cutoff)
    if is_pruned and not search.adaptive_beam.is_exhaustive:
        if state.best_root_score > -np.inf:
            return
        start = _find_best_at_root(beam.hypotheses, stop)
        stop = start + 1
    for index in range(start, stop):
        source = beam.hypotheses[np.uint64(index)]
        score = source.score + blank_score
        extend_with_blank_or_repeat(search, context_graph, source, search.cursor.blank, score)


@inline
def _is_step_aborted(search: SearchState) -> bool:
    scorer = search.scorer
    is_lm_buffer_full = scorer.state[0].buffer_offset >= len(scorer.contexts)
    return has_overflowed(search.beam) | is_lm_buffer_full | scorer.state[0].failed


@inline
def _end_step(
    search: SearchState, context_graph: ContextGraph | None, frame: Any, survivors: np.ndarray
) -> None:
    cursor, adaptive, _, _, beam = search
    has_enough_candidates = beam.state[0].hypothesis_count >= _MIN_HYPOTHESES_FOR_DOMINANCE
    if adaptive.dominance_margin < np.inf and has_enough_candidates and not adaptive.is_exhaustive:
        context_state_mask = pack_state_hash(context_graph, np.uint64(0), -1)
        prune_dominated_candidates(beam, adaptive.dominance_margin, context_state_mask)
    finish_step(adaptive, beam, frame, survivors)
    is_certain = frame.count == 1 and frame.blank < frame.best - adaptive.dominance_margin
    if context_graph is None and adaptive.is_memoryless and is_certain:
        beam.state[0].hypothesis_count = 1  # All end in this token, so none can overtake the best.
    cursor.is_after_blank = False


@inline
def _get_blank_score(frame: Any) -> float:
    """The floor keeps blank possible, so that the beam never becomes empty."""
    return max(float(frame.blank), frame.best + SCORE_FLOOR)


@inline
def _get_settled_score(context_graph: ContextGraph | None, hypothesis: Any) -> float:
    """Return the score without the provisional bonus of a partly matched hotword."""
    context_state = get_context_state(context_graph, hypothesis)
    return hypothesis.score - get_node_score(context_graph, context_state)


@inline
def _find_best_at_root(hypotheses: np.ndarray, count: int) -> int:
    best_index, best_score = 0, -np.inf
    for index in range(count):
        if (hypotheses[index].node == ROOT) & (hypotheses[index].score > best_score):
            best_index, best_score = index, hypotheses[index].score
    return best_index


@inline
def _write_best_path(beam: Beam, paths: Paths, utterance: int, start_frame: int) -> None:
    best = beam.candidates[_find_best_at_root(beam.candidates, beam.state[0].candidate_count)]
    header, index = begin_path(paths, utterance, best.score), to_int64(best.backpointer)
    entries = beam.backpointers
    while index != NO_ID and (entries[index].frame >= start_frame or entries[index].token == MERGE):
        prepend_backpointer(paths, header, entries[index])
        index = to_int64(entries[index].parent)
