"""Converting text to tokens without the model's tokenizer.

`Transliterator` first rewrites the text in the characters of the tokens. `segment_texts` then finds
its n best segmentations. Tokenizers order their pieces by frequency, so a piece's cost is estimated
from its id.
"""

import contextlib
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import regex

from fltop.runtime.jit import allocating_kernel, inline
from fltop.vocabulary.normalization import IDEOGRAPHIC, TextNormalizer, detect_case, is_unspaced
from fltop.vocabulary.tokens import BYTE_TOKEN, Tokens, decode_escaped_bytes, encode_escaped_bytes

SPACE = ord(" ")
NO_LETTER = "\0"  # Occurs in no word.

_PROPER_PREFIX = -1  # In the piece index: a prefix of some piece that is not itself a piece.
_BASE_PIECE_COST = 10.0  # A piece costs this plus ln(1 + id), so fewer pieces are preferred.
_MAX_LETTERS_IN_MESSAGE = 100

# A segmentation of a suffix: its first piece, followed by entry `rank` of the remaining suffix.
_SEGMENTATION_ENTRY = np.dtype(
    [("cost", np.float64), ("piece", np.int32), ("rank", np.int32)], align=True
)
# For an ideograph that is spelled in bytes, this matches only the position before its lead byte.
_IDEOGRAPH_EDGE = regex.compile(
    f"(?=[{IDEOGRAPHIC.pattern}\udce3-\udce9])|(?<={IDEOGRAPHIC.pattern})", regex.V1
)
_SPACES = regex.compile("  +")
_COMBINING = regex.compile(r"\p{NFC_Quick_Check=Maybe}")  # Composes with the previous character.


class Spellings(NamedTuple):
    """Strings as a ragged array. String `i` is `symbols[starts[i] : starts[i + 1]]`."""

    starts: np.ndarray
    symbols: np.ndarray


class Segmentations(NamedTuple):
    """Segmentation `s`, of text `text_indices[s]`, is `tokens[starts[s] : starts[s + 1]]`."""

    text_indices: np.ndarray
    starts: np.ndarray
    tokens: np.ndarray


class Transliterator(dict[int, str]):
    """Rewrites text in the characters of `tokens`, substituting the closest for missing ones.

    The instance is its own `str.translate` table, which `__missing__` fills on demand. Methods
    other than `__call__` take text that is already transliterated.

    Args:
        tokens: the model's tokens.
        normalizer: applied to both the text and the tokens.
        delimiters: matches the characters to replace with a space.

    Attributes:
        letters: the transliterated text of each token; `NO_LETTER` for blank.
    """

    def __init__(
        self,
        tokens: Tokens,
        normalizer: TextNormalizer,
        delimiters: regex.Pattern[str] | None = None,
    ) -> None:
        self.normalizer = normalizer
        self._tokens, self._delimiters = tokens, delimiters
        self._case = detect_case(tokens.plain_texts)
        texts = [
            normalizer(text) for token, text in enumerate(tokens.texts) if token != tokens.blank
        ]
        # If a combining accent is a token, all letters are decomposed.
        self._uses_nfd = any(map(_COMBINING.match, texts))
        characters = self._decompose(" ".join(["", *texts]))
        if tokens.scheme.splits_characters:
            characters = _escape_non_ascii(characters + "".join(tokens.plain_texts))
        self._characters = set(characters)
        self.letters = [self(text) or " " for text in tokens.texts]
        self.letters[tokens.blank] = NO_LETTER

    def __call__(self, text: str) -> str:
        return self.normalizer(text).translate(self)

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        is_delimiter = self._delimiters and self._delimiters.match(character)
        substitutes = filter(self._characters.issuperset, self._generate_substitutes(character))
        return self.setdefault(code_point, " " if is_delimiter else next(substitutes, character))

    def add_phrase_boundaries(self, phrase: str) -> set[str]:
        """Return the forms of `phrase` in a transcript whose ideographs are isolated."""
        if not self._tokens.marks_words:  # Only punctuation and ideographs yield spaces.
            return set(map(isolate_ideographs, (phrase, phrase.replace(" ", ""))))
        text = decode_escaped_bytes(phrase)
        prefix, suffix = ("" if is_unspaced(edge) else " " for edge in (text[0], text[-1]))
        return {isolate_ideographs(prefix + phrase + suffix)}

    def find_unspellable_words(
        self, words: Sequence[str], allows_unmarked: bool = False
    ) -> set[str]:
        """With `allows_unmarked`, a spelling without a boundary mark suffices."""
        forms = [(word, text) for word in words for text in self._tokens.add_word_boundary(word)]
        forms += [(word, word) for word in words if allows_unmarked and self._tokens.marks_starts]
        # Fast path: each character is a token.
        spellable = {word for word, text in forms if self.token_ids.keys() >= set(text)}
        if remaining := [(word, text) for word, text in forms if word not in spellable]:
            indices = segment_texts([text for _, text in remaining], self.token_ids, 1).text_indices
            spellable.update(remaining[index][0] for index in indices.tolist())
        return set(words) - spellable

    def find_unspellable_suffix(self, word: str) -> str:
        """Return `word` without its longest spellable prefix, for an error message."""
        text = self._tokens.add_word_boundary(word[:_MAX_LETTERS_IN_MESSAGE])[0]
        prefixes = [text[:length] for length in range(len(text) + 1)]
        prefix_length = segment_texts(prefixes, self.token_ids, 1).text_indices.max(initial=0)
        return self._case(decode_escaped_bytes(text[prefix_length:].strip()))

    @cached_property
    def token_ids(self) -> dict[str, int]:
        """The inverse of `letters`. Ties go to the token that a model most likely outputs."""
        tokens = self._tokens
        excluded = {*tokens.tags, *tokens.duplicates}

        def get_rank(token: int) -> tuple[bool, ...]:
            name, text = tokens.names[token], tokens.texts[token]
            is_boundary_mark = text == " " and tokens.scheme.count_marked([f"{name}a"])
            return (
                bool(BYTE_TOKEN.fullmatch(name)),
                text != self._case(text),
                not (is_boundary_mark or token == tokens.separator),
            )

        return {  # The lowest rank is inserted last, and so overwrites the others.
            self.letters[token]: token
            for token in sorted(range(len(tokens.names)), key=get_rank)[::-1]
            if NO_LETTER not in self.letters[token] and token not in excluded
        }

    def _generate_substitutes(self, character: str) -> Iterator[str]:
        """Yield `character`, its bytes, and then approximations of decreasing accuracy."""
        yield self._decompose(character)
        if self._tokens.has_bytes:
            yield _escape_non_ascii(self._case(character))
        if self.normalizer.ignores_case:
            yield character.casefold()
        decomposed = unicodedata.normalize("NFD", character)
        while decomposed and unicodedata.category(decomposed[-1]) in ("Mn", "Cf"):
            decomposed = decomposed[:-1]
            yield self._decompose(decomposed)
        with contextlib.suppress(KeyError, ValueError):  # For letters such as ø, which have no NFD.
            yield unicodedata.lookup(unicodedata.name(character).split(" WITH ")[0])
        if character in "'-":
            yield "" if character == "'" else " "

    def _decompose(self, text: str) -> str:
        return unicodedata.normalize("NFD", text) if self._uses_nfd else text


def isolate_ideographs(text: str) -> str:
    """Put one space on each side of each ideograph, whether or not the model marks it."""
    return text if text.isascii() else _SPACES.sub(" ", _IDEOGRAPH_EDGE.sub(" ", text))


def _escape_non_ascii(text: str) -> str:
    return encode_escaped_bytes(text).decode("ascii", "surrogateescape")


def encode_code_points(texts: Sequence[str]) -> Spellings:
    symbols = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32)
    return Spellings(np.cumsum([0, *map(len, texts)], dtype=np.int64), symbols.astype(np.int64))


@inline
def extend_hash(prefix_hash: np.uint64, symbol: int) -> np.uint64:
    mixed = (prefix_hash + np.uint64(symbol + 1)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)


def segment_texts(texts: Sequence[str], token_ids: Mapping[str, int], nbest: int) -> Segmentations:
    """Return up to `nbest` segmentations of each text into keys of `token_ids`, best first."""
    ids = np.fromiter(token_ids.values(), np.int32)
    pieces, costs = encode_code_points(list(token_ids)), _BASE_PIECE_COST + np.log1p(ids)
    text_indices, starts, piece_indices = _segment_texts(
        encode_code_points(texts), pieces, costs, nbest
    )
    return Segmentations(text_indices, starts, ids[piece_indices])


@allocating_kernel
def _segment_texts(
    texts: Spellings, pieces: Spellings, costs: np.ndarray, nbest: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    piece_by_hash = _index_pieces(pieces)
    text_indices, starts, piece_indices = [0], [0], [0]  # Numba infers types from a first item.
    for text_index in range(len(texts.starts) - 1):
        text = texts.symbols[texts.starts[text_index] : texts.starts[text_index + 1]]
        entries = _find_nbest_segmentations(text, piece_by_hash, costs, nbest)
        for first_rank in range(nbest if len(text) else 0):
            if entries[0, first_rank].cost == np.inf:
                break
            offset, rank = 0, first_rank
            while offset < len(text):
                piece, rank = int(entries[offset, rank].piece), int(entries[offset, rank].rank)
                piece_indices.append(piece)
                offset += pieces.starts[piece + 1] - pieces.starts[piece]
            text_indices.append(text_index)
            starts.append(len(piece_indices) - 1)
    return np.array(text_indices)[1:], np.array(starts), np.array(piece_indices)[1:]


@allocating_kernel
def _index_pieces(pieces: Spellings) -> dict[np.uint64, int]:
    piece_by_hash = {np.uint64(0): _PROPER_PREFIX}
    for piece in range(len(pieces.starts) - 1):
        key = np.uint64(0)
        for symbol in pieces.symbols[pieces.starts[piece] : pieces.starts[piece + 1]]:
            key = extend_hash(key, symbol)
            piece_by_hash.setdefault(key, _PROPER_PREFIX)
        piece_by_hash[key] = piece
    return piece_by_hash


@allocating_kernel
def _find_nbest_segmentations(
    text: np.ndarray, piece_by_hash: dict[np.uint64, int], costs: np.ndarray, nbest: int
) -> np.ndarray:
    """Return (len(text) + 1, nbest) entries. Row `i` segments `text[i:]`, in order of cost."""
    entries: Any = np.empty((len(text) + 1, nbest), _SEGMENTATION_ENTRY)
    for entry in entries.ravel():
        entry.cost = np.inf
    entries[len(text), 0].cost = 0
    for start in range(len(text) - 1, -1, -1):
        key = np.uint64(0)
        for end in range(start + 1, len(text) + 1):
            key = extend_hash(key, text[end - 1])
            if key not in piece_by_hash:
                break
            piece = piece_by_hash[key]
            for rank in range(0 if piece == _PROPER_PREFIX else nbest):
                _insert_entry(entries[start], entries[end, rank].cost + costs[piece], piece, rank)
    return entries


@inline
def _insert_entry(entries: Any, cost: float, piece: int, rank: int) -> None:
    """Insert into `entries`, which are sorted by cost, and discard the last."""
    index = len(entries)
    while index and cost < entries[index - 1].cost:
        index -= 1
        if index + 1 < len(entries):
            entries[index + 1] = entries[index]
    if index < len(entries):
        entries[index].cost, entries[index].piece, entries[index].rank = cost, piece, rank
