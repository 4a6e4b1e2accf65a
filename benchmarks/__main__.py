"""Print benchmark tables as Markdown."""

import argparse
import importlib.util
import subprocess
import sys
from pathlib import Path

from benchmarks import ROOT, TABLES, get_k2_python


def main() -> int:
    listing = "".join(f"\n  {name:20}{table.summary}" for name, table in TABLES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"tables:{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="one of the tables below")
    parser.add_argument(
        "--data",
        type=Path,
        default=ROOT.parent / "shared/data",
        metavar="DIR",
        help="default: ../shared/data",
    )
    args = parser.parse_intermixed_args()
    if not args.tables:
        parser.print_help()
        return 0

    # Validate all arguments first, because one table can take minutes.
    k2_python = get_k2_python()
    interpreters = {}
    for name in args.tables:
        if name not in TABLES:
            parser.error(f"there is no table {name!r}; --help lists them")
        interpreters[name] = sys.executable
        if TABLES[name].needs_k2 and not importlib.util.find_spec("k2"):
            if not k2_python.exists() or k2_python == Path(sys.executable):
                parser.error(f"{name} needs k2 in {k2_python}; tests/run.sh installs it")
            interpreters[name] = str(k2_python)
    if not args.data.is_dir():
        parser.error(f"there is no directory {args.data}; set the data directory with --data")

    if list(interpreters.values()) == [sys.executable]:
        TABLES[args.tables[0]].load_function()(args.data.resolve())
        return 0
    # One process per table, so that none inherits another's peak memory or CPU affinity.
    for name, python in interpreters.items():
        command = [python, "-m", "benchmarks", name, "--data", args.data.resolve()]
        if status := subprocess.call(command, cwd=ROOT):
            return status
    return 0


sys.exit(main())
