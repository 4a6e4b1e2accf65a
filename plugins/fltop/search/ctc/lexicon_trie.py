"""The lexicon as a trie of tokens, with unigram LM look-ahead. Nodes are in breadth-first order."""

from typing import NamedTuple

import numpy as np

from fltop.runtime.intrinsics import count_set_bits
from fltop.runtime.jit import inline, to_int64
from fltop.search.backpointers import NO_ID
from fltop.search.beam import ROOT
from fltop.vocabulary.lexicon import Lexicon
from fltop.vocabulary.tokens import Tokens

NO_CHILD = 0  # The root is no node's child.
_EXTRA_NODES = 4  # After the tree come three nodes for unknown words, and one for hotwords.

NODE = np.dtype(
    [
        ("child_bits", np.uint64),  # Bit `token % 64` is set for each child.
        ("first_child", np.uint32),  # Children are contiguous, sorted by (token % 64, token).
        ("first_ending", np.uint32),
        ("ending_count", np.uint32),
        ("lm_word", np.int32),  # That of the first ending, to prefetch its n-grams.
        ("token", np.uint32),
        # The best weighted unigram score of a longer word, or -inf. A hypothesis's score includes
        # it until the word ends, so that unfinished words are comparable with finished ones.
        ("lookahead", np.float32),
    ],
    align=True,
)

# A word that ends at a node. Silence between words is an ending whose word and lm_word are NO_ID.
ENDING = np.dtype([("word", np.int32), ("lm_word", np.int32), ("bonus", np.float64)], align=True)

TOKEN_ENTRY = np.dtype(
    [
        ("root_child", np.uint32),  # The root has too many children for a binary search.
        # For any other node that lacks a child with this token: NO_CHILD, or a node of the
        # unknown word if that is allowed.
        ("fallback_child", np.uint32),
        ("label", np.uint32),  # The token's id in spellings, which differs if its name is repeated.
        # If set, the token can begin a word only after no token or after one with `boundary_after`.
        ("needs_boundary", np.bool_),
        ("boundary_after", np.bool_),
    ],
    align=True,
)

Level = tuple[np.ndarray, np.ndarray]  # The parent and the token of each node at one depth.


class Trie(NamedTuple):
    nodes: np.ndarray
    endings: np.ndarray
    token_table: np.ndarray  # A TOKEN_ENTRY for each token.


class WordScores(NamedTuple):
    """Each array has an item for each word of a lexicon, and then one for the unknown word."""

    lm_words: np.ndarray  # NO_ID without an LM.
    bonuses: np.ndarray  # -inf rules out the unknown word.
    lookaheads: np.ndarray


@inline
def find_child(trie: Trie, parent: int, token: int) -> int:
    """Return the index of the node that follows `parent` with `token`, or NO_CHILD."""
    node, entry = trie.nodes[parent], trie.token_table[token]
    token = to_int64(entry.label)
    bit = np.uint64(1) << np.uint64(token & 63)
    # With up to 64 tokens this is the child, without a branch; with more, it is a lower bound.
    child = node.first_child + count_set_bits(node.child_bits & (bit - np.uint64(1)))
    exists = node.child_bits & bit != 0
    if len(trie.token_table) > 64 and exists and parent != ROOT:
        stop = np.int64(trie.nodes[parent + 1].first_child)
        while stop - child > 1 and trie.nodes[child].token != token:
            middle = (child + stop) >> 1
            if _get_sort_key(trie.nodes[middle].token) <= _get_sort_key(token):
                child = middle
            else:
                stop = middle
        exists = trie.nodes[child].token == token
    root_child, fallback_child = entry.root_child, entry.fallback_child
    return root_child if parent == ROOT else child if exists else fallback_child


@inline
def get_unknown_word_nodes(trie: Trie) -> tuple[int, int, int]:
    """Return the nodes inside an unknown word, after its separator, and where it may also end."""
    first = len(trie.nodes) - _EXTRA_NODES
    return first, first + 1, first + 2


@inline
def get_added_word_node(trie: Trie) -> int:
    """Return the node inside any word that only the hotwords contain."""
    return len(trie.nodes) - 1


@inline
def _get_sort_key(token: int) -> int:
    return (token & 63) << 20 | token


def build_trie(lexicon: Lexicon, tokens: Tokens, scores: WordScores, skips_silence: bool) -> Trie:
    """Build the trie of the spellings in `lexicon`, with the words' `scores`.

    With `skips_silence`, each of `tokens.silences` may also occur between words.
    """
    silences = tokens.silences if skips_silence else []
    word_ids = np.append(lexicon.word_ids, np.full(len(silences), NO_ID)).astype(np.int32)
    starts = np.append(lexicon.starts, lexicon.starts[-1] + 1 + np.arange(len(silences)))
    token_ids = np.append(lexicon.tokens, np.array(silences, lexicon.tokens.dtype))
    levels, end_nodes = _build_levels(starts, token_ids, len(tokens.names))
    del starts, token_ids  # This lowers the peak memory, which the nodes dominate.
    first_tokens = levels[0][1]
    token_table = np.zeros(len(tokens.names), TOKEN_ENTRY)
    token_table["root_child"][first_tokens] = 1 + np.arange(len(first_tokens))
    nodes = _link_nodes(levels, end_nodes, word_ids, scores)
    lookaheads, unknown_id = nodes["lookahead"], len(lexicon.words)
    if scores.bonuses[unknown_id] > -np.inf:
        inner, ends = _add_unknown_word(nodes[:-_EXTRA_NODES], token_table, tokens, end_nodes)
        lookaheads[inner] = np.maximum(lookaheads[inner], scores.lookaheads[unknown_id])
        end_nodes = np.append(end_nodes, ends)
        word_ids = np.append(word_ids, np.full(len(ends), unknown_id))
    # The last node is that of the hotwords' added words, which count as the rarest word.
    lookaheads[ROOT], lookaheads[-1] = 0, scores.lookaheads[:unknown_id].min()
    token_table["label"] = np.arange(len(token_table))
    token_table[list(tokens.duplicates)] = token_table[list(tokens.duplicates.values())]
    if lexicon.has_unmarked_spellings:
        token_table["needs_boundary"] = np.logical_not(tokens.boundary_before)
        token_table["boundary_after"] = tokens.boundary_after
    return Trie(nodes, _build_endings(nodes, end_nodes, word_ids, scores), token_table)


def enable_multiword_unknowns(trie: Trie) -> None:
    """Give the node after an unknown word's separator a look-ahead, so that it is no dead end."""
    lookaheads = trie.nodes["lookahead"][-_EXTRA_NODES:]
    lookaheads[1] = lookaheads[0]


def _build_levels(
    starts: np.ndarray, token_ids: np.ndarray, vocab_size: int
) -> tuple[list[Level], np.ndarray]:
    """Return the tree's levels, and the end node of each `token_ids[starts[i] : starts[i + 1]]`.

    This is an MSD radix sort. A spelling's key is its current node followed by as many of its next
    tokens as fit in 63 bits, so that one sort serves several levels.
    """
    # Digits are tokens in the order of a node's children. Digit 0 pads a finished spelling.
    digit_tokens = np.append(0, np.argsort(np.arange(vocab_size) & 63, kind="stable"))
    digit_tokens = digit_tokens.astype(np.min_scalar_type(vocab_size))
    bits = vocab_size.bit_length()  # Per digit.
    digits = (digit_tokens[1:].argsort() + 1).astype(digit_tokens.dtype)
    levels: list[Level] = []
    remaining, node_count = np.diff(starts).astype(np.int32), 1
    end_nodes, nodes = np.empty_like(remaining), np.full_like(remaining, ROOT)
    rows = np.arange(len(remaining), dtype=np.int32)  # The unfinished spellings.
    while len(rows):
        keys, offsets = nodes.astype(np.int64), starts[rows] + len(levels)
        digit_count = min((63 - node_count.bit_length()) // bits, int(remaining.max()))
        for index in range(digit_count):
            keys <<= bits
            keys |= digits[token_ids.take(offsets + index, mode="clip")] * (remaining > index)
        order = keys.argsort()
        keys, rows, nodes, remaining = keys[order], rows[order], nodes[order], remaining[order]
        del offsets, order
        for index in range(digit_count):
            prefixes = keys >> bits * (digit_count - 1 - index)
            is_new = _mark_run_starts(prefixes)
            new = np.flatnonzero(is_new)
            levels.append((nodes[new], digit_tokens[prefixes[new] & (1 << bits) - 1]))
            nodes = is_new.cumsum(dtype=np.int32) + (node_count - 1)
            node_count += len(new)
            remaining -= 1
            finished, mask = np.flatnonzero(remaining == 0), remaining > 0
            end_nodes[rows[finished]] = nodes[finished]
            keys, rows, nodes, remaining = keys[mask], rows[mask], nodes[mask], remaining[mask]
    return levels, end_nodes


def _link_nodes(
    levels: list[Level], end_nodes: np.ndarray, word_ids: np.ndarray, scores: WordScores
) -> np.ndarray:
    """Return the nodes, complete except for their endings. This consumes `levels`, leaves first."""
    stop = 1 + sum(len(parents) for parents, _ in levels)
    nodes = np.zeros(stop + _EXTRA_NODES, NODE)
    nodes["lookahead"], nodes["first_child"] = -np.inf, stop
    lookaheads = nodes["lookahead"]
    word_scores = np.append(scores.lookaheads, -np.inf).astype(np.float32)  # The last is NO_ID's.
    # Until its level is processed, a node's look-ahead holds the best word that ends there.
    np.maximum.at(lookaheads, end_nodes, word_scores[word_ids])
    inner, child_scores = np.empty(0, np.int32), np.empty(0, np.float32)
    while levels:
        parents, tokens = levels.pop()
        start, first_children = stop - len(parents), np.flatnonzero(_mark_run_starts(parents))
        subtree_scores = lookaheads[start:stop].copy()
        subtree_scores[inner - start] = np.maximum(subtree_scores[inner - start], child_scores)
        lookaheads[start:stop], lookaheads[inner] = -np.inf, child_scores
        inner = parents[first_children]
        child_scores = np.maximum.reduceat(subtree_scores, first_children)
        nodes["token"][start:stop], nodes["first_child"][inner] = tokens, start + first_children
        bits = np.uint64(1) << (tokens & 63).astype(np.uint64)
        nodes["child_bits"][inner], stop = np.bitwise_or.reduceat(bits, first_children), start
    # A leaf's empty range of children starts where the next node's range does.
    np.minimum.accumulate(nodes["first_child"][::-1], out=nodes["first_child"][::-1])
    return nodes


def _mark_run_starts(values: np.ndarray) -> np.ndarray:
    return np.append(True, values[1:] != values[:-1])


def _add_unknown_word(
    nodes: np.ndarray, token_table: np.ndarray, tokens: Tokens, end_nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Make every spelling that the lexicon lacks a spelling of the unknown word.

    Return the nodes from which it can continue, and those at which it ends.
    """
    inside, after_separator, inside_or_end = len(nodes) + np.arange(3)
    inner, ends = np.arange(1, len(nodes)), np.delete(np.arange(len(nodes)), end_nodes)[1:]
    fallbacks = token_table["fallback_child"]
    if tokens.separator is not None and np.isin(nodes["token"][end_nodes], tokens.silences).all():
        fallbacks[:], fallbacks[tokens.separator] = inside, after_separator
        inner, ends, first_nodes = ends, ends[:0], fallbacks
    else:  # Without closing separators, a word may end after any of its tokens.
        has_mark = np.array([text[:1] == " " for text in tokens.texts])
        has_mark[[tokens.blank, *tokens.silences]] = False
        fallbacks[:] = np.where(has_mark, NO_CHILD, inside_or_end)
        first_nodes = np.where(has_mark | ~has_mark.any(), inside_or_end, NO_CHILD)
        fallbacks[tokens.silences] = NO_CHILD
    is_missing = token_table["root_child"] == NO_CHILD
    token_table["root_child"][is_missing] = first_nodes[is_missing]
    return np.r_[inner, inside, inside_or_end], np.r_[ends, after_separator, inside_or_end]


def _build_endings(
    nodes: np.ndarray, end_nodes: np.ndarray, word_ids: np.ndarray, scores: WordScores
) -> np.ndarray:
    """Return the endings, sorted by node, and link `nodes` to them."""
    pairs = np.sort(end_nodes.astype(np.int64) << 32 | word_ids + 1)
    pairs = pairs[_mark_run_starts(pairs)]  # A repeated line of the lexicon must not count twice.
    words, node_ids = pairs.astype(np.int32) - 1, (pairs >> 32).astype(np.int32)
    del pairs
    first_endings = np.flatnonzero(_mark_run_starts(node_ids))
    node_ids = node_ids[first_endings]
    nodes["first_ending"][node_ids] = first_endings
    nodes["ending_count"][node_ids] = np.diff(first_endings, append=len(words))
    endings = np.empty(len(words), ENDING)
    endings["word"] = words
    endings["lm_word"], endings["bonus"] = scores.lm_words[words], scores.bonuses[words]
    endings[words == NO_ID] = NO_ID, NO_ID, 0
    nodes["lm_word"][node_ids] = endings["lm_word"][first_endings]
    return endings
