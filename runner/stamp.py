"""A step's `.step.json`: the arguments and inputs of its directory, and whether it finished.

recipe   the step's signature: its `arguments`, and a fingerprint of each of its `inputs`
done     the `--extra` arguments with which it finished; absent while it is unfinished
results  the files that it wrote
"""

import hashlib
import itertools
import json
import os
import shutil
from pathlib import Path
from typing import Any

from fltop.files.text import read_text, write_text
from locks import LOCK_FILENAME, find_step_directory

STAMP_FILENAME = ".step.json"
_METADATA_NAMES = (STAMP_FILENAME, LOCK_FILENAME, "log")
# An input up to this size is fingerprinted by its contents, so an identical rebuild invalidates
# nothing. A larger one would take too long to read, and is fingerprinted by modification times.
_MAX_HASHED_BYTES = 64 << 20


class Stamp:
    def __init__(
        self, directory: Path, signature: dict[str, Any], extra_arguments: list[str]
    ) -> None:
        self._directory, self._signature = directory, signature
        self._extra_arguments = extra_arguments
        self._stored = _read_stamp(directory)

    def is_up_to_date(self) -> bool:
        return (
            self._stored.get("recipe") == self._signature
            and self._stored.get("done") == self._extra_arguments
            and all((self._directory / name).exists() for name in self._stored["results"])
        )

    def mark_started(self, keep_outdated: bool) -> None:
        """Delete the outputs of another signature, or move them away if `keep_outdated` is set.

        Outputs of the same signature stay, so that the step resumes from them.
        """
        directory = self._directory
        outputs = [path for path in directory.iterdir() if path.name not in _METADATA_NAMES]
        if outputs and not self._stored:
            raise ValueError(f"{directory} contains files that run.sh did not make; move them away")
        if outputs and self._stored["recipe"] != self._signature:
            self._write_stamp(self._stored["recipe"])  # Unfinished, in case of an interruption.
            if keep_outdated:
                self._move_to_backup(outputs)
            else:
                print(f"{directory}: its inputs or options have changed")
                for path in outputs:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
        for temporary_path in directory.rglob(".partial-*"):
            temporary_path.unlink()
        self._write_stamp(self._signature)

    def mark_finished(self) -> None:
        results = _list_files(self._directory)
        self._write_stamp(self._signature, done=self._extra_arguments, results=results)

    def _move_to_backup(self, outputs: list[Path]) -> None:
        directory = self._directory
        candidates = (directory.with_name(f"{directory.name}.old-{n}") for n in itertools.count(1))
        backup = next(path for path in candidates if not path.exists())
        print(f"{directory}: its inputs or options have changed; the old run is now {backup}")
        backup.mkdir()
        shutil.copy(directory / STAMP_FILENAME, backup)  # So that it resumes if it is moved back.
        for path in outputs:
            path.rename(backup / path.name)

    def _write_stamp(self, signature: dict[str, Any], **fields: Any) -> None:
        text = json.dumps({"recipe": signature, **fields}, indent=1)
        write_text(self._directory / STAMP_FILENAME, text)


def compute_fingerprint(path: Path) -> str:
    """Hash a file or a directory. Raise ValueError if it is missing, or its step is unfinished."""
    if not path.exists():
        raise ValueError(f"{path} is missing; run the stage that makes it")
    if (directory := find_step_directory(path)) and "done" not in _read_stamp(directory):
        raise ValueError(f"{path} is unfinished; run the stage that makes it")
    files = {name: path / name for name in _list_files(path)} if path.is_dir() else {"": path}
    stats = {name: file.stat() for name, file in files.items()}
    is_small = sum(stat.st_size for stat in stats.values()) <= _MAX_HASHED_BYTES
    digest = hashlib.sha256()
    for name, stat in stats.items():
        digest.update(os.fsencode(f"{name}\0{stat.st_size}\0"))
        digest.update(files[name].read_bytes() if is_small else b"%d" % stat.st_mtime)
    return digest.hexdigest()[:16]


def _list_files(directory: Path) -> list[str]:
    """Return the sorted relative paths under `directory`, without logs and hidden files."""
    paths = []
    for parent, subdirectories, filenames in os.walk(directory, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if name != "log" and name[0] != "."]
        prefix = Path(parent).relative_to(directory)
        paths += [str(prefix / name) for name in filenames if name[0] != "."]
    return sorted(paths)


def _read_stamp(directory: Path) -> dict[str, Any]:
    path = directory / STAMP_FILENAME
    try:
        return json.loads(read_text(path)) if path.exists() else {}
    except json.JSONDecodeError:
        raise ValueError(f"{path} is not valid JSON; remove {directory} to rebuild it") from None
