"""Kernels and their inlined helpers, compared with the same functions run by Python."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from numba.core import event

from fltop.runtime.jit import inline, kernel

PAIR = np.dtype([("key", np.uint32), ("value", np.float32)], align=True)


@inline
def get_item(array, index):
    return array[index]


@inline
def subtract_repeatedly(number: int, step: int):
    while number > step:
        number -= step
    return number


@inline
def select_value(pairs, flags, strided, index):
    if get_item(flags, index):
        return get_item(pairs, index).value + get_item(strided, index)
    return float(subtract_repeatedly(get_item(pairs, np.uint8(abs(index))).key, 3))


def gather_values(pairs, flags, strided, indices, output):
    for row in range(len(indices)):
        output[row] = select_value(pairs, flags, strided, get_item(indices, row))


def create_uncached_kernel(function):
    """Code that is loaded from the cache has no IR, and does not compile its helpers."""
    dispatcher = kernel(function)
    dispatcher._cache.load_overload = lambda *_: None
    return dispatcher


def test_kernel_matches_python():
    rng = np.random.default_rng(0)
    pairs = np.rec.fromarrays(rng.integers(0, 50, (2, 200)), dtype=PAIR)
    indices = np.arange(-199, 200, dtype=np.int16)
    inputs = pairs, rng.random(200) < 0.5, rng.random(400)[::2], indices
    actual, expected = np.zeros((2, 399))
    gather_values(*inputs, expected)
    kernel(gather_values)(*inputs, actual)
    assert actual.tolist() == expected.tolist()


def test_kernel_inlines_nested_helpers_even_if_llvm_removes_a_call():
    """A helper that remained a declaration would be undefined when the cached kernel is loaded."""

    @inline
    def helper_with_dead_call(number: int):
        return subtract_repeatedly(number, 2) if number != number else number

    @inline
    def helper_with_live_call(number: int):
        return subtract_repeatedly(number, 4)

    dispatcher = create_uncached_kernel(
        lambda array: helper_with_live_call(helper_with_dead_call(get_item(array, -1)))
    )
    assert dispatcher(np.array([1, 11])) == 3
    lines = dispatcher.inspect_llvm(dispatcher.signatures[0]).splitlines()
    functions = "".join(line for line in lines if line.startswith(("define", "declare")))
    assert not any(name in functions for name in ("get_item", "subtract_", "helper_with_"))


def test_helper_is_compiled_once_for_all_integer_types():
    @inline
    def increment(number: int):
        return number + 1

    dispatcher = create_uncached_kernel(lambda a, b: increment(a) + increment(b) + increment(3))
    with event.install_recorder("numba:compile") as recorder:
        assert dispatcher(np.uint8(1), np.int32(2)) == 9
    functions = [e.data["dispatcher"].py_func for _, e in recorder.buffer if e.is_start]
    assert functions.count(increment) == 1


def test_typing_error_in_helper_shows_its_source_line():
    @inline
    def read_missing_attribute(array):
        return array.misspelled

    with pytest.raises(numba.TypingError, match=r"return array\.misspelled"):
        kernel(lambda array: read_missing_attribute(array))(np.zeros(1))


OUT_OF_BOUNDS_PROGRAM = """
import numpy
from fltop.runtime.jit import inline, kernel
get_item = inline(lambda array, index: array[index])
kernel(lambda array: get_item(array, 2))(numpy.zeros(2))
"""


def test_bounds_checks_apply_to_helpers(tmp_path):
    (tmp_path / "program.py").write_text(OUT_OF_BOUNDS_PROGRAM)
    command, environment = [sys.executable, "program.py"], os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "IndexError: index is out of bounds" in process.stderr
