"""Streaming large files, which may be pipes, or compressed with gzip, bzip2, xz or Zstandard."""

import codecs
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from xopen import xopen

from fltop.files.atomic import atomic_write
from fltop.files.text import FilePath

BLOCK_BYTES = 1 << 20
MAX_LINE_BYTES = 1 << 24


@contextmanager
def prefix_errors_with_path(path: FilePath) -> Iterator[None]:
    """Prefix the message of a ValueError with `path`, for parsers that see only the content."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_blocks(path: FilePath) -> Generator[bytes]:
    """Yield the decompressed content of `path` in blocks, opening and reading it only once."""
    # Hiding the name makes xopen detect the format from the content. Downloads are often misnamed.
    with open(path, "rb") as named, open(named.fileno(), "rb", closefd=False) as unnamed:
        try:
            with xopen(unnamed, "rb", threads=0) as file:
                yield from iter(lambda: file.read(BLOCK_BYTES), b"")
        except Exception as error:  # Each decompressor has a different exception class.
            raise ValueError(f"the file is cut off or corrupt: {error}") from None


def write_blocks(path: FilePath, blocks: Iterable[bytes | memoryview]) -> None:
    """Write `blocks` atomically, compressed if `path` ends in .gz, .bz2, .xz or .zst."""
    with atomic_write(Path(path)) as temporary, xopen(temporary, "wb", threads=0) as file:
        file.writelines(blocks)


def align_blocks_to_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the content of `blocks` in new blocks, each of which ends with a newline."""
    remainder = b""
    for block in blocks:
        if end := block.rfind(b"\n") + 1:
            yield remainder + memoryview(block)[:end]
            remainder = b""
        remainder += block[end:]
        if len(remainder) > MAX_LINE_BYTES:
            raise ValueError(f"a line is longer than {MAX_LINE_BYTES >> 20} MB")
    if remainder:
        yield remainder + b"\n"


def read_lines(path: FilePath) -> Iterator[bytes]:
    """Yield the decompressed lines of `path`, without line endings or a byte-order mark."""
    for block in align_blocks_to_lines(read_blocks(path)):
        yield from block.removeprefix(codecs.BOM_UTF8).splitlines()
