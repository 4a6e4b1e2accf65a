"""An open vocabulary: the trie is over letters, and each token is expanded into its letters.

By default a word ends at a space and nowhere else. The search may flip that in two cases. Next to a
letter of an unspaced script, a word may end without a space. And an unknown word may continue
across a space, so that the LM gains nothing by deleting the space between two unknown words. A path
records its flips as a bit mask for each token, with one bit for each letter.

If the model marks ideographs, a space after an unspaced letter is skipped. The next letter's flip
then decides whether the word ends there.
"""

from typing import NamedTuple

import numpy as np

from fltop.runtime.jit import inline, to_int64
from fltop.search.beam import ROOT
from fltop.search.ctc.lexicon_trie import Trie, find_child, get_unknown_word_nodes
from fltop.search.ctc.lm_state import LmScorer, advance_lm
from fltop.vocabulary.lm_vocabulary import SPACE_LETTER
from fltop.vocabulary.segmentation import Spellings, extend_hash

MAX_BOUNDARY_FLIPS = 10  # Bits of the mask, which shares a back-pointer's 31 with the token's id.

LETTER = np.dtype(
    [
        ("unknown_score", np.float32),  # Its score in a word that has left the trie.
        ("is_unspaced", np.bool_),
    ],
    align=True,
)


class CharacterExpander(NamedTuple):
    letters: Spellings  # The letter ids of each token.
    alphabet: np.ndarray  # A LETTER for each letter id.
    marks_ideographs: bool  # As in `Tokens`.


class PrefixState(NamedTuple):
    """A hypothesis while it is being extended, without its state in the context graph."""

    score: float
    node: int
    lm_state: int
    state_hash: np.uint64


@inline
def can_flip_boundary(trie: Trie, expander: CharacterExpander, node: int, letter: int) -> bool:
    after_space = get_unknown_word_nodes(trie)[1]
    if letter == SPACE_LETTER:
        is_skipped = _is_space_skipped(trie, expander, node)
        return not is_skipped and find_child(trie, node, letter) == after_space
    is_unspaced = expander.alphabet[np.uint64(letter)].is_unspaced
    return (
        (is_unspaced | _ends_unspaced(trie, expander, node))
        & (node != ROOT)
        & (node != after_space)
    )


@inline
def _ends_unspaced(trie: Trie, expander: CharacterExpander, node: int) -> bool:
    last_letter = expander.alphabet[trie.nodes[np.uint64(node)].token]
    return last_letter.is_unspaced | (node == get_unknown_word_nodes(trie)[2])


@inline
def _is_space_skipped(trie: Trie, expander: CharacterExpander, node: int) -> bool:
    if node == ROOT or node == get_unknown_word_nodes(trie)[1]:
        return True
    return expander.marks_ideographs and _ends_unspaced(trie, expander, node)


@inline
def append_letter(
    trie: Trie,
    scorer: LmScorer,
    expander: CharacterExpander,
    prefix: PrefixState,
    letter: int,
    flips_boundary: bool,
    log_add: bool,
) -> PrefixState:
    inside_unknown, _, after_unspaced = get_unknown_word_nodes(trie)
    is_space = letter == SPACE_LETTER
    if is_space and _is_space_skipped(trie, expander, prefix.node):
        return prefix
    if is_space != flips_boundary:
        prefix = finish_word(trie, scorer, prefix, log_add)
        if is_space:
            return prefix
    score, node = prefix.score, to_int64(find_child(trie, prefix.node, letter))
    if node == inside_unknown or is_space:
        record = expander.alphabet[np.uint64(letter)]
        score, node = score + record.unknown_score, after_unspaced if record.is_unspaced else node
    state_hash = extend_hash(prefix.state_hash, letter) if log_add else prefix.state_hash
    return PrefixState(score, node, prefix.lm_state, state_hash)


@inline
def finish_word(trie: Trie, scorer: LmScorer, prefix: PrefixState, log_add: bool) -> PrefixState:
    if prefix.node == ROOT:
        return prefix
    end_node = trie.nodes[np.uint64(find_child(trie, prefix.node, SPACE_LETTER))]
    ending = trie.endings[end_node.first_ending]
    lm_score, lm_state, state_hash = advance_lm(
        scorer, prefix.lm_state, prefix.state_hash, ending.lm_word
    )
    if log_add:
        state_hash = extend_hash(prefix.state_hash, len(trie.token_table))  # No letter has this id.
    score = prefix.score + lm_score + ending.bonus
    return PrefixState(score, to_int64(ROOT), to_int64(lm_state), state_hash)
