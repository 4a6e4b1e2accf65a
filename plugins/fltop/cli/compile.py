"""`fltop compile`: fill the kernel cache, for example while building a container image."""

import argparse
import tempfile
from pathlib import Path

from tqdm import tqdm

from fltop.decoder import precompile
from fltop.runtime import cache, intrinsics, process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Kernels are compiled for this CPU. To target any CPU with AVX2, set "
        "NUMBA_CPU_NAME=x86-64-v3 and NUMBA_CPU_FEATURES='', both now and at run time. "
        "NUMBA_CACHE_DIR sets the cache directory."
    )


def run_command(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as directory:
        tasks = precompile.list_compilation_tasks(Path(directory))
        for task in tqdm(tasks, "compiling", unit="task", leave=False, disable=None):
            task()
            if cache.save_errors:
                raise ValueError(
                    "cannot save the compiled kernels "
                    f"({process.format_error(cache.save_errors[0])}); "
                    "set NUMBA_CACHE_DIR to a writable directory"
                )
    print(
        f"Compiled for {intrinsics.get_target_cpu()[0]}, "
        f"with {intrinsics.detect_vector_extension()}."
    )
