"""The terms of the objective in `beam_search.py`, evaluated for one finished path.

The search keeps only a path's total score. The kernels here replay the path through the functions
that the search calls, so the rules for hotwords and for an open vocabulary are written once.
"""

from functools import cached_property

import numpy as np

from fltop.lm.callback import REPLY, CallbackModel, CallbackSession
from fltop.lm.ngram import CONTEXT
from fltop.options import SearchOptions
from fltop.pruning.sparse_frames import SCORE_FLOOR
from fltop.runtime.jit import kernel, skip_type_dispatch, to_int64
from fltop.search.backpointers import NO_ID
from fltop.search.beam import ROOT
from fltop.search.ctc.context_graph import (
    CompiledHotwords,
    ContextGraph,
    get_start_state,
    has_word_arc,
    match_sentence_end,
    match_token,
    match_word,
)
from fltop.search.ctc.lexicon_trie import Trie
from fltop.search.ctc.lm_state import LmScorer, advance_lm, create_lm_scorer, reset_lm_states
from fltop.search.ctc.model import SearchModel
from fltop.search.ctc.open_vocabulary import (
    MAX_BOUNDARY_FLIPS,
    CharacterExpander,
    PrefixState,
    append_letter,
    finish_word,
)
from fltop.vocabulary.lm_vocabulary import SPACE_LETTER
from fltop.vocabulary.segmentation import SPACE

_LM_STATE_COUNT = 4  # They form a ring buffer, since only the latest state is read.


class PathRescorer:
    """In its methods, `aligned` is a path as an array of `alignment.tokens.ALIGNED_TOKEN`."""

    def __init__(self, model: SearchModel, options: SearchOptions) -> None:
        self._model, self._options = model, options

    def compute_non_acoustic_score(
        self, hotwords: CompiledHotwords | None, aligned: np.ndarray
    ) -> float:
        model, tokens, words = self._model, aligned["token"], aligned["word"].copy()
        if model.expander:
            total = self._replay_letters(words, self._options["lm_weight"], joins_unknowns=True)
        else:
            total = self._options["lm_weight"] * self.compute_lm_score(hotwords, aligned)
            total += self._get_lm_words_and_bonuses(hotwords, words)[1].sum()
        separator = NO_ID if model.tokens.separator is None else model.tokens.separator
        if hotwords:
            labels = model.trie.token_table["label"][tokens] if model.lexicon else tokens
            # With a lexicon, a tag between words is silence, which matches nothing.
            is_matched = (words != NO_ID) | ~np.isin(tokens, model.tokens.tags)
            total += _sum_hotword_weights(
                hotwords.context_graph,
                labels[is_matched].astype(tokens.dtype),
                words[is_matched],
                separator,
            )
        if sil_score := self._options["sil_score"]:
            silences = aligned[tokens == separator]
            total += sil_score * (silences["end"] - silences["start"]).sum()
        return float(total)

    def compute_lm_score(self, hotwords: CompiledHotwords | None, aligned: np.ndarray) -> float:
        """Return the unweighted log10 score. Unlike the search, it counts every unknown word."""
        lm, words = self._model.lm, aligned["word"].copy()
        if self._model.expander:
            bonuses = self._replay_letters(words, 0.0, joins_unknowns=False)
            return self._replay_letters(words, 1.0, joins_unknowns=False) - bonuses
        lm_words = self._get_lm_words_and_bonuses(hotwords, words)[0]
        return float(np.maximum(lm.score_sentence(lm_words), SCORE_FLOOR).sum()) if lm else 0.0

    def _get_lm_words_and_bonuses(
        self, hotwords: CompiledHotwords | None, words: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        model, word_ids = self._model, words[words != NO_ID]
        lm_words, bonuses = (table.take(word_ids, mode="clip") for table in model.scores[:2])
        if hotwords and (is_added := word_ids >= len(model.words)).any():
            endings = hotwords.context_graph.added_endings[word_ids[is_added] - len(model.words)]
            lm_words[is_added], bonuses[is_added] = endings["lm_word"], endings["bonus"]
        return lm_words, bonuses

    @cached_property
    def _scorer(self) -> LmScorer:
        return create_lm_scorer(self._model.lm, self._options["lm_weight"])

    def _replay_letters(self, words: np.ndarray, lm_weight: float, joins_unknowns: bool) -> float:
        # Each call has separate mutable arrays, because threads share this object.
        model, (state, cells, tables, *_) = self._model, self._scorer
        contexts = np.empty(_LM_STATE_COUNT * (len(tables) - 1), CONTEXT)
        scorer = LmScorer(state.copy(), cells, tables, contexts, np.empty(1, REPLY))
        assert model.expander is not None
        arguments = model.trie, scorer, model.expander, words, float(lm_weight), joins_unknowns
        if not isinstance(model.lm, CallbackModel):
            return _score_letters(*arguments)
        with CallbackSession.lock:
            session = CallbackSession(model.lm.lm, scorer.reply)
            scorer.state["callback"] = session.address
            score = _score_letters(*arguments)
        if session.errors:
            raise session.errors[0]
        return score


@skip_type_dispatch
@kernel
def _score_letters(
    trie: Trie,
    scorer: LmScorer,
    expander: CharacterExpander,
    words: np.ndarray,
    lm_weight: float,
    joins_unknowns: bool,
) -> float:
    """Return the weighted LM score plus the word bonuses of a path in an open vocabulary.

    `words` are as `extend_with_letters` records them. Without `joins_unknowns`, every space ends a
    word, even where the search continued an unknown word across it.
    """
    state, (starts, letters) = scorer.state[0], expander.letters
    state.weight = lm_weight
    lm_state, state_hash = reset_lm_states(scorer)
    prefix = PrefixState(0.0, to_int64(ROOT), to_int64(lm_state), state_hash)
    for word in words:
        if word == NO_ID:
            continue
        boundary_flips, token = divmod(to_int64(word), len(starts) - 1)
        for index in range(starts[token + 1] - starts[token]):
            letter = letters[starts[token] + index]
            flips_boundary = index < MAX_BOUNDARY_FLIPS and boundary_flips >> index & 1 == 1
            flips_boundary &= joins_unknowns or letter != SPACE_LETTER
            prefix = append_letter(trie, scorer, expander, prefix, letter, flips_boundary, False)
            state.buffer_offset %= len(scorer.contexts)
    score, _, lm_state, state_hash = finish_word(trie, scorer, prefix, False)
    state.buffer_offset %= len(scorer.contexts)
    return score + advance_lm(scorer, lm_state, state_hash, state.end_word)[0]


@kernel
def _sum_hotword_weights(
    graph: ContextGraph, tokens: np.ndarray, words: np.ndarray, separator: int
) -> float:
    """`words[i]` is the word that ends with `tokens[i]`, or NO_ID."""
    state, total, is_in_word = get_start_state(graph), 0.0, False
    for index in range(len(tokens)):
        token, word = tokens[index], words[index]
        if token == separator and word == NO_ID and not is_in_word:  # Silence between words.
            continue
        state, score = match_token(graph, state, token)
        total, is_in_word = total + score, word == NO_ID
        if word != NO_ID and graph.boundary != SPACE:
            if separator != NO_ID and not has_word_arc(graph, state, word):
                state = match_token(graph, state, separator)[0]  # The last word may lack it.
            state, score = match_word(graph, state, word)
            total += score
    return total + (match_sentence_end(graph, state) if graph.boundary == SPACE else 0.0)
