"""UTF-8 text and JSON files."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fltop.files.atomic import atomic_write

FilePath = str | os.PathLike[str]

# As in OpenFst and Kaldi, other white space such as U+00A0 may be part of a token or a word.
split_fields = re.compile(r"[^ \t\r\n]+").findall


def read_text(path: FilePath) -> str:
    """Return the text of `path`, without a byte-order mark and with universal newlines."""
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None


def read_fields(path: FilePath) -> Iterator[list[str]]:
    """Yield the fields of each line of `path`. An empty line yields [], to keep line numbers."""
    return map(str.split, read_text(path).split("\n"))


def write_text(path: FilePath, text: str) -> None:
    with atomic_write(Path(path)) as temporary:
        temporary.write_text(text, encoding="utf-8")


def read_json(path: FilePath) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or {} if the file does not exist."""
    content = read_json(path) if path.exists() else {}
    if not isinstance(content, dict):
        raise ValueError(f"{path} must contain a JSON object, not a {type(content).__name__}")
    return content
