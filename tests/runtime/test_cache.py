"""Each test starts processes that compile one small kernel."""

import os
import platform
import pty
import shutil
import subprocess
import sys

import pytest

import fltop

PROGRAM = """
import sys, numpy, module
print(module.double(21), sum(module.double.stats.cache_misses.values()))
"""
MODULE = """
from fltop.runtime.jit import kernel

@kernel
def double(number):
    return 2 * number
"""
# Simulated, because file permissions do not apply to root.
READ_ONLY = """
import errno, numba.core.caching as caching
def raise_read_only(*_): raise OSError(errno.EROFS, "Read-only file system")
caching._CacheLocator.ensure_cache_path = raise_read_only
"""
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
OTHER_HOST_CPU = """
import llvmlite.binding as llvm
llvm.get_host_cpu_name = lambda: "k8"
llvm.get_host_cpu_features = lambda: llvm.targets.FeatureMap(sse2=True)
"""


@pytest.fixture
def is_cache_miss(tmp_path):
    """A function that calls the kernel in a new process, and returns whether it was compiled."""
    (tmp_path / "module.py").write_text(MODULE)

    def run_program(prelude="", stderr=subprocess.PIPE, **variables):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")} | variables
        command = [sys.executable, "-B", "-c", prelude + PROGRAM]
        process = subprocess.run(
            command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=stderr
        )
        assert process.stdout.startswith(b"42 ") and not process.stderr, process.stderr
        return process.stdout != b"42 0\n"

    return run_program


def truncate(data):
    return data[: len(data) // 2]


def zero_machine_code(data):
    start = data.index(b"\x7fELF" if sys.platform == "linux" else b"double") + 64
    return data[:start] + bytes(200) + data[start + 200 :]


def test_damaged_entry_is_recompiled_and_replaced(is_cache_miss, tmp_path):
    assert is_cache_miss()
    for suffix, damage in ("nbi", truncate), ("nbc", truncate), ("nbc", zero_machine_code):
        [path] = tmp_path.rglob(f"*.{suffix}")
        path.write_bytes(damage(path.read_bytes()))
        assert is_cache_miss() and not is_cache_miss()


def test_read_only_cache_is_loaded(is_cache_miss):
    assert is_cache_miss(FULL_DISK) and is_cache_miss(READ_ONLY) and is_cache_miss()
    assert not is_cache_miss(READ_ONLY)


def test_cache_for_cpu_family_is_loaded_on_another_cpu(is_cache_miss):
    name = "x86-64-v2" if platform.machine() == "x86_64" else "generic"
    family = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": ""}
    assert is_cache_miss(**family) and not is_cache_miss(OTHER_HOST_CPU, **family)
    assert is_cache_miss()


def test_compilation_prints_one_notice_to_terminal(is_cache_miss):
    master_fd, terminal_fd = pty.openpty()
    with open(master_fd, "rb", 0) as screen, open(terminal_fd, "wb", 0) as stderr:
        assert is_cache_miss(stderr=stderr) and not is_cache_miss(stderr=stderr)
        assert screen.read(1000).count(b"compiling") == 1


def test_editing_any_source_file_invalidates_cache(is_cache_miss, tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(fltop.__path__[0], tmp_path / "fltop", ignore=ignore)
    assert is_cache_miss() and not is_cache_miss()
    with (package / "lm/ngram.py").open("a") as file:
        file.write("# An edit.\n")
    assert is_cache_miss()
