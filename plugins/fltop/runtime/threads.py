"""Parallel decoding of a batch on a thread pool, and locks that are safe across `fork`."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeVar

from fltop.runtime.validation import check_count

Result = TypeVar("Result")

# Limits of a sub-batch. Its cost is its frame count times the beam size.
_MIN_COST = 30_000  # Amortizes waking a thread and the Python overhead.
_MAX_COST = 4_000_000  # Bounds the latency of Ctrl-C.
_MAX_FRAMES = 16_000  # Keeps the pruned frames in the CPU cache.

_worker_state = threading.local()
_fork_safe_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def get_core_count() -> int:
    """Return the number of cores in the process's affinity mask, which a cluster may restrict."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def raise_if_cancelled() -> None:
    """Raise CancelledError if another thread of the current `map_sub_batches` call has failed.

    Only the main thread receives Ctrl-C, so long-running workers poll this function.
    """
    if getattr(_worker_state, "errors", None):
        raise CancelledError


def map_sub_batches(
    process: Callable[[int, int], list[Result]],
    lengths: list[int],
    threads: int | None,
    beam_size: int,
) -> list[Result]:
    """Split a batch into sub-batches, process them in parallel, and concatenate the results.

    Args:
        process: `process(start, stop)` returns the results of the utterances in that range.
        lengths: the frame count of each utterance.
        threads: the maximum thread count, including the calling thread. None uses all cores.
        beam_size: an estimate of the cost of one frame.
    """
    if threads is not None:
        check_count("threads", threads)
    if len(lengths) == 1:
        return process(0, 1)
    threads = threads or get_core_count()
    ranges = _split_batch(lengths, threads, beam_size)
    results: list[list[Result]] = [[] for _ in ranges]
    pending = deque(enumerate(ranges))
    errors: list[BaseException] = []

    def drain_queue() -> None:
        _worker_state.errors = errors
        try:
            while not errors:
                try:
                    index, (start, stop) = pending.popleft()
                except IndexError:
                    return
                results[index] = process(start, stop)
        except BaseException as error:
            errors.append(error)
        finally:
            _worker_state.errors = None

    futures = [_get_pool().submit(drain_queue) for _ in range(min(threads, len(ranges)) - 1)]
    drain_queue()
    try:
        wait([future for future in futures if not future.cancel()])
    except BaseException as interrupt:
        errors.append(interrupt)
    if errors:  # KeyboardInterrupt takes precedence over an earlier Exception.
        raise min(errors, key=lambda error: isinstance(error, Exception))
    return [result for sub_batch_results in results for result in sub_batch_results]


def _split_batch(lengths: list[int], threads: int, beam_size: int) -> list[tuple[int, int]]:
    """Return `(start, stop)` ranges of `lengths` that shrink, so that `threads` finish together."""
    # Pruning dominates the cost with a small `beam_size`, and a large beam is seldom full.
    min_frames = _MIN_COST // min(max(beam_size, 20), 100)
    max_frames = min(_MAX_FRAMES, _MAX_COST // beam_size)
    ranges, start, frame_count, remaining = [], 0, 0, sum(lengths)
    for stop, length in enumerate(lengths, 1):
        frame_count += length
        target = remaining if threads == 1 else max(remaining // (2 * threads), min_frames)
        if frame_count >= min(target, max_frames) or stop == len(lengths):
            ranges.append((start, stop))
            start, frame_count, remaining = stop, 0, remaining - frame_count
    return ranges


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="fltop")


def create_fork_safe_lock() -> "threading.RLock":
    """Return a lock that is reset in a forked child, where its owning thread does not exist."""
    _fork_safe_locks.add(lock := threading.RLock())
    return lock


def _reset_after_fork() -> None:
    _get_pool.cache_clear()
    for lock in _fork_safe_locks:
        lock._at_fork_reinit()


register_at_fork = getattr(os, "register_at_fork", lambda **_: None)  # Windows does not fork.
register_at_fork(after_in_child=_reset_after_fork)
