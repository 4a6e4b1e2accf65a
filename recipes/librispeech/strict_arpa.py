"""Rewriting an ARPA file for KenLM, which rejects byte-order marks and requires tabs."""

import re
from collections.abc import Iterable, Iterator
from itertools import dropwhile
from pathlib import Path

from fltop.files.compressed import read_lines


def write_strict_arpa(source: Path, target: Path) -> None:
    with target.open("wb") as output:
        output.writelines(_normalize_lines(read_lines(source)))


def _normalize_lines(lines: Iterable[bytes]) -> Iterator[bytes]:
    rows = dropwhile(lambda line: line.strip().lower() != b"\\data\\", lines)
    next(rows, None)
    yield b"\\data\\\n"
    order = 0
    for fields in filter(None, map(bytes.split, rows)):
        if fields[0].startswith(b"\\"):
            order += 1
            yield b"\n%b\n" % fields[0].lower()
        elif order:
            words = b" ".join(fields[1 : order + 1])
            yield b"\t".join([fields[0], words, *fields[order + 1 :]]) + b"\n"
        else:
            yield b"ngram %b=%b\n" % tuple(re.findall(rb"\d+", b" ".join(fields)))
