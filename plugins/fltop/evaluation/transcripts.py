"""Transcript files: Kaldi's `id word ...`, sclite's `word ... (id)`, and lines without ids."""

import re
from collections.abc import Sequence

from fltop.files.text import FilePath, read_text

TRANSCRIPT_FORMATS = "kaldi", "trn", "lines"

_TRN_ID = re.compile(r"\(([^\s()]+)(?: -?\d+)?\)$")  # Sphinx appends a score to the id.
_TRN_ALTERNATIVES = re.compile(r"\{[^{}/]*/[^{}]*\}")
_ID_CHARACTER = re.compile(r"[\d_/]")
# In this many sentences, some first words also occur later in a sentence, which ids do not.
_MIN_LINES_FOR_RECURRENCE, _MAX_RECURRING_FRACTION = 10, 0.1


def read_transcript_files(
    paths: Sequence[FilePath], file_format: str | None = None
) -> list[dict[str, str]]:
    """Read a reference file and its hypothesis files into texts by utterance id.

    Args:
        paths: the references, and then the hypotheses.
        file_format: one of `TRANSCRIPT_FORMATS`, or None to detect it. With "lines", the ids are
            the line numbers.
    """
    files = [read_text(path).removesuffix("\n").split("\n") for path in paths]
    if not (file_format == "lines" if file_format else _lacks_ids(files[0], paths[0])):
        return [parse_transcripts(*pair, file_format) for pair in zip(files, paths, strict=True)]
    # A blank line is an empty transcript, unless all files have only blank lines from there on.
    line_count = max(
        (number for lines in files for number, line in enumerate(lines, 1) if line.strip()),
        default=0,
    )
    if any(len(lines) < line_count for lines in files):
        counts = ", ".join(f"{path} has {len(x):,}" for path, x in zip(paths, files, strict=True))
        raise ValueError(f"files without ids need the same number of lines, but {counts}")
    return [{str(index + 1): lines[index] for index in range(line_count)} for lines in files]


def parse_transcripts(
    lines: list[str], path: FilePath, file_format: str | None = None
) -> dict[str, str]:
    """Return the texts by utterance id in the `lines` of `path`, a "kaldi" or "trn" file."""
    is_trn = file_format == "trn" if file_format else _is_trn(lines)
    transcripts: dict[str, str] = {}
    for line_number, line in enumerate(map(str.strip, lines), 1):
        if not line or (is_trn and line.startswith(";;")):
            continue
        location = f"{path}, line {line_number}"
        key, *words = _split_trn_line(line, location) if is_trn else line.split()
        text = " ".join(words)
        if transcripts.setdefault(key, text) != text:
            raise ValueError(f"{location}: {key!r} has a second transcript")
    return transcripts


def _split_trn_line(line: str, location: str) -> list[str]:
    """Return the id and the words of `line`."""
    if not (match := _TRN_ID.search(line)):
        raise ValueError(f"{location}: a line of a trn file must end in its id, as in `word (id)`")
    if alternatives := _TRN_ALTERNATIVES.search(line):
        raise ValueError(f"{location}: trn alternatives are not supported: {alternatives[0]!r}")
    return [match[1], *line[: match.start()].split()]


def _is_trn(lines: list[str]) -> bool:
    """Return whether most `lines` end in an id, and not in a word such as (laughs)."""
    lines = [line for line in map(str.strip, lines) if line and not line.startswith(";;")]
    last_fields = [match[1] for match in map(_TRN_ID.search, lines) if match]
    return 2 * len(last_fields) > len(lines) and (
        all(map(_ID_CHARACTER.search, last_fields))
        or not (
            len(set(last_fields)) < len(lines)
            or all(_ID_CHARACTER.search(line.split()[0]) for line in lines)
        )
    )


def _lacks_ids(lines: list[str], path: FilePath) -> bool:
    """Return whether the first fields of `lines` are words. Raise ValueError if it is ambiguous."""
    rows = [fields for fields in map(str.split, lines) if fields]
    first_fields, words = [row[0] for row in rows], {word for row in rows for word in row[1:]}
    id_count = sum(bool(_ID_CHARACTER.search(field)) for field in first_fields)
    folded_words = set(map(str.casefold, words))  # A sentence's first word may be capitalized.
    recurring_count = sum(field.casefold() in folded_words for field in first_fields)
    if (
        id_count == len(rows)
        or _is_trn(lines)
        or any(re.match(r"\S+\t\S", line) for line in lines)
        or (len(rows) > 1 and all(len(field) == 1 for field in first_fields))
        or ("".join(words).isupper() and not "".join(first_fields).isupper())
    ):
        return False
    if 2 * id_count <= len(rows) and len(set(first_fields)) < len(set(map(tuple, rows))):
        return True  # Different lines have the same first field.
    is_large = words and len(rows) >= _MIN_LINES_FOR_RECURRENCE
    if is_large and recurring_count <= _MAX_RECURRING_FRACTION * len(rows):
        return False
    example = next(field for field in first_fields if not _ID_CHARACTER.search(field))
    raise ValueError(
        f"{path}: {example!r} could be an utterance id or a word; pass --format kaldi for "
        "`id word ...` lines, or --format lines for lines without ids"
    )
