"""Hotwords as an Aho-Corasick automaton over a path's letters, like sherpa-onnx's ContextGraph.

A hypothesis's context state is the longest suffix of its letters that is a prefix of a pattern.
Completing a pattern adds its weight, as `output_score`. Until then the score includes a fraction of
that weight as `node_score`, which keeps it in the beam and is removed if the match fails.

Without hotwords the graph is None, and these functions compile to nothing. They then return -0.0,
because the compiler can remove an addition of that, but not one of +0.0.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fltop.runtime.jit import inline, kernel, to_int64
from fltop.runtime.validation import logger
from fltop.search.backpointers import NO_ID
from fltop.search.ctc.lexicon_trie import ENDING
from fltop.search.ctc.model import SearchModel
from fltop.vocabulary.normalization import (
    IDEOGRAPHIC,
    PUNCTUATION,
    UNSPACED,
    TextNormalizer,
    build_target_normalizer,
    detect_case,
    format_word_list,
    map_batched,
    normalize_unicode,
    sample_words,
)
from fltop.vocabulary.segmentation import (
    NO_LETTER,
    SPACE,
    Spellings,
    Transliterator,
    encode_code_points,
    isolate_ideographs,
)
from fltop.vocabulary.tokens import decode_escaped_bytes

NO_MATCH = 0  # The root state.
# Symbols are code points. With a lexicon, a word's letters are followed by FIRST_WORD + its id,
# which distinguishes homophones, and then by WORD_BOUNDARY.
WORD_BOUNDARY, FIRST_WORD = 0x110000, 0x110001

# The context state is the top 22 bits of a hypothesis's `state_hash`, so only equal states merge.
_HASH_BITS, _HASH_MASK = np.uint64(42), np.uint64((1 << 42) - 1)
_MAX_SYMBOLS = 4_000_000
_MAX_PRUNING_MARGIN = 30.0  # Nats. Lower scores are noise, and every token would be restored.
_MAX_SPELLINGS = 1000  # Of one phrase.


_PATTERN = np.dtype(
    [
        ("start", np.int64),  # Its offset in the array of symbols.
        ("length", np.int64),
        ("weight", np.float64),
        ("pruning_margin", np.float64),  # Its tokens are restored down to this below the best.
        ("added_word", np.int64),  # The index of the out-of-lexicon word that it spells, or NO_ID.
        ("state", np.int64),  # Scratch memory for `_insert_patterns`.
    ],
    align=True,
)

_CONTEXT_STATE = np.dtype(
    [
        ("symbol_bits", np.uint64),  # Bit `symbol % 64` is set for each arc.
        ("output_score", np.float64),
        ("node_score", np.float32),
        ("pruning_margin", np.float32),
        ("fail", np.uint32),  # The state of the longest proper suffix.
        ("added_word", np.int32),  # The added word whose letters end here, or NO_ID.
        ("leads_to_added_word", np.bool_),
        ("is_after_space", np.bool_),
    ],
    align=True,
)

_CONTEXT_ARC = np.dtype([("key", np.uint64), ("target", np.int64)], align=True)


class ContextGraph(NamedTuple):
    states: np.ndarray
    arcs: np.ndarray  # A hash table with linear probing. A free slot's target is NO_MATCH.
    letters: Spellings  # The code points of each token.
    added_endings: np.ndarray  # An ENDING for each word that the hotwords add to the lexicon.
    boundary: int  # WORD_BOUNDARY with a lexicon, and otherwise SPACE.
    max_gain: float  # The bound on what one token adds to a score.
    pruning_margin: float  # The maximum over all patterns.


@inline
def get_start_state(graph: ContextGraph | None) -> int:
    return NO_MATCH if graph is None else _match_symbol(graph, NO_MATCH, graph.boundary)[0]


@inline
def get_context_state(graph: ContextGraph | None, hypothesis: Any) -> int:
    return NO_MATCH if graph is None else to_int64(hypothesis.state_hash >> _HASH_BITS)


@inline
def mask_state_hash(graph: ContextGraph | None, state_hash: np.uint64) -> np.uint64:
    return state_hash if graph is None else state_hash & _HASH_MASK


@inline
def pack_state_hash(graph: ContextGraph | None, state_hash: np.uint64, state: int) -> np.uint64:
    return state_hash if graph is None else state_hash & _HASH_MASK | np.uint64(state) << _HASH_BITS


@inline
def get_node_score(graph: ContextGraph | None, state: int) -> float:
    return -0.0 if graph is None else float(graph.states[np.uint64(state)].node_score)


@inline
def match_token(graph: ContextGraph | None, state: int, token: int) -> tuple[int, float]:
    """Return the state after `token`, and the total weight of the patterns that it completes."""
    total_score = -0.0
    if graph is not None:
        for index in range(graph.letters.starts[token], graph.letters.starts[token + 1]):
            state, score = _match_symbol(graph, state, graph.letters.symbols[np.uint64(index)])
            total_score += score
    return state, total_score


@inline
def match_word(graph: ContextGraph | None, state: int, word: int) -> tuple[int, float]:
    """Like `match_token`, for the end of lexicon word `word`."""
    if graph is None or graph.boundary == SPACE:
        return state, -0.0
    state = _follow_symbol(graph.states, graph.arcs, state, FIRST_WORD + word)
    return _match_symbol(graph, state, WORD_BOUNDARY)


@inline
def match_sentence_end(graph: ContextGraph | None, state: int) -> float:
    """Return the weight of the patterns that lack only a final space."""
    return -0.0 if graph is None else _match_symbol(graph, state, SPACE)[1]


@inline
def has_word_arc(graph: ContextGraph, state: int, word: int) -> bool:
    return _find_arc(graph.arcs, state, FIRST_WORD + word).target != NO_MATCH


@inline
def _match_symbol(graph: ContextGraph, state: int, symbol: int) -> tuple[int, float]:
    if symbol == graph.boundary and graph.states[np.uint64(state)].is_after_space:
        return state, 0.0
    state = _follow_symbol(graph.states, graph.arcs, state, symbol)
    return state, graph.states[np.uint64(state)].output_score


@inline
def _follow_symbol(states: np.ndarray, arcs: np.ndarray, state: int, symbol: int) -> int:
    while True:
        if states[np.uint64(state)].symbol_bits & _get_symbol_bit(symbol):
            target = _find_arc(arcs, state, symbol).target
            if target != NO_MATCH:
                return target
        if state == NO_MATCH:
            return state
        state = to_int64(states[np.uint64(state)].fail)


@inline
def _find_arc(arcs: np.ndarray, state: int, symbol: int) -> Any:
    """Return the arc from `state` with `symbol`, or else the free slot for it."""
    key, mask = _make_arc_key(state, symbol), np.uint64(len(arcs) - 1)
    slot = (key * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(40) & mask
    while arcs[slot].key != key and arcs[slot].target != NO_MATCH:
        slot = (slot + np.uint64(1)) & mask
    return arcs[slot]


@inline
def _make_arc_key(state: int, symbol: int) -> np.uint64:
    return np.uint64(symbol << 22 | state)


@inline
def _get_symbol_bit(symbol: int) -> np.uint64:
    return np.uint64(1) << np.uint64(symbol & 63)


class CompiledHotwords(NamedTuple):
    context_graph: ContextGraph
    added_words: list[str]  # Those that the lexicon lacks. Their ids follow the model's.


@dataclass(slots=True)
class _Pattern:
    weight: float = 0.0
    pruning_margin: float = 0.0
    added_word: int = NO_ID


Symbols = tuple[int, ...]
Patterns = defaultdict[Symbols, _Pattern]


class ContextGraphBuilder:
    """Compiles hotwords for `model`, which stays unchanged, so each call can have other ones."""

    def __init__(self, model: SearchModel) -> None:
        self._model = model

    def compile_hotwords(self, weights: Mapping[str, float]) -> CompiledHotwords | None:
        """`weights` maps phrases to nats. Return None if they cannot change any score."""
        if not weights:
            return None
        patterns: Patterns = defaultdict(_Pattern)
        added_words: dict[str, int] = {}
        if self._model.lexicon:
            self._add_word_patterns(patterns, weights, added_words)
        else:
            self._add_text_patterns(patterns, weights)
        if not patterns:
            return None
        boundary = WORD_BOUNDARY if self._model.lexicon else SPACE
        patterns[boundary,] = _Pattern()  # The start state.
        states, arcs = _build_automaton(patterns)
        endings = np.empty(len(added_words), ENDING)
        if added_words:
            endings["word"] = len(self._model.words) + np.arange(len(added_words))
            endings["lm_word"], endings["bonus"] = self._model.score_added_words(list(added_words))
        max_output = max(float(states["output_score"].max()), 0) * self._max_matches_per_token
        max_gain = max_output + float(states["node_score"].max())
        margin = float(states["pruning_margin"].max())
        graph = ContextGraph(states, arcs, self._token_symbols, endings, boundary, max_gain, margin)
        return CompiledHotwords(graph, list(added_words))

    def _add_text_patterns(self, patterns: Patterns, weights: Mapping[str, float]) -> None:
        """Without a lexicon, a pattern is a phrase's letters, with any enclosing spaces."""
        texts = zip(weights, map_batched(self._transliterator, list(weights)), strict=True)
        phrases = {phrase: text.split() for phrase, text in texts if phrase.strip()}
        boosted_words = set()
        for phrase in self._select_spellable(phrases, phrases):
            weight = weights[phrase]
            for text in self._transliterator.add_phrase_boundaries(" ".join(phrases[phrase])):
                patterns[tuple(map(ord, text))] = _Pattern(weight, weight)
            boosted_words.update(phrases[phrase] if weight > 0 else [])
        for word in boosted_words:  # They are exempt from the penalty for unknown words.
            text = decode_escaped_bytes(word)
            # The search chooses where a word of ideographs ends, so no pattern can delimit it.
            if not IDEOGRAPHIC.search(text) and (
                penalty := self._model.compute_unknown_penalty(text)
            ):
                patterns[tuple(map(ord, f" {word} "))].weight -= penalty

    def _add_word_patterns(
        self, patterns: Patterns, weights: Mapping[str, float], added_words: dict[str, int]
    ) -> None:
        """With a lexicon, a pattern is a phrase's words. Those it lacks go into `added_words`."""
        # Positive weights come first, because only they can add words.
        phrases = {
            phrase: [word for part in phrase.split() for word in self._resolve_words(part)]
            for phrase in sorted(weights, key=lambda phrase: weights[phrase] <= 0)
            if phrase.strip()
        }
        new_words = {
            phrase: [
                self._transliterator(word)
                for word in words
                if word not in self._word_ids and weights[phrase] > 0
            ]
            for phrase, words in phrases.items()
        }
        for phrase in self._select_spellable(phrases, new_words):
            words, weight = phrases[phrase], weights[phrase]
            if weight <= 0 and not all(
                word in self._word_ids or word in added_words for word in words
            ):
                continue  # The search cannot output it.
            spellings = [self._spell_word(word, patterns, added_words) for word in words]
            if (count := math.prod(map(len, spellings))) > _MAX_SPELLINGS:
                raise ValueError(
                    f"the hotword {phrase!r} has over {_MAX_SPELLINGS:,} spellings: {count:,}"
                )
            for combination in itertools.product(*spellings):
                pattern = patterns[WORD_BOUNDARY, *itertools.chain(*combination)]
                pattern.weight = pattern.pruning_margin = weight

    def _select_spellable(
        self, phrases: Mapping[str, list[str]], new_words: Mapping[str, list[str]]
    ) -> list[str]:
        """Return the `phrases` that can match. Warn of the others; raise if there are only those.

        `phrases` has all words of each phrase, and `new_words` those that the tokens must spell.
        """
        lexicon, all_words = self._model.lexicon, list(set(itertools.chain(*new_words.values())))
        allows_unmarked = lexicon is None or lexicon.has_unmarked_spellings
        unspellable = self._transliterator.find_unspellable_words(all_words, allows_unmarked)
        valid = {
            p: None
            for p, words in phrases.items()
            if words and unspellable.isdisjoint(new_words[p])
        }
        if invalid := [phrase for phrase in phrases if phrase not in valid]:
            word = next((word for word in new_words[invalid[0]] if word in unspellable), "")
            suffix = word and self._transliterator.find_unspellable_suffix(word)
            cause = f"the tokens cannot spell {suffix!r}" if word else "there is no word"
            message = f"{cause} in the hotword {invalid[0]!r}"
            message += "; in a file, a weight follows a colon or a tab" * suffix[-1:].isdigit()
            if not valid:
                raise ValueError(message)
            others = f", as are {format_word_list(invalid[1:])}" * (len(invalid) > 1)
            logger.warning("%s; it is left out%s", message, others)
        return list(valid)

    def _resolve_words(self, text: str) -> list[str]:
        """Return the words of `text` in the lexicon's form, or else transliterated, in its case."""
        if text in self._word_ids:
            return [text]
        if lexicon_word := self._words_by_normal_form.get(self._normalizer(text)):
            return [lexicon_word]
        words = []
        for part in PUNCTUATION.sub(" ", normalize_unicode(text)).split():
            forms, normal_form = [part], self._normalizer(part)
            if normal_form not in self._words_by_normal_form:
                letters = normalize_unicode(decode_escaped_bytes(self._transliterator(part)))
                forms = forms if self._normalizer(letters) == normal_form else letters.split()
            words += [
                self._words_by_normal_form.get(self._normalizer(form))
                or self._normalizer.apply_case(form, self._lexicon_case)
                for form in forms
            ]
        return words

    def _spell_word(
        self, word: str, patterns: Patterns, added_words: dict[str, int]
    ) -> list[Symbols]:
        """Return the spellings of `word`. If the lexicon lacks it, add it and its patterns."""
        if (word_id := self._word_ids.get(word)) is not None:
            texts = self._list_lexicon_spellings(word_id)
            return [(*map(ord, text), FIRST_WORD + word_id, WORD_BOUNDARY) for text in texts]
        index = added_words.setdefault(word, len(added_words))
        tokens, lexicon, letters = (
            self._model.tokens,
            self._model.lexicon,
            self._transliterator(word),
        )
        forms = tokens.add_word_boundary(letters)
        if lexicon and lexicon.has_unmarked_spellings and tokens.may_omit_mark(letters):
            forms.append(letters)
        spellings = [
            (*map(ord, text), FIRST_WORD + len(self._model.words) + index, WORD_BOUNDARY)
            for text in forms
        ]
        for symbols in spellings:
            patterns[WORD_BOUNDARY, *symbols].added_word = index
        return spellings

    def _list_lexicon_spellings(self, word_id: int) -> set[str]:
        lexicon, (rows, row_splits) = self._model.lexicon, self._lexicon_rows_by_word
        assert lexicon is not None
        spellings = (
            lexicon.tokens[lexicon.starts[row] : lexicon.starts[row + 1]].tolist()
            for row in rows[row_splits[word_id] : row_splits[word_id + 1]].tolist()
        )
        return {"".join(self._token_letters[token] for token in tokens) for tokens in spellings}

    @cached_property
    def _max_matches_per_token(self) -> int:
        if self._model.lexicon:
            return 1
        tokens, pieces = self._model.tokens, self._token_letters
        if tokens.has_bytes or not tokens.marks_words:
            return max(map(len, pieces))
        return max(piece.count(" ") + len(UNSPACED.findall(piece)) for piece in pieces)

    @cached_property
    def _transliterator(self) -> Transliterator:
        model, texts = self._model, self._model.tokens.plain_texts
        lexicon = model.lexicon or (model.open_vocabulary and model.open_vocabulary.lexicon)
        normalizer = build_target_normalizer(
            texts, sample_words(lexicon.words) if lexicon else texts
        )
        return Transliterator(model.tokens, normalizer, None if model.lexicon else PUNCTUATION)

    @cached_property
    def _token_letters(self) -> list[str]:
        letters, tags = self._transliterator.letters, set(self._model.tokens.tags)
        if not self._model.lexicon:
            return map_batched(isolate_ideographs, letters)
        return [NO_LETTER if token in tags else text for token, text in enumerate(letters)]

    @cached_property
    def _token_symbols(self) -> Spellings:
        return encode_code_points(self._token_letters)

    @cached_property
    def _normalizer(self) -> TextNormalizer:
        return TextNormalizer(is_turkic=self._transliterator.normalizer.is_turkic)

    @cached_property
    def _word_ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self._model.words[:-1].tolist())}

    @cached_property
    def _words_by_normal_form(self) -> dict[str, str]:
        words = list(reversed(self._word_ids))  # Of words with one normal form, the first wins.
        return dict(zip(map_batched(self._normalizer, words), words, strict=True))

    @cached_property
    def _lexicon_case(self) -> Callable[[str], str]:
        return detect_case(self._word_ids)

    @cached_property
    def _lexicon_rows_by_word(self) -> tuple[np.ndarray, np.ndarray]:
        assert self._model.lexicon is not None
        word_ids = self._model.lexicon.word_ids
        return word_ids.argsort(kind="stable"), np.append(0, np.bincount(word_ids).cumsum())


def _build_automaton(patterns: Patterns) -> tuple[np.ndarray, np.ndarray]:
    *starts, size = 0, *itertools.accumulate(map(len, patterns))
    if size > _MAX_SYMBOLS:
        raise ValueError(
            f"the hotwords may have up to {_MAX_SYMBOLS:,} letters in all, got {size:,}"
        )
    rows = [
        (start, len(symbols), p.weight, min(p.pruning_margin, _MAX_PRUNING_MARGIN), p.added_word, 0)
        for start, (symbols, p) in zip(starts, patterns.items(), strict=True)
    ]
    records = np.array(rows, _PATTERN)
    symbols = np.fromiter(itertools.chain(*patterns), np.int64, size)
    states = np.zeros(size + 1, _CONTEXT_STATE)
    arcs = np.zeros(2 << size.bit_length(), _CONTEXT_ARC)  # A power of 2, at most half full.
    state_count = _insert_patterns(records[np.argsort(-records["length"])], symbols, states, arcs)
    return states[:state_count], arcs


@kernel
def _insert_patterns(
    patterns: np.ndarray, symbols: np.ndarray, states: np.ndarray, arcs: np.ndarray
) -> int:
    """Fill the zeroed `states` and `arcs`, and return the state count.

    `patterns` is sorted longest first. Insertion is breadth first, so a fail state is complete
    before a deeper state inherits its scores.
    """
    states[NO_MATCH].added_word, state_count = NO_ID, 1
    for depth in range(patterns[0].length):
        for pattern in patterns:
            if depth >= pattern.length:
                break
            parent, symbol = pattern.state, symbols[pattern.start + depth]
            arc = _find_arc(arcs, parent, symbol)
            if arc.target == NO_MATCH:
                fail = _follow_symbol(states, arcs, states[parent].fail, symbol)
                states[state_count] = states[fail]
                state = states[state_count]
                state.fail, state.symbol_bits, state.is_after_space = fail, 0, symbol == SPACE
                states[parent].symbol_bits |= _get_symbol_bit(symbol)
                arc.key, arc.target = _make_arc_key(parent, symbol), state_count
                state_count += 1
            pattern.state = arc.target
            # A leading boundary does not count as a partial match, since every word has one.
            skipped = symbols[pattern.start] == SPACE or symbols[pattern.start] == WORD_BOUNDARY
            _add_pattern_scores(
                states[arc.target], pattern, depth + 1 - skipped, pattern.length - skipped
            )
    return state_count


@inline
def _add_pattern_scores(state: Any, pattern: Any, matched_length: int, length: int) -> None:
    if matched_length == length:
        state.output_score += pattern.weight
    else:
        state.node_score = max(state.node_score, pattern.weight * matched_length / length)
    if matched_length:
        state.pruning_margin = max(state.pruning_margin, pattern.pruning_margin)
    if pattern.added_word != NO_ID:
        letter_count = length - 2  # The word's id and the boundary follow.
        state.leads_to_added_word |= matched_length < letter_count
        if matched_length == letter_count:
            state.added_word = pattern.added_word
