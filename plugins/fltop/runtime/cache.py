"""The on-disk cache of compiled kernels.

The file format and the directories are Numba's. Unlike `numba.njit(cache=True)`, this cache also
reads a read-only directory, as in a container image, and survives damaged files and full disks.
"""

import hashlib
import pickle
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.core import caching, serialize

from fltop.runtime.intrinsics import get_target_cpu
from fltop.runtime.pickles import compute_source_digest

save_errors: list[OSError] = []  # One for each kernel that this process failed to save.


@cache
def compute_build_id() -> str:
    """Hash everything that the machine code depends on. Numba checks only the kernel's file."""
    settings = numba.__version__, np.__version__, numba.config.BOUNDSCHECK, get_target_cpu()
    return hashlib.sha256(repr((compute_source_digest(), settings)).encode()).hexdigest()[:12]


class KernelCache(caching.NullCache):
    """The cache of one function, across all cache directories."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the cached code for `signature`, or None to make Numba compile it."""
        for directory in self._iterate_directories():
            try:
                if (result := directory.load_overload(signature, context)) is not None:
                    return result
            except Exception:  # Unpickling a damaged file can raise any exception.
                with suppress(OSError):
                    directory.flush()
        _print_compilation_notice()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            list(self._iterate_directories())[-1].save_overload(signature, result)
        except OSError as error:
            save_errors.append(error)

    def _iterate_directories(self) -> Iterator["_DirectoryCache"]:
        """Yield the caches in Numba's order of preference, up to the first writable one."""
        configured = [caching.UserProvidedCacheLocator] if numba.config.CACHE_DIR else []
        for locator in *configured, caching.InTreeCacheLocator, caching.UserWideCacheLocator:
            yield (directory := _DirectoryCache(self._function, locator))
            with suppress(OSError):
                directory._impl.locator.ensure_cache_path()
                return


class _DirectoryCache(caching.FunctionCache):
    """Numba's cache of `function` in the directory of `locator`, even if that is read-only."""

    def __init__(self, function: Callable[..., Any], locator: type) -> None:
        # The inherited `from_function` rejects a read-only directory. The constructor does not.
        locator = type(locator.__name__, (locator,), {"from_function": locator})
        self._impl_class = type("CacheImpl", (_ChecksumCacheImpl,), {"_locator_classes": [locator]})
        super().__init__(function)


class _ChecksumCacheImpl(caching.CompileResultCacheImpl):
    """Stores a CRC with each entry, because damaged machine code would crash the process."""

    def reduce(self, result: Any) -> tuple[int, bytes]:
        data = serialize.dumps(super().reduce(result))
        return zlib.crc32(data), data

    def rebuild(self, context: Any, entry: tuple[int, bytes]) -> Any:
        checksum, data = entry
        if checksum != zlib.crc32(data):
            raise ValueError("the cache entry does not match its checksum")
        return super().rebuild(context, pickle.loads(data))


@cache  # Once per process.
def _print_compilation_notice() -> None:
    if sys.stderr and sys.stderr.isatty():
        from tqdm import tqdm  # Unlike `print`, `tqdm.write` does not garble a progress bar.

        tqdm.write("fltop: compiling for this processor. Later runs use the cache.", sys.stderr)
