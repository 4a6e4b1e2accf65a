"""The LM as the compiled search uses it: n-gram tables, a callback, or none.

The state of an n-gram LM is the offset of `order` CONTEXT records in a bump-allocated buffer.
"""

from typing import NamedTuple

import numpy as np

from fltop.lm import LanguageModel
from fltop.lm.callback import END_OF_SENTENCE, REPLY
from fltop.lm.ngram import CONTEXT, NO_WORD, NgramModel, score_word
from fltop.lm.tables import TABLE
from fltop.pruning.sparse_frames import SCORE_FLOOR
from fltop.runtime.intrinsics import call_address
from fltop.runtime.jit import inline
from fltop.search.backpointers import NO_ID

SCORER_STATE = np.dtype(
    [
        ("weight", np.float64),
        ("max_score", np.float64),  # The bound on a weighted score, which saves look-ups.
        ("begin_word", np.int64),
        ("end_word", np.int64),
        ("callback", np.int64),  # A function's address, or 0.
        ("buffer_offset", np.int64),  # The first free record of `contexts`.
        ("failed", np.bool_),  # Whether the LM has raised, or returned NaN or +inf.
    ],
    align=True,
)

_INITIAL_LM_STATES = 1 << 12


class LmScorer(NamedTuple):
    state: np.ndarray  # One SCORER_STATE.
    cells: np.ndarray  # This and `tables` are those of the `NgramModel`.
    tables: np.ndarray
    contexts: np.ndarray
    reply: np.ndarray  # One REPLY, which the callback fills.


def create_lm_scorer(lm: LanguageModel | None, weight: float) -> LmScorer:
    state = np.zeros(1, SCORER_STATE)
    state["weight"], state["max_score"] = weight, 0 if weight >= 0 else np.inf
    if isinstance(lm, NgramModel):
        state["begin_word"], state["end_word"] = lm.get_word_ids(["<s>", "</s>"])
    else:
        state["begin_word"] = NO_ID
        state["end_word"], state["max_score"] = (END_OF_SENTENCE, np.inf) if lm else (NO_ID, 0)
        lm = NgramModel(np.empty(0, np.uint32), np.empty(2, TABLE), 0, b"")
    contexts = np.empty(_INITIAL_LM_STATES * lm.order, CONTEXT)
    return LmScorer(state, lm.get_read_only_cells(), lm.tables, contexts, np.zeros(1, REPLY))


def compact_lm_states(scorer: LmScorer, hypotheses: np.ndarray, has_advanced: bool) -> LmScorer:
    """Keep only the LM states of `hypotheses`, and update their offsets.

    The buffer grows if they fill an eighth of it, or unless the search `has_advanced` by a frame
    since the last compaction.
    """
    order, buffer = len(scorer.tables) - 1, scorer.contexts.view(np.uint64)
    live = buffer.reshape(-1, order)[hypotheses["lm_state"] // order].ravel()
    if not has_advanced or 8 * len(live) > len(buffer):
        buffer = np.empty(2 * max(len(buffer), len(live)), np.uint64)
    buffer[: len(live)] = live
    hypotheses["lm_state"] = np.arange(len(hypotheses)) * order
    scorer.state["buffer_offset"] = len(live)
    return scorer._replace(contexts=buffer.view(CONTEXT))


@inline
def reset_lm_states(scorer: LmScorer) -> tuple[int, np.uint64]:
    """Free all LM states. Return the state at the start of a sentence, and its hash."""
    scorer.contexts[0].word = NO_WORD
    scorer.state[0].buffer_offset = len(scorer.tables) - 1
    _, lm_state, state_hash = advance_lm(scorer, 0, np.uint64(0), scorer.state[0].begin_word)
    return lm_state, state_hash


@inline
def advance_lm(
    scorer: LmScorer, lm_state: int, state_hash: np.uint64, word: int
) -> tuple[float, int, np.uint64]:
    """Return the weighted score of `word` (or 0 for NO_ID), the next state, and its hash."""
    state = scorer.state[0]
    if word == NO_ID:
        return 0.0, lm_state, state_hash
    if state.callback:
        reply = scorer.reply[0]
        reply.score = np.nan  # It stays NaN if the callback raises.
        call_address(state.callback, lm_state, word)
        score, next_state, state_hash = reply.score, reply.state, np.uint64(reply.state)
    else:
        order = len(scorer.tables) - 1
        # On overflow this overwrites the last state, and the step is aborted.
        next_state = min(state.buffer_offset, len(scorer.contexts) - order)
        state.buffer_offset += order
        score, state_hash = score_word(
            scorer.cells, scorer.tables, scorer.contexts, lm_state, word, next_state
        )
    if not score < -SCORE_FLOOR:
        state.failed, score = True, 0.0
    return state.weight * max(score, SCORE_FLOOR), next_state, state_hash
