"""The `fltop` command.

Each subcommand is a module that defines `add_arguments(parser)` and `run_command(args)`. Only the
module of the requested subcommand is imported, to keep start-up fast.
"""

import argparse
import atexit
import gc
import importlib
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from fltop.runtime.process import run_program

_SUBCOMMANDS = {
    "decode": "decode saved emissions to transcripts, and compute the WER",
    "transcribe": "transcribe recordings or a corpus to text, word times or subtitles",
    "align": "align known transcripts with recordings or a corpus, for word and line times",
    "emit": "compute and save a model's emissions for recordings, as input to decode and tune",
    "score": "score hypotheses against references: WER, CER and alignments",
    "tune": "tune the decoder's weights, pruning and beam on a dev set",
    "lm": "train an n-gram language model, or compile one to a KenLM binary",
    "compile": "compile and cache all kernels, so that no later call has to",
    "vocab-size": "recommend a BPE or unigram vocabulary size for a corpus",
    "run": "run an unmodified script with its decoders replaced by fltop's",
}


class _ArgumentParser(argparse.ArgumentParser):
    def _parse_optional(self, arg_string: str) -> Any:
        # argparse would parse values such as -inf and -1e-3 as flags.
        is_number = re.fullmatch(r"-(inf|[\d.]+(e[-+]?\d+)?)", arg_string)
        return None if is_number else super()._parse_optional(arg_string)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import version

        from fltop.runtime import intrinsics

        print(
            f"fltop {version('fltop')} (Python {sys.version.split()[0]}, Numba {version('numba')}, "
            f"{intrinsics.detect_vector_extension()} for {intrinsics.get_target_cpu()[0]})"
        )
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv` (default: the process's), and return its exit status."""
    arguments = sys.argv[1:] if argv is None else argv
    program = f"fltop {arguments[0]}" if arguments and arguments[0] in _SUBCOMMANDS else "fltop"
    if argv is None and program == "fltop decode":  # Never change a calling program's collector.
        gc.set_threshold(100_000)  # The lexicon and Numba allocate many objects, but few cycles.
        atexit.register(gc.freeze)
    return run_program(program, lambda: _run_subcommand(arguments))


def run_console_script() -> NoReturn:
    """Call `main` and exit. Only the owner of the process may skip the interpreter's teardown."""
    status = None

    def skip_teardown() -> None:
        if status is not None:
            for file in filter(None, (sys.stdout, sys.stderr)):
                file.flush()
            os._exit(status)

    if sys.argv[1:2] in (["transcribe"], ["emit"], ["align"]):  # Unloading torch takes a second.
        atexit.register(skip_teardown)  # It runs after the handlers that libraries register later.
    sys.exit(status := main())


def _run_subcommand(arguments: Sequence[str]) -> int | None:
    parser = _ArgumentParser("fltop", description="CTC decoding with frame-level token pruning.")
    parser.add_argument(
        "--version", action=_VersionAction, nargs=0, help="print versions and target CPU, and exit"
    )
    subparsers = parser.add_subparsers(dest="subcommand", required=True)
    for name, summary in _SUBCOMMANDS.items():
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        if arguments and arguments[0] == name:
            module = importlib.import_module(f"fltop.cli.{name.replace('-', '_')}")
            module.add_arguments(subparser)
    args = parser.parse_args(arguments)  # It exits unless a subcommand has set `module`.
    return module.run_command(args)
