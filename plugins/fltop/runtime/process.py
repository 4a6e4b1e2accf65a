"""The exit status, error messages, standard output and progress bars of commands and scripts."""

import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

_SIGINT_STATUS, _SIGPIPE_STATUS = 130, 141  # A shell reports 128 + the signal number.


class _Terminated(KeyboardInterrupt):
    """Raised on SIGTERM and SIGHUP, so that they unwind the stack as Ctrl-C does."""


def run_script(main: Callable[[], int | None]) -> None:
    """Call `main` through `run_program`, and exit the process if it fails."""
    if status := run_program(Path(sys.argv[0]).name, main):
        sys.exit(status)


def run_program(program_name: str, main: Callable[[], int | None]) -> int:
    """Call `main` and return the exit status.

    Invalid input and I/O errors are printed in one line after `program_name`, without a traceback.
    SIGTERM and SIGHUP end the process only after `main` has removed its temporary files.
    """
    try:
        with _unwind_on_termination(), _reopen_stdout():
            return main() or 0
    except BrokenPipeError:  # As after `| head`, which needs no message.
        return _SIGPIPE_STATUS
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(f"{program_name}: error: {format_error(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _SIGINT_STATUS


def format_error(error: BaseException) -> str:
    """Return the message of `error` in one line. For a file, that is "path: cause"."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        message = f"{error.filename}: {error.strerror}"
    else:
        message = str(error) or type(error).__name__
    return " ".join(message.splitlines())


def create_progress_bar(
    label: str, unit: str, total: int | None = None, items: Iterable[Any] | None = None
) -> Any:
    """Return a tqdm bar that appears only on a terminal, after 1 s, and is erased when closed.

    Advance it towards `total` with `update`, or by iterating over it, which yields `items`.

    Example:
        with create_progress_bar("reading", "lines", len(lines)) as progress:
            progress.update(1)
    """
    from tqdm import tqdm  # Imported late, to keep the start-up of each command fast.

    class ProgressBar(tqdm):
        monitor_interval = 0  # The monitor thread would outlive the bar, and make forks unsafe.

    return ProgressBar(
        items,
        desc=label,
        unit=f" {unit}",
        total=total,
        unit_scale=True,
        delay=1,
        leave=False,
        disable=None,
    )


@contextlib.contextmanager
def _unwind_on_termination() -> Iterator[None]:
    """Raise `_Terminated` in the block on SIGTERM or SIGHUP, and then deliver the signal."""
    pid, is_main_thread = os.getpid(), threading.current_thread() is threading.main_thread()
    signums = [  # Windows has no SIGHUP, and nohup ignores it.
        signum
        for signum in signal.Signals
        if signum.name in ("SIGTERM", "SIGHUP")
        and is_main_thread
        and signal.getsignal(signum) is signal.SIG_DFL
    ]
    received: list[int] = []

    def handle_signal(signum: int, _frame: object) -> None:
        if os.getpid() != pid:  # A forked worker must not unwind its parent's stack.
            signal.signal(signum, signal.SIG_DFL)
            signal.raise_signal(signum)
        received.append(signum)
        raise _Terminated

    try:
        for signum in signums:
            signal.signal(signum, handle_signal)
        yield
    finally:
        for signum in signums:
            signal.signal(signum, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


class _StandardOutput(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            error.filename = "standard output"
            raise


@contextlib.contextmanager
def _reopen_stdout() -> Iterator[None]:
    """Use a buffered UTF-8 stdout that raises on lost output. `python -u` ignores short writes."""
    if sys.stdout is not sys.__stdout__:  # The caller has redirected it.
        yield
        return
    if sys.stdout is None:  # It is closed, so `print` would do nothing. Make writes fail instead.
        raw = _StandardOutput(os.open(os.devnull, os.O_RDONLY), "w")
    else:
        sys.stdout.flush()
        raw = _StandardOutput(sys.stdout.fileno(), "w", closefd=False)
    errors = "surrogateescape"  # File names that are not UTF-8 are printed unchanged.
    with (
        io.TextIOWrapper(io.BufferedWriter(raw), "utf-8", errors, line_buffering=True) as stdout,
        contextlib.redirect_stdout(stdout),
    ):
        yield
