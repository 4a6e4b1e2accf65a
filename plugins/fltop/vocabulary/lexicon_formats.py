"""Loading a lexicon from each toolkit's file format, from a mapping, or from a word list.

Every source is first converted to *rows*: a word followed by its spelling, if it has one.
"""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress, dropwhile, islice, repeat, takewhile
from typing import NamedTuple

import numpy as np
import regex

from fltop.files.text import FilePath, read_text, split_fields
from fltop.options import MAX_SPELLING_LENGTH
from fltop.vocabulary.lexicon import (
    Lexicon,
    append_missing_separators,
    assign_word_ids,
    is_token_lexicon,
    lacks_separators,
    remove_separator_words,
    spell_words,
)
from fltop.vocabulary.normalization import TextNormalizer, are_unspaced, is_special_token
from fltop.vocabulary.token_formats import DISAMBIGUATION_SYMBOL
from fltop.vocabulary.tokens import WORD_START, Tokens

LexiconSource = FilePath | Mapping[str, Sequence[Sequence[str]]] | Sequence[str]
Rows = Iterable[Sequence[str]]

_SAMPLE_ROW_COUNT = 1000  # The format is detected from the first rows.
_BLOCK_CHARACTERS, _BLOCK_ROWS = 1 << 16, 2000  # Small enough for the CPU cache.
_NO_TOKEN = -1

_COMMENT_OR_DISAMBIGUATION = re.compile(r"#\d*")
_VARIANT_SUFFIX = re.compile(r"(?<=.)\(\d+\)$")  # As in CMUdict's `read(2)`.
_STRESS_DIGIT = re.compile(r"(?<=[A-Z]{2})[012]\b")  # As in CMUdict's `EH1`.
_PROBABILITY = re.compile(r"\d*\.?\d+(e-?\d+)?")  # As in Kaldi's lexiconp.txt.


@dataclass
class _TextRows:
    """The fields of each line. Only U+0020 delimits them, as a word may contain other spaces."""

    text: str  # Has no tabs, and ends with a newline.

    def __iter__(self) -> Iterator[list[str]]:
        lines = chain.from_iterable(block.split("\n")[:-1] for block in self.split_blocks())
        return (list(filter(None, line.split(" "))) for line in lines)

    def split_blocks(self) -> Iterator[str]:
        stop = 0
        while (start := stop) < len(self.text):
            stop = self.text.find("\n", start + _BLOCK_CHARACTERS) + 1 or len(self.text)
            yield self.text[start:stop]


class _Block(NamedTuple):
    rows: Rows
    words: list[str]  # The first field of each row; "" for an empty row.
    lengths: np.ndarray  # The number of remaining fields in each row.
    token_ids: np.ndarray  # Of all those fields, concatenated; _NO_TOKEN for an unknown name.


def load_lexicon(
    source: LexiconSource, tokens: Tokens, unk_word: str, *, torchaudio_compatible: bool = False
) -> Lexicon:
    """Load a lexicon, detecting its format.

    Args:
        source: a file of `word token token ...` lines, a mapping from words to lists of spellings,
            or a file or list of words without spellings.
        tokens: the model's tokens.
        unk_word: the unknown word, whose entry is skipped.
        torchaudio_compatible: read `source` literally, as torchaudio does: detect no other format,
            append no separators, and skip spellings that contain blank.
    """
    rows, location = _read_rows(source)
    if torchaudio_compatible:
        return _parse_spellings(rows, tokens, unk_word, location, torchaudio_compatible=True)

    sample = [row for row in islice(rows, _SAMPLE_ROW_COUNT) if _is_word_row(row)]
    if _is_word_list(sample, tokens):
        return spell_words(_parse_word_list(rows, unk_word, location), tokens)
    if _needs_resegmentation(sample, tokens):
        entries = [
            (_VARIANT_SUFFIX.sub("", row[0]), "".join(row[1:]).removesuffix("|"))
            for row in rows
            if _is_word_row(row) and row[0] != unk_word
        ]
        return spell_words(entries, tokens)
    lexicon = _merge_variants(_parse_spellings(rows, tokens, unk_word, location), tokens)
    if tokens.separator is None or is_token_lexicon(lexicon, tokens):
        return lexicon
    lexicon = remove_separator_words(lexicon, tokens.separator)
    # NeMo's lexicons omit the separators, because its decoder adds them.
    if lacks_separators(lexicon, tokens.separator) and _is_graphemic(sample, tokens):
        return append_missing_separators(lexicon, tokens.separator)
    return lexicon


def _read_rows(source: LexiconSource) -> tuple[Rows, str]:
    """Return the rows of `source`, and the text that precedes a row number in error messages."""
    if isinstance(source, str | os.PathLike):
        text = read_text(source).replace("\t", " ")
        return _TextRows(text if text.endswith("\n") else f"{text}\n"), f"{source}, line"
    rows = []
    if isinstance(source, Mapping):
        for word, spellings in source.items():
            if any(isinstance(spelling, str) for spelling in spellings):
                raise ValueError(
                    f"the lexicon must map {word!r} to a list of spellings, each a list of tokens, "
                    "as in {'ab': [['a', 'b', '|']]}"
                )
            rows += [[word, *spelling] for spelling in spellings or [[]]]
        return rows, "the lexicon, spelling"
    if not isinstance(source, Iterable):
        raise ValueError(
            "lexicon must be a path, a list of words, or a mapping to their spellings, "
            f"not {type(source).__name__}"
        )
    for word in source:
        if not isinstance(word, str):
            raise ValueError(f"a lexicon that is a list must contain words, not {word!r}")
        rows.append(split_fields(word))
    return rows, "the lexicon, word"


def _is_word_row(row: Sequence[str]) -> bool:
    """Return False for an empty row, a comment, silence, noise or a disambiguation symbol."""
    return bool(row) and not (
        is_special_token(row[0])
        or row[0].startswith((";;;", "!SIL"))
        or DISAMBIGUATION_SYMBOL.fullmatch(row[0])
    )


def _is_word_list(rows: Sequence[Sequence[str]], tokens: Tokens) -> bool:
    """Return whether the majority of `rows` have only a word and an optional count or id."""
    numbers = [row[1] for row in rows if len(row) == 2 and row[1].isdecimal()]
    numbered_count = 0 if tokens.ids.keys() >= set(numbers) else len(numbers)
    return 2 * (sum(len(row) == 1 for row in rows) + numbered_count) > len(rows)


def _needs_resegmentation(rows: Sequence[Sequence[str]], tokens: Tokens) -> bool:
    """Return whether `rows` are spelled in characters, although `tokens` are subwords."""
    names = {name for row in rows for name in row[1:]}
    if tokens.scheme.mark is None or tokens.separator is not None or names & {WORD_START, "_"}:
        return False
    are_characters = all(len(name) == 1 for name in names) and any(len(row) > 2 for row in rows)
    # Ideographs need no marks, unless the tokens have none without one.
    is_literal = are_unspaced([row[0] for row in rows]) and tokens.ids.keys() >= names
    return are_characters and not is_literal


def _is_graphemic(rows: Sequence[Sequence[str]], tokens: Tokens) -> bool:
    """Return whether the majority of `rows` spell their word in its letters, not in phones."""
    normalize = TextNormalizer()
    match_count = sum(
        normalize(_VARIANT_SUFFIX.sub("", word))
        == normalize("".join(_clean_spelling(rest, tokens)))
        for word, *rest in rows
    )
    return 2 * match_count > len(rows)


def _parse_word_list(rows: Rows, unk_word: str, location: str) -> list[tuple[str, str]]:
    entries = {}
    for row_number, row in enumerate(rows, 1):
        if _is_word_row(row) and row[0] != unk_word:
            if len(row) > 2 or not all(map(str.isdecimal, row[1:])):
                raise ValueError(
                    f"{location} {row_number}: expected one word, found {' '.join(row)!r}"
                )
            entries[row[0]] = row[0]
    return list(entries.items())


def _parse_spellings(
    rows: Rows, tokens: Tokens, unk_word: str, location: str, torchaudio_compatible: bool = False
) -> Lexicon:
    """Convert `rows` block by block. Only a block with an irregular row is processed row by row."""
    ids = {name: token for name, token in tokens.ids.items() if token != tokens.blank}
    words: list[str] = []
    all_lengths, all_token_ids, row_count = [np.zeros(1, np.int32)], [], 0
    for block_rows, block_words, lengths, token_ids in _parse_blocks(rows, ids):
        is_irregular = (lengths == 0) | (lengths > MAX_SPELLING_LENGTH)
        unknown_fields = np.flatnonzero(token_ids == _NO_TOKEN)
        is_irregular[lengths.cumsum().searchsorted(unknown_fields, "right")] = True
        if is_irregular.any() or unk_word in block_words:
            spellings = np.split(token_ids, lengths.cumsum()[:-1])
            for index, row in enumerate(block_rows):
                if not row or row[0] == unk_word:
                    spellings[index] = token_ids[:0]
                elif is_irregular[index]:
                    row_location = f"{location} {row_count + index + 1}"
                    spelling = _parse_irregular_row(
                        row, tokens, row_location, torchaudio_compatible
                    )
                    spellings[index] = np.array(spelling, np.int32)
            token_ids = np.concatenate(spellings)
            lengths = np.fromiter(map(len, spellings), np.int64)
        words += compress(block_words, lengths.tolist())
        all_lengths.append(lengths[lengths > 0].astype(np.int32))
        all_token_ids.append(token_ids.astype(np.min_scalar_type(len(tokens.names))))
        row_count += len(block_words)
    if not words:
        raise ValueError("the lexicon contains no words")
    starts = np.concatenate(all_lengths).cumsum(dtype=np.int64)
    return Lexicon(*assign_word_ids(words), starts, np.concatenate(all_token_ids))


def _parse_irregular_row(
    row: Sequence[str], tokens: Tokens, location: str, torchaudio_compatible: bool
) -> list[int]:
    """Return the token ids of a `row` that is not just a word and tokens, or [] to skip it."""
    word, *spelling = row
    if not torchaudio_compatible:
        if not _is_word_row(row) or {tokens.ids.get(name) for name in row} == {tokens.blank}:
            return []
        spelling = _clean_spelling(spelling, tokens)
    if not 0 < len(spelling) <= MAX_SPELLING_LENGTH:
        raise ValueError(
            f"{location}: {word!r} must be followed by its spelling, "
            f"of 1 to {MAX_SPELLING_LENGTH} tokens, not {len(spelling)}"
        )
    for name in spelling:
        if name not in tokens.ids:
            hint = f" (though {name.swapcase()!r} is)" * (name.swapcase() in tokens.ids)
            raise ValueError(
                f"{location}: {word!r} is spelled with {name!r}, which is not a token{hint}"
            )
        if tokens.ids[name] == tokens.blank:
            if torchaudio_compatible:
                return []
            raise ValueError(f"{location}: {word!r} is spelled with {name!r}, the blank token")
    return [tokens.ids[name] for name in spelling]


def _clean_spelling(fields: Sequence[str], tokens: Tokens) -> list[str]:
    """Remove probabilities, disambiguation symbols and comments from `fields`.

    If necessary to match `tokens`, also compose or decompose accents, or remove stress digits.
    """

    def is_annotation(field: str, pattern: re.Pattern[str]) -> bool:
        return field not in tokens.ids and bool(pattern.fullmatch(field))

    names = dropwhile(lambda field: is_annotation(field, _PROBABILITY), fields)
    text = " ".join(
        takewhile(lambda field: not is_annotation(field, _COMMENT_OR_DISAMBIGUATION), names)
    )
    composed = unicodedata.normalize("NFC", regex.sub(r" (?=\p{M})", "", text))
    decomposed = regex.sub(r"(?<=\S)(?=\p{M})", " ", unicodedata.normalize("NFD", text))
    forms = [form.split(" ") for form in (text, composed, decomposed, _STRESS_DIGIT.sub("", text))]
    return (
        next((form for form in forms if tokens.ids.keys() >= set(form)), forms[0]) if text else []
    )


def _merge_variants(lexicon: Lexicon, tokens: Tokens) -> Lexicon:
    """Merge `read(2)` into `read`, unless the spellings in `lexicon` contain parentheses."""
    if "(" not in "".join(lexicon.words) or tokens.ids.get("(", -1) in lexicon.tokens:
        return lexicon
    words, merged_ids = assign_word_ids([_VARIANT_SUFFIX.sub("", word) for word in lexicon.words])
    return lexicon._replace(words=words, word_ids=merged_ids[lexicon.word_ids])


def _parse_blocks(rows: Rows, ids: Mapping[str, int]) -> Iterator[_Block]:
    if isinstance(rows, _TextRows):
        character_ids = {ord(name): token for name, token in ids.items() if len(name) == 1}
        # Higher code points are clipped to the last element, which stays _NO_TOKEN.
        id_by_code_point = np.full(max(character_ids, default=0) + 2, _NO_TOKEN, np.int32)
        id_by_code_point[list(character_ids)] = list(character_ids.values())
        yield from (_parse_text_block(text, id_by_code_point, ids) for text in rows.split_blocks())
        return
    remaining = iter(rows)
    while block_rows := list(islice(remaining, _BLOCK_ROWS)):
        spellings = [row[1:] for row in block_rows]
        yield _Block(
            block_rows,
            [row[0] if row else "" for row in block_rows],
            np.fromiter(map(len, spellings), np.int64),
            _get_token_ids(list(chain(*spellings)), ids),
        )


def _parse_text_block(text: str, id_by_code_point: np.ndarray, ids: Mapping[str, int]) -> _Block:
    """Parse `text` with array operations, creating no string for a one-character token name."""
    code_points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    is_newline = code_points == ord("\n")
    edges = np.flatnonzero(np.diff(~is_newline & (code_points != ord(" ")), prepend=False))
    starts, stops = edges[::2], edges[1::2]  # Of each field.
    row_ends = starts.searchsorted(np.flatnonzero(is_newline))  # As field indices.
    field_counts = np.diff(row_ends, prepend=0)
    word_fields = (row_ends - field_counts)[field_counts > 0]

    is_token = np.ones(len(starts), bool)
    is_token[word_fields] = False
    token_ids = id_by_code_point.take(code_points[starts], mode="clip")
    long_fields = np.flatnonzero(is_token & (stops - starts > 1))
    long_names = _extract_fields(code_points, starts[long_fields], stops[long_fields])
    token_ids[long_fields] = _get_token_ids(long_names, ids)
    words = np.full(len(field_counts), "", object)
    words[field_counts > 0] = _extract_fields(code_points, starts[word_fields], stops[word_fields])
    lengths = np.maximum(field_counts - 1, 0)
    return _Block(_TextRows(text), words.tolist(), lengths, token_ids[is_token])


def _extract_fields(code_points: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[str]:
    # One gather and one `split` are several times faster than a slice for each field.
    sizes = stops - starts + 1  # Including the delimiter.
    ends = sizes.cumsum()
    selected = code_points[(starts + sizes - ends).repeat(sizes) + np.arange(sizes.sum())]
    selected[ends - 1] = ord(" ")
    return selected.tobytes().decode("utf-32-le").split(" ")[:-1]


def _get_token_ids(names: Sequence[str], ids: Mapping[str, int]) -> np.ndarray:
    return np.fromiter(map(ids.get, names, repeat(_NO_TOKEN)), np.int32, len(names))
