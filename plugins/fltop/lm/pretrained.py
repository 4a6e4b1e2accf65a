"""The `language_model/` directory that pyctcdecode saves beside a pretrained acoustic model."""

import json
import math
from collections.abc import Collection
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from fltop.files.atomic import atomic_write
from fltop.files.compressed import read_blocks, write_blocks
from fltop.files.hub import resolve_model_directory
from fltop.files.text import FilePath, read_json_object, write_text
from fltop.lm.kenlm_binary import MAGIC
from fltop.lm.ngram import NgramModel
from fltop.lm.tables import UNKNOWN_ID
from fltop.options import MAX_WEIGHT
from fltop.runtime.validation import check_number

LM_DIRECTORY_NAME, WEIGHTS_FILE, UNIGRAMS_FILE = "language_model", "attrs.json", "unigrams.txt"
LN_10 = math.log(10)
# The search also penalizes each letter of an unknown word, so it applies only this fraction of
# `unk_score_offset`. That makes the two defaults agree. The full offset adds up to 1 point of WER.
UNK_OFFSET_SCALE = 0.1

_LM_SUFFIXES = {".arpa", ".bin", ".binary"}


class Weights(NamedTuple):
    """pyctcdecode's LM weights, with its names and defaults."""

    alpha: float = 0.5  # The weight of natural logarithms, whereas `lm_weight` is that of log10.
    beta: float = 1.5
    unk_score_offset: float = -10.0
    score_boundary: bool = True

    def to_options(self) -> dict[str, Any]:
        """Validate the weights, and return the equivalent keyword arguments of `Decoder`."""
        for name in "alpha", "beta", "unk_score_offset":
            check_number(name, getattr(self, name), -MAX_WEIGHT, MAX_WEIGHT)
        options = {"lm_weight": self.alpha * LN_10, "word_score": self.beta}
        if self.unk_score_offset != Weights().unk_score_offset:
            offset = UNK_OFFSET_SCALE * self.unk_score_offset
            options["unk_score"] = self.beta + self.alpha * LN_10 * offset
        return options


class StoredLm(NamedTuple):
    path: Path  # Of the ARPA file or KenLM binary.
    unigrams: list[str]
    weights: Weights


def find_lm_directory(model: FilePath) -> Path | None:
    """Return the LM directory of `model`, a hub name or a local path, or None if it has none."""
    directory = resolve_model_directory(model, [f"{LM_DIRECTORY_NAME}/*"]) / LM_DIRECTORY_NAME
    return directory if directory.exists() else None


def read_stored_lm(directory: Path, encoding: str | None = None) -> StoredLm:
    """Read the weights and the unigrams, in `encoding`, from `directory`; not the n-grams."""
    lm_path, attributes = find_lm_file(directory), read_json_object(directory / WEIGHTS_FILE)
    try:
        if missing := [name for name in Weights._fields if name not in attributes]:
            raise ValueError(f"{missing[0]} is missing")
        weights = Weights(*(attributes[name] for name in Weights._fields))
        weights.to_options()
    except ValueError as error:
        raise ValueError(f"{directory / WEIGHTS_FILE}: {error}") from None
    unigrams_path = directory / UNIGRAMS_FILE
    try:
        text = unigrams_path.read_text(encoding or "utf-8") if unigrams_path.exists() else ""
    except UnicodeDecodeError as error:
        raise ValueError(f"cannot read the words in {unigrams_path}: {error}") from None
    lines = (line.strip(" \t") for line in text.removeprefix("\N{BOM}").split("\n"))
    return StoredLm(lm_path, list(filter(None, lines)), weights)


def find_lm_file(directory: Path) -> Path:
    paths = [
        path
        for path in sorted(directory.iterdir())
        if not path.name.startswith((".", "__")) and path.name not in (WEIGHTS_FILE, UNIGRAMS_FILE)
    ]
    paths = [path for path in paths if _LM_SUFFIXES.intersection(path.suffixes)] or paths
    if len(paths) != 1:
        names = " and ".join(path.name for path in paths) or "none"
        raise ValueError(f"{directory} must hold one ARPA file or KenLM binary, but has {names}")
    return paths[0]


def write_stored_lm(directory: Path, lm: StoredLm, encoding: str | None = None) -> None:
    """Copy `lm` into `directory`, in pyctcdecode's format, with the unigrams in `encoding`."""
    directory.mkdir(parents=True, exist_ok=True)
    # pyctcdecode accepts only these suffixes, and its KenLM may be built without decompression.
    name = lm.path.stem if Path(lm.path.stem).suffix in _LM_SUFFIXES else lm.path.name
    if Path(name).suffix not in _LM_SUFFIXES:
        name += ".bin" if next(read_blocks(lm.path), b"").startswith(MAGIC) else ".arpa"
    for path in directory.iterdir():
        if _LM_SUFFIXES.intersection(path.suffixes) and path.name not in (name, lm.path.name):
            raise FileExistsError(f"{directory} already holds another language model, {path.name}")
    if directory.resolve() != lm.path.parent.resolve():  # Otherwise the LM is there already.
        write_blocks(directory / name, read_blocks(lm.path))
        if name != lm.path.name:
            (directory / lm.path.name).unlink(missing_ok=True)  # The copy of an earlier save.
    with atomic_write(directory / UNIGRAMS_FILE) as temporary_path:
        temporary_path.write_text("".join(f"{word}\n" for word in lm.unigrams), encoding or "utf-8")
    weights = json.dumps(lm.weights._asdict(), default=lambda number: number.item())
    write_text(directory / WEIGHTS_FILE, weights)


def select_known_words(lm: NgramModel, unigrams: Collection[str]) -> list[str]:
    """Return the sorted `unigrams` that `lm` contains or, if there are none, all words of `lm`."""
    words = sorted(set(unigrams))
    known_words = list(compress(words, lm.get_word_ids(words) != UNKNOWN_ID)) or lm.list_words()
    if not known_words:
        raise ValueError("the language model does not list its words, so it needs unigrams")
    return known_words
