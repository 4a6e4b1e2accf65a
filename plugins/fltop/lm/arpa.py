"""The ARPA reader: Python reads the header and the sections, and a kernel parses the n-grams.

Any file that KenLM accepts gets KenLM's scores. In addition, text may precede the header, spaces
may replace tabs, and a byte-order mark and the case of the section headings are ignored.
"""

import codecs
import re
from collections.abc import Iterable
from typing import NoReturn, TypeAlias

import numpy as np

from fltop.files.compressed import align_blocks_to_lines
from fltop.lm.builder import BuiltModel, InvalidNgramError, ProbingBuilder
from fltop.lm.ngram import MAX_ORDER
from fltop.lm.tables import UNKNOWN_ID, hash_word
from fltop.runtime.jit import inline, kernel, to_int64
from fltop.runtime.process import create_progress_bar

_MAX_PREAMBLE_LINES = 100_000
# The magic bytes of other formats. IRSTLM's text formats resemble ARPA, but their numbers differ.
_UNSUPPORTED_FORMATS = {
    rb"(i|q|iq)ARPA\b|Q?blmt": "IRSTLM's own format; convert it with `compile-lm --text=yes`",
    rb"SRILM_BINARY_NGRAM": "SRILM's binary format; convert it with `ngram -write-lm`",
    rb"mmap lm ": "KenLM's binary format; pass the ARPA file that it was made from",
    rb"Trie Language Model": "Sphinx's binary format; convert it with `sphinx_lm_convert`",
    rb"\xd6\xfd\xb2\x7e": "OpenFst's format; pass the ARPA file that it was made from",
    rb"PK\x03\x04": "a zip archive; pass an ARPA file or a KenLM binary",
}
_UNIGRAM_LINE = re.compile(rb"\S+[ \t\r]+([^ \t\r\n]+).*")  # The group is the word.

_OK, _MALFORMED_LINE, _POSITIVE_SCORE = range(3)
_ERROR_MESSAGES = {
    _MALFORMED_LINE: "expected a log10 probability, {order} word(s) and an optional back-off",
    _POSITIVE_SCORE: "a log10 probability is above 0",
}

# A byte offset into the text. Unsigned, so that Numba omits the test for a negative index.
Offset: TypeAlias = np.uint64
_ONE = Offset(1)
_TAB, _NEWLINE, _RETURN, _SPACE, _BACKSLASH = b"\t\n\r \\"
_LEADING_WHITESPACE = tuple(b" \t\v\f\r")
_PLUS, _MINUS, _POINT, _ZERO, _E, _I, _N, _F = b"+-.0einf"
_LOWER_CASE_BIT = 0x20
_MAX_EXPONENT, _MAX_MANTISSA, _MAX_BACKOFF = 64, 10**17, 1e30
_POWERS_OF_TEN = 10.0 ** np.arange(-_MAX_EXPONENT, _MAX_EXPONENT + 1)


def read_arpa(blocks: Iterable[bytes]) -> BuiltModel:
    """Build a model from `blocks`, the ARPA text. Only one block is in memory at a time."""
    reader = _LineReader(blocks)
    counts, line = _read_header(reader)
    builder = ProbingBuilder(counts)
    with create_progress_bar("reading the LM", "n-grams", sum(counts)) as progress:
        for order, expected in enumerate(counts, 1):
            if line.lower() != b"\\%d-grams:" % order:
                reader.raise_error(f"expected \\{order}-grams:", line)
            actual = 0
            while reader.refill():
                actual += (row_count := _read_ngrams(reader, order, builder))
                progress.update(row_count)
                if reader.offset < len(reader.block):  # The parser stopped at the next heading.
                    break
            line = reader.read_nonblank_line()
            if actual != expected:
                raise ValueError(
                    f"its header counts {expected:,} {order}-grams, but it has {actual:,}"
                )
    if line.lower() != b"\\end\\":
        reader.raise_error("expected \\end\\", line)
    # Reading to the end of the file also makes a decompressor verify its checksum.
    while reader.refill():
        if b"\\data\\" in reader.block[reader.offset :]:
            raise ValueError("a second model follows \\end\\; joining files does not mix models")
        reader.offset = len(reader.block)
    model = builder.finalize_model()
    if UNKNOWN_ID in model.get_word_ids(["<s>", "</s>"]):
        raise ValueError("its 1-grams lack <s> or </s>")
    return model


class _LineReader:
    """A cursor at byte `offset` of `block`, which always contains whole lines."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._blocks, self._preceding_line_count = align_blocks_to_lines(blocks), 0
        self.block, self.offset = b"", 0

    def refill(self) -> bool:
        """Load the next block if `block` is consumed. Return False at the end of the file."""
        if self.offset == len(self.block):
            # NumPy is ten times as fast as `bytes.count`.
            is_newline = np.frombuffer(self.block, np.uint8) == _NEWLINE
            self._preceding_line_count += int(np.count_nonzero(is_newline))
            self.block, self.offset = next(self._blocks, b""), 0
        return bool(self.block)

    def read_line(self) -> bytes:
        """Return the next line, stripped of surrounding whitespace."""
        if not self.refill():
            raise ValueError(
                f"it is cut off after line {self._preceding_line_count:,}, before \\end\\"
            )
        start, self.offset = self.offset, self.block.index(b"\n", self.offset) + 1
        return self.block[start : self.offset].strip()

    def read_nonblank_line(self) -> bytes:
        return next(filter(None, iter(self.read_line, None)))

    def raise_error(self, cause: str, line: bytes) -> NoReturn:
        """Raise ValueError with `cause` and the number of `line`, the line that was read last."""
        number = self._preceding_line_count + self.block.count(b"\n", 0, self.offset)
        cause = cause if self.refill() else f"the file seems cut off: {cause}"
        raise ValueError(f"line {number}: {cause}, in {line[:80].decode(errors='replace')!r}")


def _read_header(reader: _LineReader) -> tuple[list[int], bytes]:
    """Return the n-gram count of each order, and the first line after those counts."""
    _skip_preamble(reader)
    counts: list[int] = []
    while match := re.match(
        rb"(?i)ngram\s+(\d{1,9})\s*=\s*(\d{1,18})\b", line := reader.read_nonblank_line()
    ):
        counts.append(int(match[2]))
        if int(match[1]) != len(counts) or len(counts) > MAX_ORDER:
            reader.raise_error(f"orders must count up from 1 to at most {MAX_ORDER}", line)
    if not counts:
        reader.raise_error("expected `ngram 1=COUNT`", line)
    return counts, line


def _skip_preamble(reader: _LineReader) -> None:
    for _ in range(_MAX_PREAMBLE_LINES):
        if not reader.refill():
            break
        line = reader.read_line().removeprefix(codecs.BOM_UTF8)
        if line.lower() == b"\\data\\":
            return
        for magic, description in _UNSUPPORTED_FORMATS.items():
            if re.match(magic, line):
                raise ValueError(f"it is not ARPA but {description}")
    raise ValueError("it is neither a KenLM binary nor UTF-8 ARPA text with \\data\\ and 1-grams")


def _read_ngrams(reader: _LineReader, order: int, builder: ProbingBuilder) -> int:
    """Add the n-grams of `order` in the current block to `builder`, and return their count."""
    text, start = np.frombuffer(reader.block, np.uint8), reader.offset
    capacity = (len(text) - start) // (2 * order + 2) + 1  # A field takes at least two bytes.
    keys, weights = np.empty((capacity, order), np.uint64), np.empty((capacity, 2), np.float32)
    line_offsets = np.empty(capacity, np.int64)
    status, row_count, reader.offset = _parse_ngrams(text, start, keys, weights, line_offsets)
    if status != _OK:
        reader.raise_error(_ERROR_MESSAGES[status].format(order=order), reader.read_line())
    try:
        if order == 1:
            words = _UNIGRAM_LINE.findall(reader.block, start, reader.offset)
            builder.add_unigrams(words, keys[:row_count, 0], weights[:row_count])
        else:
            builder.add_ngrams(keys[:row_count], weights[:row_count])
    except InvalidNgramError as error:
        reader.offset = int(line_offsets[error.row])
        reader.raise_error(error.cause, reader.read_line())
    return row_count


@kernel
def _parse_ngrams(
    text: np.ndarray, start: int, keys: np.ndarray, weights: np.ndarray, line_offsets: np.ndarray
) -> tuple[int, int, int]:
    """Parse `probability word ... [back-off]` lines until a heading, an error or the end.

    Args:
        text: uint8. It must end with a newline, which terminates every loop of the parser.
        start: the offset of the first line to parse.
        keys: output, (capacity, order): the `hash_word` of each word.
        weights: output, (capacity, 2): the probability and the back-off.
        line_offsets: output, (capacity,): the offset of each row's line.

    Returns:
        `(status, row_count, offset of the first unparsed line)`.
    """
    row, offset = 0, Offset(start)
    while offset < len(text):
        line_offset = to_int64(offset)
        while text[offset] in _LEADING_WHITESPACE:
            offset += _ONE
        if text[offset] == _BACKSLASH:
            return _OK, row, line_offset
        if text[offset] != _NEWLINE:
            probability, offset = _parse_float(text, offset)
            if not probability <= 0 or row == len(keys):
                return _POSITIVE_SCORE if probability > 0 else _MALFORMED_LINE, row, line_offset
            for column in range(keys.shape[1]):
                word_start = offset = _skip_separators(text, offset)
                while not _is_delimiter(text[offset]):
                    offset += _ONE
                if offset == word_start:
                    return _MALFORMED_LINE, row, line_offset
                keys[row, column] = hash_word(text, to_int64(word_start), to_int64(offset))
            backoff, offset = np.float32(0), _skip_separators(text, offset)
            if text[offset] != _NEWLINE:
                backoff, offset = _parse_float(text, offset)
                offset = _skip_separators(text, offset)
            if text[offset] != _NEWLINE or not backoff < _MAX_BACKOFF:
                return _MALFORMED_LINE, row, line_offset
            weights[row, 0], weights[row, 1], line_offsets[row] = probability, backoff, line_offset
            row += 1
        offset += _ONE
    return _OK, row, len(text)


@inline
def _is_delimiter(byte: np.uint8) -> bool:
    """Return whether `byte` ends a field. As in KenLM, any other byte can be part of a word."""
    return bool(byte <= _SPACE and byte in (_SPACE, _TAB, _NEWLINE, _RETURN))


@inline
def _skip_separators(text: np.ndarray, offset: Offset) -> Offset:
    """Return the offset of the next field or newline, from `offset` on."""
    while text[offset] != _NEWLINE and _is_delimiter(text[offset]):
        offset += _ONE
    return offset


@inline
def _parse_float(text: np.ndarray, offset: Offset) -> tuple[np.float32, Offset]:
    """Return `(value, end offset)` of the decimal or "inf" at `offset`. Other fields give NaN."""
    sign, offset = _parse_sign(text, offset)
    if _starts_with_inf(text, offset):
        value, offset = np.inf, offset + Offset(3)
    else:
        value, offset = _parse_magnitude(text, offset)
    return np.float32(sign * value if _is_delimiter(text[offset]) else np.nan), offset


@inline
def _starts_with_inf(text: np.ndarray, offset: Offset) -> bool:
    return bool(
        text[offset] | _LOWER_CASE_BIT == _I
        and text[offset + Offset(1)] | _LOWER_CASE_BIT == _N
        and text[offset + Offset(2)] | _LOWER_CASE_BIT == _F
    )


@inline
def _parse_magnitude(text: np.ndarray, start: Offset) -> tuple[float, Offset]:
    """Return `(value, end offset)` of the unsigned decimal at `start`; NaN if it lacks digits."""
    mantissa, exponent, offset = _parse_digits(text, start, 0)
    has_digits = offset > start
    if text[offset] == _POINT:
        start = offset + _ONE
        mantissa, dropped_count, offset = _parse_digits(text, start, mantissa)
        has_digits |= offset > start
        exponent += dropped_count - to_int64(offset - start)
    if text[offset] | _LOWER_CASE_BIT == _E:
        sign, start = _parse_sign(text, offset + _ONE)
        power, _, offset = _parse_digits(text, start, 0)
        has_digits &= offset > start
        exponent += sign * power
    scale = _POWERS_OF_TEN[min(max(exponent, -_MAX_EXPONENT), _MAX_EXPONENT) + _MAX_EXPONENT]
    return mantissa * scale if has_digits else np.nan, offset


@inline
def _parse_sign(text: np.ndarray, offset: Offset) -> tuple[int, Offset]:
    is_negative = text[offset] == _MINUS
    return -1 if is_negative else 1, offset + Offset(is_negative or text[offset] == _PLUS)


@inline
def _parse_digits(text: np.ndarray, offset: Offset, value: int) -> tuple[int, int, Offset]:
    """Append the digits at `offset` to `value`. Return `(value, dropped digits, end offset)`."""
    dropped_count = 0
    while _ZERO <= text[offset] <= _ZERO + 9:
        if value < _MAX_MANTISSA:
            value = 10 * value + (to_int64(text[offset]) - _ZERO)
        else:
            dropped_count += 1
        offset += _ONE
    return value, dropped_count, offset
