"""The state of the CTC search, and how a token or the sentence end extends one hypothesis.

With max merging, a hypothesis's `state_hash` is that of its LM state. Log-add may sum only the
alignments of one transcript, so there it hashes all words, or in an open vocabulary all letters.

A hypothesis's score includes two provisional terms, which each transition replaces: the look-ahead
of its trie node, and the `node_score` of its state in the context graph.
"""

from typing import Any, NamedTuple

import numpy as np

from fltop.runtime.intrinsics import prefetch_item
from fltop.runtime.jit import inline, to_int64
from fltop.search.backpointers import MERGE, NO_ID
from fltop.search.beam import ROOT, Beam, add_candidate, append_backpointer, is_within_beam
from fltop.search.ctc.context_graph import (
    ContextGraph,
    get_context_state,
    get_node_score,
    mask_state_hash,
    match_sentence_end,
    match_token,
    match_word,
    pack_state_hash,
)
from fltop.search.ctc.lexicon_trie import Trie, find_child, get_added_word_node
from fltop.search.ctc.lm_state import LmScorer, advance_lm
from fltop.search.ctc.open_vocabulary import (
    MAX_BOUNDARY_FLIPS,
    CharacterExpander,
    PrefixState,
    append_letter,
    can_flip_boundary,
    finish_word,
)
from fltop.vocabulary.segmentation import extend_hash

# The constants of a search, followed by its position in the frames.
CURSOR = np.dtype(
    [
        ("blank", np.int64),
        ("separator", np.int64),  # Or NO_ID.
        ("sil_score", np.float64),
        ("max_bonus", np.float64),  # The bound on one frame's word bonuses plus sil_score.
        ("edge_token", np.int64),  # torchaudio puts silence at both ends of a path. Or NO_ID.
        ("blank_skip_threshold", np.float64),  # A log-probability of blank that counts as 0.
        ("max_skipped_token_score", np.float64),  # What such a blank leaves for another token.
        # The position, so that the search can resume after an overflow or with more frames.
        ("utterance", np.int64),
        ("is_started", np.bool_),
        ("chunk_offset", np.int64),  # Frames of this utterance consumed in this call.
        ("frames_decoded", np.int64),  # Frames of this utterance consumed in all calls.
        ("skipped_blank_score", np.float64),  # The sum over blank-only frames, for all hypotheses.
        ("is_after_blank", np.bool_),  # If set, every hypothesis's `last_token` counts as blank.
        ("had_speech", np.bool_),  # Whether a frame's best token was not blank or the separator.
    ],
    align=True,
)


class SearchState(NamedTuple):
    """All that the kernel reads and writes, apart from the frames and the resulting paths.

    Python passes `cursor` and `adaptive_beam` as arrays of one record, which Numba unboxes 100
    times faster than a record. Within the kernel they are the records themselves.
    """

    cursor: Any  # A CURSOR.
    adaptive_beam: Any  # An ADAPTIVE_BEAM.
    trie: Trie
    scorer: LmScorer
    beam: Beam


@inline
def extend_with_blank_or_repeat(
    search: SearchState, context_graph: ContextGraph | None, source: Any, token: int, score: float
) -> None:
    """Add a candidate that stays at the trie node of the hypothesis `source`.

    `score` is that of `source` plus that of `token`, here and in the next two functions.
    """
    if is_within_beam(search.beam, score, source.node):
        context_state = get_context_state(context_graph, source)
        score -= get_node_score(context_graph, context_state)
        prefix = _load_prefix(context_graph, source, score)
        _add_prefix(search.beam, context_graph, prefix, context_state, token, source.backpointer)


@inline
def extend_with_token(
    search: SearchState,
    context_graph: ContextGraph | None,
    source: Any,
    child: int,
    token: int,
    score: float,
) -> None:
    """Add a candidate at trie node `child`, and one at ROOT for each word that ends there."""
    cursor, _, trie, scorer, beam = search
    if source.node == ROOT and not _may_begin_word(trie, beam, source, token):
        return
    node, old_state = trie.nodes[child], get_context_state(context_graph, source)
    context_state, output_score = match_token(context_graph, old_state, token)
    old_lookahead, lookahead = trie.nodes[source.node].lookahead, node.lookahead
    score += output_score - get_node_score(context_graph, old_state) - old_lookahead
    # No word of the lexicon continues from `child`, but one that the hotwords add still may.
    if context_graph is not None and (lookahead == -np.inf or child == get_added_word_node(trie)):
        child = get_added_word_node(trie)
        can_continue = context_graph.states[context_state].leads_to_added_word
        lookahead = trie.nodes[child].lookahead if can_continue else np.float32(-np.inf)
    node_score = get_node_score(context_graph, context_state)
    if lookahead > -np.inf and is_within_beam(beam, score + lookahead + node_score, child):
        prefetch_item(trie.nodes, node.first_child)
        prefix = PrefixState(score + lookahead, child, to_int64(source.lm_state), source.state_hash)
        entry = append_backpointer(beam, source.backpointer, token, cursor.frames_decoded, NO_ID)
        _add_prefix(beam, context_graph, prefix, context_state, token, entry)
    for index in range(_count_endings(context_graph, node, context_state)):
        ending = _get_ending(trie, context_graph, node, context_state, index)
        next_state, output_score = match_word(context_graph, context_state, ending.word)
        next_state = old_state if ending.word == NO_ID else next_state  # Silence matches nothing.
        node_score = get_node_score(context_graph, next_state)
        max_score = score + output_score + ending.bonus + node_score + scorer.state[0].max_score
        if is_within_beam(beam, max_score, ROOT):
            prefix = _append_word(search, context_graph, source, score + output_score, ending)
            if is_within_beam(beam, prefix.score + node_score, ROOT):
                frame = cursor.frames_decoded
                entry = append_backpointer(beam, source.backpointer, token, frame, ending.word)
                _add_prefix(beam, context_graph, prefix, next_state, token, entry)


@inline
def extend_with_letters(
    search: SearchState,
    expander: CharacterExpander,
    context_graph: ContextGraph | None,
    source: Any,
    token: int,
    score: float,
) -> None:
    """Add a candidate for each way to place word boundaries among the letters of `token`.

    The back-pointer's word is `token + boundary_flips * vocab_size`, which `rescoring.py` reads.
    """
    (cursor, _, trie, scorer, beam), (starts, letters) = search, expander.letters
    old_state = get_context_state(context_graph, source)
    context_state, output_score = match_token(context_graph, old_state, token)
    old_lookahead = trie.nodes[source.node].lookahead
    score += output_score - get_node_score(context_graph, old_state) - old_lookahead
    boundary_flips, node_score = 0, get_node_score(context_graph, context_state)
    while True:
        prefix, next_flip = _load_prefix(context_graph, source, score), 0
        for index in range(starts[token + 1] - starts[token]):
            letter = letters[np.uint64(starts[token] + index)]
            bit = 1 << min(index, MAX_BOUNDARY_FLIPS)
            flips_boundary = boundary_flips & bit != 0
            if (
                index < MAX_BOUNDARY_FLIPS
                and not flips_boundary
                and can_flip_boundary(trie, expander, prefix.node, letter)
            ):
                next_flip = bit
            new_score, node, lm_state, state_hash = append_letter(
                trie, scorer, expander, prefix, letter, flips_boundary, beam.state[0].log_add
            )
            # Masked after each letter, or the hash would depend on the token boundaries.
            prefix = PrefixState(
                new_score, node, lm_state, mask_state_hash(context_graph, state_hash)
            )
            max_score = new_score + node_score + cursor.max_bonus + scorer.state[0].max_score
            if not is_within_beam(beam, max_score, node):
                break
        else:
            last_node = trie.nodes[np.uint64(prefix.node)]
            new_score = prefix.score + last_node.lookahead
            if is_within_beam(beam, new_score + node_score, prefix.node):
                prefetch_item(trie.nodes, last_node.first_child)
                prefix = PrefixState(new_score, prefix.node, prefix.lm_state, prefix.state_hash)
                word, frame = token + boundary_flips * (len(starts) - 1), cursor.frames_decoded
                entry = append_backpointer(beam, source.backpointer, token, frame, word)
                _add_prefix(beam, context_graph, prefix, context_state, token, entry)
        if not next_flip:
            return
        # Depth first: set the last bit that could be flipped, and clear the later ones.
        boundary_flips = boundary_flips & next_flip - 1 | next_flip


@inline
def extend_with_sentence_end(
    search: SearchState,
    expander: CharacterExpander | None,
    context_graph: ContextGraph | None,
    source: Any,
) -> None:
    """Add a complete hypothesis for each way in which `source` can end. One at ROOT always can."""
    cursor, _, trie, scorer, beam = search
    context_state = get_context_state(context_graph, source)
    lookahead = trie.nodes[source.node].lookahead
    score = source.score - get_node_score(context_graph, context_state) - lookahead
    if expander is not None or source.node == ROOT:
        score += match_sentence_end(context_graph, context_state)
        prefix = _load_prefix(context_graph, source, score)
        if expander is not None:
            prefix = finish_word(trie, scorer, prefix, beam.state[0].log_add)
        _add_final_candidate(search, context_graph, source, prefix, NO_ID)
    elif cursor.separator != NO_ID:  # The last word needs no separator.
        node = trie.nodes[find_child(trie, source.node, cursor.separator)]
        context_state = match_token(context_graph, context_state, cursor.separator)[0]
        for index in range(_count_endings(context_graph, node, context_state)):
            ending = _get_ending(trie, context_graph, node, context_state, index)
            output_score = match_word(context_graph, context_state, ending.word)[1]
            prefix = _append_word(search, context_graph, source, score + output_score, ending)
            _add_final_candidate(search, context_graph, source, prefix, ending.word)


@inline
def _may_begin_word(trie: Trie, beam: Beam, source: Any, token: int) -> bool:
    """Apply `Tokens.may_begin_word` to the last token of the best path to `source`."""
    if not trie.token_table[np.uint64(token)].needs_boundary:
        return True
    index = np.uint64(source.backpointer)
    while beam.backpointers[index].token == MERGE:
        index = np.uint64(beam.backpointers[index].parent)
    previous_token = beam.backpointers[index].token
    return previous_token == NO_ID or trie.token_table[np.uint64(previous_token)].boundary_after


@inline
def _load_prefix(context_graph: ContextGraph | None, source: Any, score: float) -> PrefixState:
    state_hash = mask_state_hash(context_graph, source.state_hash)
    return PrefixState(score, to_int64(source.node), to_int64(source.lm_state), state_hash)


@inline
def _count_endings(context_graph: ContextGraph | None, node: Any, context_state: int) -> int:
    added_word = NO_ID if context_graph is None else context_graph.states[context_state].added_word
    return to_int64(node.ending_count) + (added_word != NO_ID)


@inline
def _get_ending(
    trie: Trie, context_graph: ContextGraph | None, node: Any, context_state: int, index: int
) -> Any:
    # After the node's endings comes that of a word which the hotwords add to the lexicon.
    if context_graph is not None and index == node.ending_count:
        return context_graph.added_endings[context_graph.states[context_state].added_word]
    return trie.endings[np.uint64(node.first_ending + index)]


@inline
def _append_word(
    search: SearchState, context_graph: ContextGraph | None, source: Any, score: float, ending: Any
) -> PrefixState:
    old_hash = mask_state_hash(context_graph, source.state_hash)
    lm_score, lm_state, new_hash = advance_lm(
        search.scorer, source.lm_state, old_hash, ending.lm_word
    )
    if search.beam.state[0].log_add and ending.word != NO_ID:
        new_hash = extend_hash(old_hash, ending.word)
    return PrefixState(
        score + ending.bonus + lm_score, to_int64(ROOT), to_int64(lm_state), new_hash
    )


@inline
def _add_prefix(
    beam: Beam,
    context_graph: ContextGraph | None,
    prefix: PrefixState,
    context_state: int,
    last_token: int,
    backpointer: int,
) -> None:
    """Add `prefix` as a candidate, with the `node_score` of `context_state` added to its score."""
    state, cutoff = beam.state[0], beam.state[0].cutoff
    score = prefix.score + get_node_score(context_graph, context_state)
    state_hash = pack_state_hash(context_graph, prefix.state_hash, context_state)
    add_candidate(beam, score, state_hash, prefix.node, last_token, prefix.lm_state, backpointer)
    # `node_score` must not raise the cutoff: the other candidates are needed if the match fails.
    if context_graph is not None:
        state.cutoff = max(cutoff, prefix.score - state.threshold)


@inline
def _add_final_candidate(
    search: SearchState,
    context_graph: ContextGraph | None,
    source: Any,
    prefix: PrefixState,
    word: int,
) -> None:
    (cursor, _, _, scorer, beam), (score, _, lm_state, state_hash) = search, prefix
    lm_score = advance_lm(scorer, lm_state, state_hash, scorer.state[0].end_word)[0]
    score += lm_score + cursor.skipped_blank_score
    has_edge_token = source.last_token == cursor.edge_token and not cursor.is_after_blank
    token = NO_ID if has_edge_token else cursor.edge_token
    entry = append_backpointer(beam, source.backpointer, token, cursor.frames_decoded, word)
    add_candidate(beam, score, mask_state_hash(context_graph, state_hash), ROOT, 0, 0, entry)
