"""The version check of pickled decoders, whose internal structures only the same source can read.

Stored pickles refer to this module and to `check_source` by name.
"""

import hashlib
import pickle
from functools import cache
from pathlib import Path
from typing import Any


@cache
def compute_source_digest() -> str:
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


class SourceDigestGuard:
    """As the first item of a pickled state, it stops other versions of fltop from unpickling."""

    def __reduce__(self) -> tuple[Any, ...]:
        return check_source, (compute_source_digest(),)


def check_source(digest: str) -> None:
    if digest != compute_source_digest():
        raise pickle.UnpicklingError(
            "this decoder was pickled by another version of fltop; build it again from its files"
        )


def __getattr__(name: str) -> None:
    """Reject old decoder classes. `fltop/__init__.py` aliases their removed modules to this one."""
    if name in ("Decoder", "GraphDecoder", "Engine"):
        check_source("")
    raise AttributeError(name)
