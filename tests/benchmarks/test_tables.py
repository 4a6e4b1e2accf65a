"""The command `python -m benchmarks`. No table is run, because each takes minutes."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import ROOT, TABLES

LOAD_TABLES_SCRIPT = """
import sys
sys.modules.update(ctc_beam_decoder=None, pyctcdecode=None)  # Must be imported only on use.
from benchmarks import TABLES
for name in sys.argv[1:]:
    assert callable(TABLES[name].load_function()), name
"""


def run_python(*arguments, python=sys.executable, expected_status=0, **environment):
    """Return the standard output, or the standard error if `expected_status` is nonzero."""
    process = subprocess.run(
        [python, *arguments], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == expected_status, process.stderr
    return process.stderr if expected_status else process.stdout


@pytest.mark.peer  # torchaudio's decoder needs flashlight.
def test_load_function_imports_every_table_in_its_environment():
    k2_names = [name for name, table in TABLES.items() if table.needs_k2]
    other_names = [name for name in TABLES if name not in k2_names]
    if not importlib.util.find_spec("triton"):
        other_names = [name for name in other_names if not name.startswith("gpu")]
    run_python("-c", LOAD_TABLES_SCRIPT, *other_names)
    if k2_python := os.environ.get("FLTOP_K2_PYTHON"):
        run_python("-c", LOAD_TABLES_SCRIPT, *k2_names, python=k2_python)


def test_command_without_arguments_lists_all_tables():
    listing = run_python("-m", "benchmarks")
    actual = [line.split()[0] for line in listing.split("tables:\n")[1].splitlines()]
    assert actual == list(TABLES)
    assert run_python("-m", "benchmarks", "--help") == listing


def test_benchmarks_page_gives_command_of_every_table_and_of_no_other():
    page = Path(ROOT, "docs/benchmarks.md").read_text("utf-8")
    actual = set(" ".join(re.findall(r"python -m benchmarks((?: \w[\w-]*)+)", page)).split())
    assert actual == set(TABLES)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("paper nothing", "no table 'nothing'"),
        ("paper --data nowhere", "no directory nowhere"),
        ("paper k2-letters", "k2-letters needs k2"),
    ],
)
def test_command_rejects_invalid_arguments_before_running_any_table(arguments, expected_message):
    command = ["-m", "benchmarks", *arguments.split()]
    assert expected_message in run_python(*command, expected_status=2, FLTOP_K2_PYTHON="none")


def test_command_runs_k2_table_with_k2_interpreter(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "$@"\n')
    python.chmod(0o755)
    arguments = ["-m", "benchmarks", "k2-letters", "--data", str(tmp_path.resolve())]
    assert run_python(*arguments, FLTOP_K2_PYTHON=str(python)).split() == arguments
