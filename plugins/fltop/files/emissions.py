"""Emission files: .npz keyed by utterance id, .npy and .pt."""

import json
import zipfile
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fltop.files.atomic import atomic_write
from fltop.files.torch_archives import READ_ERRORS, load_torch_file

EMISSION_SUFFIXES = ".npz", ".npy", ".pt"
TOKENS_FILENAME = "tokens.txt"  # The default token file, in the same directory.
_METADATA_PREFIX = b"fltop "
MAX_METADATA_BYTES = 65_535 - len(_METADATA_PREFIX)  # The limit of a ZIP file's comment.


class EmissionFile:
    """Maps utterance ids to (frames, vocab_size) arrays, which .npz and .npy files load lazily.

    If the file has no ids, they derive from the stem of `path`: `dev`, or `dev-0`, `dev-1`, ...
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.suffix.lower() not in EMISSION_SUFFIXES:
            raise ValueError(f"{path}: emissions must be in an .npz, .npy or .pt file")
        self.ids = list(self._open_utterances())
        if not self.ids:
            raise ValueError(f"{path} contains no utterances")

    def __getitem__(self, utterance_id: str) -> np.ndarray:
        utterances = self._open_utterances()
        try:
            emissions = utterances[utterance_id]
        except READ_ERRORS as error:
            raise self._build_read_error(error) from None
        return np.array(emissions) if isinstance(emissions, np.memmap) else emissions

    def read_metadata(self) -> dict[str, Any]:
        """Return the `metadata` that `write_emissions` stored in the file, or {}."""
        archive = getattr(self._open_utterances(), "zip", None)
        comment = archive.comment if archive else b""
        has_metadata = comment.startswith(_METADATA_PREFIX)
        return json.loads(comment.removeprefix(_METADATA_PREFIX)) if has_metadata else {}

    # Only one file stays open, since one file per utterance could exceed the descriptor limit.
    @lru_cache(maxsize=1)  # noqa: B019
    def _open_utterances(self) -> Mapping[str, np.ndarray]:
        if self.path.suffix.lower() == ".pt":
            return _index_by_id(load_torch_file(self.path), self.path.stem)
        try:
            content = np.load(self.path, mmap_mode="r", allow_pickle=False)
        except READ_ERRORS as error:
            raise self._build_read_error(error) from None
        return _index_by_id(content, self.path.stem)

    def _build_read_error(self, error: Exception) -> ValueError:
        # The rest of NumPy's message recommends loading the file unsafely.
        cause = str(error).split(". ")[0].split(", ")[0]
        return ValueError(f"{self.path} is damaged, or contains more than plain arrays: {cause}")


def write_emissions(
    path: Path, utterances: Mapping[str, np.ndarray], metadata: dict[str, Any] | None = None
) -> None:
    """Write an .npz file. `metadata` becomes the archive's comment, which NumPy ignores."""
    # `np.savez` would mistake an utterance id such as "file" for one of its parameters.
    with atomic_write(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.comment = _METADATA_PREFIX + json.dumps(metadata).encode() if metadata else b""
        for utterance_id, emissions in utterances.items():
            with archive.open(f"{utterance_id}.npy", "w", force_zip64=True) as member:
                np.save(member, emissions)


def _index_by_id(content: Any, stem: str) -> Mapping[str, np.ndarray]:
    if isinstance(content, dict):
        return {str(key): emissions for key, emissions in content.items()}
    if isinstance(content, Mapping):  # An .npz file, which must stay lazy.
        return content
    stem = "_".join(stem.split())
    if isinstance(content, list | tuple) or np.ndim(content) == 3:
        return {f"{stem}-{index}": emissions for index, emissions in enumerate(content)}
    return {stem: content}
