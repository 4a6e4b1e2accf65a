"""Support for plugins: reversible patches of a toolkit, and the frame counts of `fltop run`."""

import os
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType

# `fltop run` sets this environment variable to a directory that all of a script's processes share.
FRAME_COUNT_DIRECTORY_VARIABLE = "FLTOP_RUN_TALLY"

_frame_count_directory = os.environ.get(FRAME_COUNT_DIRECTORY_VARIABLE)


class Patch(ExitStack[None]):
    """The attributes of modules or classes that a plugin has replaced, until its `with` ends."""

    undo = ExitStack.close

    def replace(self, module: ModuleType | type, name: str, value: object) -> None:
        # `hasattr` could call the module's `__getattr__`, which may import a missing package.
        if name in vars(module):
            self.callback(setattr, module, name, vars(module)[name])
        else:
            self.callback(delattr, module, name)
        setattr(module, name, value)


def count_frames(plugin: str, lengths: Iterable[int]) -> None:
    """Add `lengths`, in frames, to the count of `plugin` (such as "fltop.k2") under `fltop run`."""
    if _frame_count_directory is None:
        return
    # Writes are unbuffered, because a pool kills its workers. One file per thread needs no lock.
    path = os.path.join(_frame_count_directory, f"{plugin} {os.getpid()} {threading.get_ident()}")
    # The directory is missing if the process outlives the script, or runs on another machine.
    with suppress(OSError), open(os.open(path, os.O_RDWR | os.O_CREAT), "r+b", 0) as file:
        frame_count = int.from_bytes(file.read()) + sum(map(int, lengths))
        file.seek(0)
        file.write(frame_count.to_bytes(8))


def read_frame_counts(directory: str) -> Counter[str]:
    frame_counts: Counter[str] = Counter()
    for path in Path(directory).glob("*"):
        frame_counts[path.name.split()[0]] += int.from_bytes(path.read_bytes())
    return frame_counts
