"""After `fltop compile` or `warm_up`, nothing is left to compile. Each runs in a new process."""

import os
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from fltop.cli import main
from fltop.runtime import cache

PRELUDE = """
import gc, sys, numba, numpy, fltop
from fltop.runtime.cache import KernelCache

def list_dispatchers():
    return [obj for obj in gc.get_objects() if type(obj) is numba.core.registry.CPUDispatcher]

def list_kernels():
    return [function for function in list_dispatchers() if isinstance(function._cache, KernelCache)]

def get_signatures():
    return {(kernel, signature) for kernel in list_kernels() for signature in kernel.signatures}
"""
PRINT_UNCOMPILED_KERNELS = """
import pathlib, importlib
from fltop.cli import main
assert main(["compile"]) == 0
root = pathlib.Path(fltop.__file__).parent
for path in root.rglob("*.py"):
    if "kernel\\n" in path.read_text("utf-8") and "cuda" not in path.name:
        importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
callees = {name for function in list_dispatchers() for name in function.py_func.__code__.co_names}
uncompiled = [kernel.__name__ for kernel in list_kernels() if not kernel.signatures]
print([name for name in uncompiled if name not in callees])
"""
PRINT_KERNELS_LOADED_AFTER_WARM_UP = """
tokens, lm, lexicon, emissions = sys.argv[1:]
decoder = fltop.Decoder(tokens, lm or None, lexicon or None)
decoder.warm_up()
before, batch = get_signatures(), list(numpy.load(emissions).values())[:30]
for variant in decoder, decoder.with_options(nbest=50, log_add=True, lm_weight=2):
    for hotwords in None, ["commission", "zyzzyva of them"]:
        best = variant.decode_batch(batch[:3], hotwords=hotwords)[0][0]
        assert best.words and best.acoustic_score < 0
        stream = variant.stream(hotwords=hotwords, endpoint=None if variant is decoder else 20)
        for emissions in batch:
            stream.feed(emissions)
        assert stream.result() == stream.finish()[0]
print([kernel.__name__ for kernel, _ in get_signatures() - before])
"""


def run_and_get_last_line(program, *arguments):
    command = [sys.executable, "-c", PRELUDE + program, *map(str, arguments)]
    return subprocess.check_output(command, text=True).splitlines()[-1]


def test_compile_compiles_every_kernel():
    assert run_and_get_last_line(PRINT_UNCOMPILED_KERNELS) == "[]"


@pytest.mark.parametrize(
    ("model", "lm", "has_lexicon"),
    [
        ("wav2vec2", "small.trie.bin", True),
        ("parakeet", "small.arpa", False),
        ("parakeet", "small.probing.bin", True),
        ("wav2vec2", "", False),
    ],
)
def test_decoding_loads_no_kernel_after_warm_up(data, model, lm, has_lexicon):
    files = lm and data / "lm" / lm, data / model / "lexicon.txt" if has_lexicon else ""
    emissions = data / model / "dev-other.npz"
    assert (
        run_and_get_last_line(
            PRINT_KERNELS_LOADED_AFTER_WARM_UP, data / model / "tokens.txt", *files, emissions
        )
        == "[]"
    )


def test_compile_fails_if_the_cache_cannot_be_written(monkeypatch, capsys):
    monkeypatch.setattr(cache, "save_errors", [OSError(28, "No space left on device")])
    assert main(["compile"]) == 1 and "cannot save the compiled kernels" in capsys.readouterr().err


def test_version_prints_the_target_cpu():
    command = [sys.executable, "-m", "fltop", "--version"]
    line = subprocess.check_output(
        command, text=True, env=os.environ | {"NUMBA_CPU_NAME": "generic"}
    )
    assert line.startswith(f"fltop {version('fltop')} ") and f"Numba {version('numba')}" in line
    assert re.search(r"(SSE2|NEON) for generic\)\n", line)
