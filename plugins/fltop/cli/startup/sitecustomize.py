"""Installs the import hook of `fltop run` in the script's process and in its Python children."""

import importlib.machinery
import importlib.util
import os
import sys


def run_shadowed_sitecustomize() -> None:
    search_path = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", search_path)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


run_shadowed_sitecustomize()
# A script may start another environment's Python, which inherits the variable but lacks fltop.
if "FLTOP_RUN" in os.environ and importlib.util.find_spec("fltop"):
    importlib.import_module("fltop.cli.import_hook").install_import_hook()
