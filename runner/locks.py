"""File locks for runs that share a work directory. A lock is released when its process exits.

A step locks its inputs before its output directory, so steps cannot deadlock.
"""

import fcntl
import os
from pathlib import Path

LOCK_FILENAME = ".lock"


class DirectoryLock:
    def __init__(self, directory: Path, open_flags: int = os.O_CREAT | os.O_RDWR) -> None:
        self._directory = directory
        self.descriptor = os.open(directory / LOCK_FILENAME, open_flags, 0o666)

    def acquire_shared(self) -> None:
        self._acquire_lock(fcntl.LOCK_SH)

    def acquire_exclusive(self) -> None:
        # Two processes that both upgraded a shared lock would deadlock.
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        self._acquire_lock(fcntl.LOCK_EX)

    def _acquire_lock(self, operation: int) -> None:
        try:
            fcntl.flock(self.descriptor, operation | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"{self._directory}: waiting for another run to release its lock", flush=True)
            fcntl.flock(self.descriptor, operation)


def find_step_directory(path: Path) -> Path | None:
    """Return the output directory of the step that writes `path`, or None if no step does."""
    directory = path if path.is_dir() else path.parent
    return directory if (directory / LOCK_FILENAME).exists() else None


def lock_input(path: Path) -> None:
    """Prevent other runs from rebuilding `path` until this process exits."""
    if directory := find_step_directory(path):
        DirectoryLock(directory, os.O_RDONLY).acquire_shared()
