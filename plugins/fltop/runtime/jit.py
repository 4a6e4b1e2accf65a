"""Decorators that compile functions with Numba.

Python calls a `@kernel`, and a kernel calls `@inline` helpers. Compiled code neither allocates nor
counts references, because atomic reference counts would cost more than the search itself. Python
passes in the buffers, and a kernel returns when one is full.
"""

import functools
import inspect
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import lower_builtin, type_callable

from fltop.runtime.cache import KernelCache, compute_build_id
from fltop.runtime.threads import register_at_fork

Function = TypeVar("Function", bound=Callable[..., Any])

# Casts a number to int64, so that a variable has one type on all branches. mypy sees an `int`.
to_int64 = cast(Callable[[Any], int], np.int64)

_jit = functools.partial(numba.njit, error_model="numpy", no_cfunc_wrapper=True)

# For each compiled helper's symbol: its library, then those of all helpers that it depends on.
# Callers precede callees, because LLVM links a helper only if the module already refers to it.
_helper_libraries: dict[str, list[Any]] = {}

# A fork waits for a compilation, so that no child inherits the compiler's partially updated state.
register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def inline(function: Function) -> Function:
    """Make `function` a helper: callable from compiled code, and inlined into each kernel.

    Arguments for parameters annotated `int` are cast to int64. Otherwise Numba would compile the
    helper and its callees again for each integer type.
    """

    @functools.wraps(function)
    def infer_signature(*argument_types: Any) -> Any:
        parameters = inspect.signature(function).parameters.values()
        parameter_types = tuple(
            numba.int64 if parameter.annotation is int else argument_type
            for parameter, argument_type in zip(parameters, argument_types, strict=True)
        )
        return _compile_helper(function, parameter_types).signature

    def emit_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        descriptor = _compile_helper(function, signature.args).fndesc
        # Only kernels link helpers. If helpers did too, LLVM would optimize each one again at
        # every level of the call tree.
        if "alwaysinline" not in builder.function.attributes:
            context.add_linking_libs(_helper_libraries[descriptor.mangled_name])
        return context.call_internal(builder, descriptor, signature, args)

    type_callable(function)(lambda _: infer_signature)
    lower_builtin(function, numba.types.VarArg(numba.types.Any))(emit_call)
    return function


@functools.cache
def _compile_helper(function: Callable[..., Any], parameter_types: tuple[Any, ...]) -> Any:
    """Compile `function` without Python wrappers, and return Numba's `CompileResult`."""
    dispatcher = _jit(function, _nrt=False, forceinline=True, no_cpython_wrapper=True)
    dispatcher.compile(parameter_types)
    result = dispatcher.overloads[parameter_types]
    libraries = [result.library]
    for symbol in re.findall(r"\ndeclare [^@]*@(\w+)", dispatcher.inspect_llvm(parameter_types)):
        libraries += _helper_libraries.get(symbol, [])
    _helper_libraries[result.fndesc.mangled_name] = list(dict.fromkeys(libraries))
    return result


def kernel(function: Function, *, allocates: bool = False) -> Function:
    """Compile `function` on its first call from Python. It releases the GIL and is cached on disk.

    Call each kernel with one set of argument types. Numba numbers a function's cache files without
    a lock, so concurrent processes could otherwise load each other's overloads.
    """
    function.__qualname__ += f"-{compute_build_id()}"  # Numba names the cache files after it.
    dispatcher = _jit(function, _nrt=allocates, forceinline=False, nogil=True)
    dispatcher._cache = KernelCache(function)
    return cast(Function, dispatcher)


def allocating_kernel(function: Function) -> Function:
    """Compile `function` as a `kernel` that may create arrays, lists and sets, off the hot path."""
    return kernel(function, allocates=True)


@functools.cache
def specialize_kernel(function: Function, name: str) -> Function:
    """Return a separate kernel of `function`, with `skip_type_dispatch`, for each `name`.

    `name` must identify which arguments are None. Numba removes the branches that use those, so
    an optional feature costs nothing where it is disabled.
    """
    clone = FunctionType(function.__code__, function.__globals__)
    clone.__qualname__ += f"-{name}"
    return skip_type_dispatch(kernel(cast(Function, clone)))


def skip_type_dispatch(dispatcher: Function) -> Function:
    """Wrap the kernel `dispatcher` to skip Numba's type check, which takes 4 µs for a search.

    The first call fixes the argument types, so pass only arrays that this package has created.
    """
    entry_point: Any = None

    def call_kernel(*args: Any) -> Any:
        nonlocal entry_point
        entry_point = entry_point or cast(Any, dispatcher).compile(tuple(map(numba.typeof, args)))
        return entry_point(*args)

    return cast(Function, call_kernel)
