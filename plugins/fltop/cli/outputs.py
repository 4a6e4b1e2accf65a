"""Output directories and per-file error reports, shared by the subcommands."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from fltop.files.atomic import check_writable
from fltop.runtime.process import format_error
from fltop.transcription.transcript import replace_unprintable


def prepare_output_directory(
    directory: Path, output_paths: Iterable[Path], overwrite: bool
) -> None:
    """Create `directory` and check `output_paths`, so that a subcommand fails before its work."""
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"--out {directory} is a file, not a directory")
    directory.mkdir(parents=True, exist_ok=True)
    for path in output_paths:
        if path.exists() and not overwrite:
            raise ValueError(f"{path} exists; pass --overwrite, or another --out")
        check_writable(path)


class FileFailures:
    """Tracks which of `file_count` inputs failed, so that `subcommand` can finish the rest."""

    def __init__(self, subcommand: str, file_count: int, unit: str = "files") -> None:
        self._subcommand, self._file_count, self._unit = subcommand, file_count, unit
        self.paths: set[Path | str] = set()

    def log_message(self, message: str) -> None:
        tqdm.write(f"fltop {self._subcommand}: {replace_unprintable(message)}", sys.stderr)

    @contextmanager
    def catch_errors(self, path: Path | str) -> Iterator[None]:
        """Log and suppress a ValueError or OSError in the block, and mark `path` as failed."""
        try:
            yield
        except (ValueError, OSError) as error:
            message = format_error(error)
            self.log_message(f"error: {'' if str(path) in message else f'{path}: '}{message}")
            self.paths.add(path)

    def report_status(self) -> int:
        """Log the number of failed files, and return the exit status."""
        if self.paths and self._file_count > 1:
            self.log_message(f"{len(self.paths)} of {self._file_count} {self._unit} failed")
        return 1 if self.paths else 0
