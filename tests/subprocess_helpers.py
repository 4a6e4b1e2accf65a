"""Helpers that run commands and the recipe in subprocesses, and parse their output."""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RECIPE = ROOT / "recipes" / "librispeech"


def run_command(*command, expect_success=True, **options):
    """Run `command`, check its status against `expect_success`, and return stdout and stderr."""
    process = start_process(*command, **options)
    output = process.communicate()[0]
    assert (process.returncode == 0) == expect_success, output
    return output


def start_process(*command, **options):
    arguments = [str(argument) for argument in command]
    if arguments[0].endswith(".py"):
        arguments.insert(0, sys.executable)
    # A shell starts background jobs with Ctrl-C ignored, and children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def make_recipe_command(work_dir, *options):
    return ROOT / "run.sh", "--python", sys.executable, "--work-dir", work_dir, *options


def make_real_audio_options(data):
    """Return the options of run.sh that select a few minutes of LibriSpeech in `data`."""
    return (
        *("--corpus", "mini", "--corpus-dir", data / "LibriSpeech"),
        *("--dev-sets", "dev-clean,dev-other", "--dev-size", 4),
    )


def parse_completed_steps(output):
    """Return the last two path components of each step that `output` reports as executed."""
    return re.findall(r"([^/\n]+/[^/\n]+): done in \d+ s", output)


def parse_wer_table(output):
    """Return {(method, "yes" or "no" for pruning): WER} from the table at the end of `output`."""
    rows = [[cell.strip() for cell in line.split("|")] for line in output.splitlines()]
    return {(r[2], r[3]): float(r[4]) for r in rows if len(r) == 9 and r[3] in ("yes", "no")}


def wait_until(condition, process):
    """Poll `condition` until it is true. Fail if `process` exits first."""
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.02)
