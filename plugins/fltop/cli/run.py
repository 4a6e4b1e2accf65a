"""`fltop run`: run a script as `python` would, with fltop's plugins installed into its toolkits.

The script runs in a new interpreter. `startup/sitecustomize.py` installs the import hook there and
in every Python child process, such as data-loader workers and torchrun's ranks.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from fltop.cli.import_hook import RUN_CONFIG_VARIABLE
from fltop.options import PRUNING_NAMES, SEARCH_NAMES, select_keys
from fltop.options.flags import add_flags, add_settings_flag, resolve_options
from fltop.runtime.patching import FRAME_COUNT_DIRECTORY_VARIABLE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, PRUNING_NAMES)
    add_settings_flag(parser)
    parser.usage = "%(prog)s [options] script.py [arguments ...]"
    parser.epilog = "Without --top-n, torchaudio's ctc_decoder keeps the script's beam_size_token."
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")


def run_command(args: argparse.Namespace) -> None:
    options = select_keys(resolve_options(args), SEARCH_NAMES)
    pruning = select_keys(options, PRUNING_NAMES)
    search = pruning | {name: value for name, value in options.items() if value is not None}
    command = args.script[1:] if args.script[:1] == ["--"] else args.script
    if not (command and os.path.exists(command[0])):
        raise ValueError(f"there is no script {command[0] if command else 'to run'}")
    search_path = [str(Path(__file__).with_name("startup")), os.getenv("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    os.environ[FRAME_COUNT_DIRECTORY_VARIABLE] = tempfile.mkdtemp(prefix="fltop-run-")
    os.environ[RUN_CONFIG_VARIABLE] = json.dumps(
        {"pid": os.getpid(), "options": {"search": search, "pruning": pruning}}
    )
    os.execv(sys.executable, [sys.executable, *command])
