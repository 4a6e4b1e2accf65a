"""A transcript and a model's tokens as strings of the same symbols, so that they can be compared.

A *symbol* is a transliterated character. A *piece* is the symbols of a token; tokens that differ
only in case or punctuation share one. Punctuation is a space, and <unk> and the like are empty.
"""

import re
from typing import NamedTuple

import numpy as np
import regex

from fltop.runtime.jit import inline
from fltop.vocabulary.lexicon import Lexicon
from fltop.vocabulary.normalization import (
    IDEOGRAPHIC,
    PUNCTUATION,
    UNSPACED,
    TextNormalizer,
    are_unspaced,
    build_punctuation_pattern,
    is_special_token,
    is_turkic,
)
from fltop.vocabulary.segmentation import (
    NO_LETTER,
    SPACE,
    Spellings,
    Transliterator,
    encode_code_points,
    isolate_ideographs,
)
from fltop.vocabulary.tokens import Tokens

# The symbols before and after each word. A token's space matches any of them, and also SPACE, which
# is within a word. A path may omit all but WORD_BOUNDARY.
WORD_BOUNDARY, OPTIONAL_BOUNDARY, LINE_BOUNDARY = map(ord, "\n\r\f")
EMPTY_PIECE = 0  # The root of the trie: blank and the special tokens.

_SYMBOL_BITS = 21
_LEXICON_SAMPLE_SIZE = 100
_MAX_MEAN_SEGMENTED_LENGTH = 4  # Longer runs of ideographs between spaces are clauses, not words.

_EXTRA_SPACES = re.compile(r" +(?=[ \n\r\f])|(?<=[\n\r\f]) +")
_EMPTY_WORD = re.compile(r"([\n\r\f])(?=[\n\r\f])")
_SINGLE_QUOTATION = re.compile(r"'(?<!\w')([^\f]{1,500}?)'(?!\w)")
_UNSPACED_BOUNDARY = regex.compile(rf"\n(?={UNSPACED.pattern})|(?<={UNSPACED.pattern})\n", regex.V1)
_SPACED_IDEOGRAPHS = regex.compile(rf"{IDEOGRAPHIC.pattern} {IDEOGRAPHIC.pattern}", regex.V1)
_IDEOGRAPHIC_WORD = regex.compile(
    rf"[\p{{Ps}}\p{{Pi}}]*(?:{IDEOGRAPHIC.pattern}|[^\p{{Ps}}\p{{Pi}}{IDEOGRAPHIC.pattern}]+)"
    r"[\p{M}\p{P}--[\p{Ps}\p{Pi}]]*|.",
    regex.V1,
)


class PieceTrie(NamedTuple):
    """A trie of the pieces. A piece's id is its node, and edge `e` leads to node `e + 1`."""

    edges: np.ndarray  # Sorted: `parent << _SYMBOL_BITS | symbol`.
    token_starts: np.ndarray  # Node `n` has `tokens[token_starts[n] : token_starts[n + 1]]`.
    tokens: np.ndarray
    spellings: Spellings  # The piece of each token.
    letter_counts: np.ndarray  # The length of each of those without spaces.


class SpelledText(NamedTuple):
    """A transcript. `symbols` has a boundary before each word, and one at the end."""

    lines: list[str]  # Those that are not empty.
    line_words: list[list[str]]
    symbols: np.ndarray
    has_spaces: bool  # Whether both the tokens and the script put spaces between words.


class TextSpeller:
    """Spells transcripts for `tokens`.

    Args:
        tokens: the model's tokens.
        lexicon: used only if it has pronunciations, that is, if the tokens are phonemes. Each word
            then has its first pronunciation.
    """

    def __init__(self, tokens: Tokens, lexicon: Lexicon | None) -> None:
        texts, self._marks_words = tokens.plain_texts, tokens.marks_words
        delimiters = f"{build_punctuation_pattern(texts).pattern}|{PUNCTUATION.pattern}"
        self._normalizer = TextNormalizer(is_turkic=is_turkic("".join(texts)))
        self._transliterator = Transliterator(
            tokens, self._normalizer, regex.compile(delimiters, regex.V1)
        )
        pieces = [
            "" if NO_LETTER in letters or is_special_token(text.strip()) else letters
            for text, letters in zip(tokens.texts, self._transliterator.letters, strict=True)
        ]
        self.trie = _build_trie([re.sub(r"\s+", " ", piece) for piece in pieces])
        self._pronunciations = self._read_pronunciations(lexicon, pieces) if lexicon else {}

    def spell_text(self, text: str) -> SpelledText:
        """Split `text` into lines and words, and convert it to symbols."""
        lines = list(filter(None, map(str.strip, text.replace("\ufeff", "").splitlines())))
        line_words, has_spaces = list(map(str.split, lines)), self._marks_words
        has_unspaced = not text.isascii() and UNSPACED.search(text) is not None
        if has_unspaced:
            line_words = _split_ideographs(line_words, text)
            has_spaces &= not are_unspaced([word for words in line_words for word in words])
        joined = "\f".join(["", *map("\n".join, line_words), ""] if lines else ["", ""])
        joined = _UNSPACED_BOUNDARY.sub("\r", joined) if has_unspaced else joined
        spelled = self._spell_words(joined if self._marks_words else joined.replace("\n", "\r"))
        symbols = np.frombuffer(spelled.encode("utf-32-le", "surrogatepass"), np.int32)
        return SpelledText(lines, line_words, symbols, has_spaces)

    def find_unspellable_words(self, words: list[str]) -> set[str]:
        """Return those of `words` that have no letters, or one that is in no token."""
        symbols = {SPACE, *self.trie.spellings.symbols.tolist()}
        spellings = self._spell_words("\f".join(["", *words, ""])).split("\f")[1:-1]
        return {
            word
            for word, spelling in zip(words, spellings, strict=True)
            if not symbols.issuperset(map(ord, spelling))
        }

    def _read_pronunciations(self, lexicon: Lexicon, pieces: list[str]) -> dict[str, str]:
        """Return the symbols of each word, or nothing if most words are spelled as written."""

        def read_entry(index: int) -> tuple[str, str]:
            tokens = lexicon.tokens[lexicon.starts[index] : lexicon.starts[index + 1]].tolist()
            word = self._normalizer(lexicon.words[lexicon.word_ids[index]])
            return word, "".join(map(pieces.__getitem__, tokens)).strip()

        indices = range(len(lexicon.word_ids))[::-1]
        sample = list(map(read_entry, indices[:: len(indices) // _LEXICON_SAMPLE_SIZE + 1]))
        written_count = sum(self._transliterator(word) == letters for word, letters in sample)
        return {} if 2 * written_count >= len(sample) else dict(map(read_entry, indices))

    def _spell_words(self, joined: str) -> str:
        """Transliterate words that have a boundary on each side. No word becomes empty."""
        joined = _SINGLE_QUOTATION.sub(r"\1", self._normalizer(joined))
        if self._pronunciations:
            joined = re.sub(r"[^\n\r\f]+", self._find_pronunciation, joined)
        # Some models have a space before each ideograph, and others have none.
        spelled = isolate_ideographs(joined).translate(self._transliterator)
        spelled = _EXTRA_SPACES.sub("", spelled) if " " in spelled else spelled
        return _EMPTY_WORD.sub(rf"\1{NO_LETTER}", spelled)

    def _find_pronunciation(self, word: re.Match[str]) -> str:
        return self._pronunciations.get(PUNCTUATION.sub("", word[0]).strip(), NO_LETTER)


def _split_ideographs(line_words: list[list[str]], text: str) -> list[list[str]]:
    """Make each ideograph a word, as the decoder does, unless spaces in `text` mark the words."""
    runs = {word for words in line_words for word in words if IDEOGRAPHIC.search(word)}
    is_short = sum(map(len, runs)) <= _MAX_MEAN_SEGMENTED_LENGTH * len(runs)
    if is_short and _SPACED_IDEOGRAPHS.search(text):
        return line_words
    splits = {run: _IDEOGRAPHIC_WORD.findall(run) for run in runs}
    return [[part for word in words for part in splits.get(word, [word])] for words in line_words]


def _build_trie(pieces: list[str]) -> PieceTrie:
    prefixes = {piece[:length] for piece in pieces for length in range(len(piece) + 1)}
    # In breadth-first order the edges are sorted.
    nodes = {prefix: node for node, prefix in enumerate(sorted(sorted(prefixes), key=len))}
    edges = [nodes[prefix[:-1]] << _SYMBOL_BITS | ord(prefix[-1]) for prefix in nodes if prefix]
    token_nodes = np.array([nodes[piece] for piece in pieces])
    token_starts = np.append(0, np.bincount(token_nodes, minlength=len(nodes)).cumsum())
    tokens = token_nodes.argsort(kind="stable")
    spellings = encode_code_points(pieces)
    letter_counts = np.array([len(piece.replace(" ", "")) for piece in pieces])
    return PieceTrie(np.array(edges, np.int64), token_starts, tokens, spellings, letter_counts)


@inline
def find_child(trie: PieceTrie, node: int, symbol: int) -> int:
    """Return the child of `node` for `symbol`, or EMPTY_PIECE if there is none."""
    key, start, stop = node << _SYMBOL_BITS | symbol, 0, len(trie.edges)
    while start < stop:
        middle = (start + stop) >> 1
        if trie.edges[middle] == key:
            return middle + 1
        start, stop = (middle + 1, stop) if trie.edges[middle] < key else (start, middle)
    return EMPTY_PIECE


@inline
def is_boundary(symbol: int) -> bool:
    return (symbol == WORD_BOUNDARY) | (symbol == OPTIONAL_BOUNDARY) | (symbol == LINE_BOUNDARY)


@inline
def is_space(symbol: int) -> bool:
    return (symbol == SPACE) | is_boundary(symbol)


@inline
def is_optional(symbol: int) -> bool:
    return is_space(symbol) & (symbol != WORD_BOUNDARY)
