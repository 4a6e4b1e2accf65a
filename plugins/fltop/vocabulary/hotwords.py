"""Loading hotwords from a list, a mapping or a file, and assigning their weights."""

import math
import os
import re
from collections.abc import Mapping

import regex

from fltop.files.text import FilePath, read_text
from fltop.options import MAX_HOTWORDS, OPTIONS, HotwordSource
from fltop.vocabulary.normalization import IDEOGRAPHIC
from fltop.vocabulary.tokens import WORD_START, Tokens

# In a long list, some short phrase resembles almost any spoken word. So the length that gets the
# full default weight grows with the logarithm of the list's size: 8 letters among 1,000 phrases.
_MAX_UNSCALED_LIST_SIZE, _LETTERS_PER_DECADE = 10, 3.5

_NUMBER = r"([-+]?[\d.,]*\d\.?(?:e[-+]?\d+)?)"
# A weight follows a colon, as in sherpa-onnx, or a tab. A time such as 10:30 is part of the phrase.
_WEIGHTED_LINE = re.compile(rf"(.*?)(?!(?<=\d):\d)[:\uff1a\t]\s*{_NUMBER}", re.IGNORECASE)
_FUNASR_LINE = re.compile(rf"(.*\S)\s+{_NUMBER}", re.IGNORECASE)
# sherpa-onnx's files have a space between any two Chinese characters, even within a word.
_SPACE_BETWEEN_CHARACTERS = regex.compile(
    rf"(?<=(?<!\S){IDEOGRAPHIC.pattern})\s+(?={IDEOGRAPHIC.pattern}(?!\S))", regex.V1
)


def load_hotwords(source: HotwordSource, tokens: Tokens) -> dict[str, float | None]:
    """Map each phrase in `source` to its explicit weight, or None.

    Validation is deferred to `resolve_hotword_weights`, so that a repeated call is fast.
    """
    if isinstance(source, str | os.PathLike):
        return _read_hotword_file(source, tokens)
    if isinstance(source, Mapping):
        return dict(source)
    try:
        return dict.fromkeys(source)
    except TypeError as error:
        raise ValueError(
            "hotwords must be a list of phrases, a mapping from phrases to weights, or a path: "
            f"{error}"
        ) from None


def resolve_hotword_weights(
    hotwords: Mapping[str, float | None], default_weight: float
) -> dict[str, float]:
    """Validate `hotwords`, and replace each None with `default_weight`, scaled by phrase length."""
    if len(hotwords) > MAX_HOTWORDS:
        raise ValueError(f"there may be up to {MAX_HOTWORDS:,} hotwords, not {len(hotwords):,}")
    for phrase, weight in hotwords.items():
        if not isinstance(phrase, str):
            raise ValueError(f"hotwords must be strings, not {phrase!r}; a mapping gives weights")
        if weight is not None:
            OPTIONS["hotword_weight"].validate(f"the weight of the hotword {phrase!r}", weight)
    decades = math.log10(max(len(hotwords) / _MAX_UNSCALED_LIST_SIZE, 1))
    full_length = _LETTERS_PER_DECADE * decades if default_weight > 0 else 0
    return {
        phrase: default_weight * _compute_scale(phrase, full_length) if weight is None else weight
        for phrase, weight in hotwords.items()
    }


def _compute_scale(phrase: str, full_length: float) -> float:
    # The first letter does not count. A Chinese character or a kana counts as three letters.
    length = max(len(phrase) - 1, 0)
    length += 0 if phrase.isascii() else 2 * len(IDEOGRAPHIC.findall(phrase))
    return 1 if length >= full_length else length / full_length


def _read_hotword_file(path: FilePath, tokens: Tokens) -> dict[str, float | None]:
    if not os.path.exists(path):
        raise FileNotFoundError(
            f"there is no hotwords file {os.fspath(path)!r}; phrases go in a list"
        )
    numbered_lines = enumerate(map(str.strip, read_text(path).split("\n")), 1)
    lines = {line_number: line for line_number, line in numbered_lines if line}
    matches = {line_number: _WEIGHTED_LINE.fullmatch(line) for line_number, line in lines.items()}
    matches |= _match_funasr_lines({n: lines[n] for n in lines if not matches[n]}, tokens, path)
    weights = {}
    for line_number, match in matches.items():
        phrase, weight = match.groups() if match else (lines[line_number], None)
        if WORD_START in phrase:  # sherpa-onnx's older files list word pieces.
            phrase = phrase.replace(" ", "").replace(WORD_START, " ")
        phrase = phrase if phrase.isascii() else _SPACE_BETWEEN_CHARACTERS.sub("", phrase)
        try:
            weights[phrase.strip() or lines[line_number]] = (
                None if weight is None else float(weight)
            )
        except ValueError:
            raise ValueError(
                f"{path}, line {line_number}: expected a weight such as 2.5, found {weight!r}"
            ) from None
    return weights


def _match_funasr_lines(
    lines: dict[int, str], tokens: Tokens, path: FilePath
) -> dict[int, re.Match[str]]:
    """Return the matches of `lines`, by line number, if all are FunASR's `phrase weight`.

    Raise ValueError if their numbers could be either weights or part of the phrases.
    """
    matches = {n: match for n, line in lines.items() if (match := _FUNASR_LINE.fullmatch(line))}
    # Chinese text has no space before a number, so there a space suggests a weight.
    ambiguous = [n for n, match in matches.items() if IDEOGRAPHIC.match(match[1][-1])]
    if len(matches) == len(lines):
        has_digits = tokens.has_bytes or any(map(str.isdigit, "".join(tokens.plain_texts)))
        if ambiguous or not has_digits:
            return matches
        ambiguous = list(matches)
    if ambiguous:
        phrase, number = matches[ambiguous[0]].groups()
        raise ValueError(
            f"{path}, line {ambiguous[0]}: {number} could be a weight or part of the phrase; a "
            f"weight follows a colon or a tab, as in '{phrase}: {number}' or '{phrase} {number}: 7'"
        )
    return {}
