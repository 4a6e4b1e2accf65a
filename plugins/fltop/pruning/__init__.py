"""Frame-level token pruning (FLToP CTC, arXiv 2510.09085): dense emissions to sparse frames."""

import struct
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fltop.options import PruningRule
from fltop.pruning.cpu import CpuPruner, prune_on_cpu
from fltop.pruning.emissions import (
    Array,
    CpuBatch,
    CudaBatch,
    get_memory_layout,
    is_tensor,
    make_batch,
    make_single_batch,
)
from fltop.pruning.sparse_frames import SparseFrames
from fltop.runtime.threads import map_sub_batches
from fltop.runtime.validation import WarnOnError

Result = TypeVar("Result")

_MAX_REUSED_FRAMES = 4096  # The buffers for longer input are not kept.
_pack_row = struct.Struct("4q").pack_into  # Three times as fast as assigning to an array row.


class Pruner:
    """`prune_batch` for one utterance or chunk per call, in reused buffers. Not thread-safe."""

    def __init__(
        self, rule: PruningRule, blank: int, vocab_size: int, warn_on_error: WarnOnError
    ) -> None:
        self.rule, self._blank = rule, blank
        self._vocab_size, self._warn_on_error = vocab_size, warn_on_error
        rows = np.zeros((1, 4), np.int64)
        self._row_buffer = rows.data
        self._cpu_pruner = CpuPruner(rows, vocab_size, rule, blank)

    def prune(self, emissions: Array, ndim: int = 2) -> SparseFrames:
        """Prune (T, V) emissions, or a (1, T, V) batch if `ndim` is 3.

        The result is valid until the next call, and only while the caller keeps `emissions` alive.
        """
        is_array = type(emissions) is np.ndarray or is_tensor(emissions)
        shape: tuple[int, ...] = emissions.shape if is_array else ()
        vocab_size = self._vocab_size
        can_reuse_buffers = (
            len(shape) == ndim and shape[-1] == vocab_size and 0 < shape[-2] <= _MAX_REUSED_FRAMES
        )
        if can_reuse_buffers and (layout := get_memory_layout(emissions, vocab_size)):
            _pack_row(self._row_buffer, 0, layout[0], shape[-2], layout[1][-2], layout[2])
            sparse = self._cpu_pruner.prune(shape[-2])
            if not may_be_probabilities(sparse, 0):
                return sparse
        # All other input needs validation, a conversion or the GPU.
        if ndim == 2:
            batch = make_single_batch(emissions, vocab_size)
        else:
            batch = make_batch(emissions, None, vocab_size)
        batch.warn_on_error = self._warn_on_error
        return prune_batch(batch, self.rule, self._blank)


def prune_batch(batch: CpuBatch | CudaBatch, rule: PruningRule, blank: int) -> SparseFrames:
    """Prune a validated `batch` on its device. The result is in host memory."""
    if not 0 <= blank < batch.vocab_size:
        raise ValueError(f"blank {blank} is outside the emissions' {batch.vocab_size} tokens")
    if isinstance(batch, CudaBatch):
        from fltop.pruning.cuda import prune_on_gpu

        frames = prune_on_gpu(batch, rule, blank)
    else:
        frames = prune_on_cpu(batch, rule, blank)
    with batch.warn_on_error:
        _reject_probabilities(batch, frames)
    return frames


def map_pruned_sub_batches(
    decode: Callable[[SparseFrames, int], list[Result]],
    batch: CpuBatch | CudaBatch | SparseFrames,
    rule: PruningRule,
    blank: int,
    threads: int | None,
    beam_size: int,
) -> list[Result]:
    """Call `decode(sparse, first_index)` for sub-batches on `threads`, and concatenate the results.

    A GPU prunes the whole `batch` at once; on the CPU each thread prunes its sub-batch. `beam_size`
    estimates the cost of a frame.
    """
    source = prune_batch(batch, rule, blank) if isinstance(batch, CudaBatch) else batch

    def decode_sub_batch(start: int, stop: int) -> list[Result]:
        sub_batch = source.slice_utterances(start, stop)
        if isinstance(sub_batch, CpuBatch):
            sub_batch = prune_batch(sub_batch, rule, blank)
        return decode(sub_batch, start)

    return map_sub_batches(decode_sub_batch, source.lengths.tolist(), threads, beam_size)


def count_utterances(batch: CpuBatch | CudaBatch | SparseFrames) -> int:
    return len(batch.emissions if isinstance(batch, CudaBatch) else batch.lengths)


def _reject_probabilities(batch: CpuBatch | CudaBatch, frames: SparseFrames) -> None:
    for utterance, (start, stop) in enumerate(frames.spans.tolist()):
        if (
            start < stop
            and may_be_probabilities(frames, start)
            and are_probabilities(batch.get_emissions(utterance, stop - start))
        ):
            raise ValueError(
                "the emissions are probabilities (each frame sums to 1); "
                "pass log-probabilities or logits"
            )


def may_be_probabilities(sparse: SparseFrames, frame: int) -> bool:
    """A test of one `frame` that nearly all input fails, so that dense scores are seldom read."""
    _, _, blank, best = sparse.frames.item(frame)
    return blank >= 0 and 0 < best <= 1


def are_probabilities(emissions: Any) -> bool:
    """Whether each frame of (T, V) `emissions` is non-negative, and sums to 1 or is padding."""
    sums = emissions.sum(-1)
    is_one, is_padding = abs(sums - 1) < 0.02, sums == 0
    return bool((emissions >= 0).all() and is_one.any() and (is_one | is_padding).all())


__all__ = [
    "Pruner",
    "PruningRule",
    "SparseFrames",
    "count_utterances",
    "make_batch",
    "map_pruned_sub_batches",
    "prune_batch",
]
