"""The pruner for CUDA tensors. It runs on the current stream, and sends the host one int32 buffer:

[0]                  the number of survivor slots that the kernel requested
[1 : 1 + B]          the utterances' lengths, if the caller passed any
[frames_offset:]     a FRAME for each frame of the padded batch
[survivors_offset:]  SURVIVOR records
"""

import warnings
from typing import Any

import numpy as np
import torch

from fltop.options import PruningRule
from fltop.pruning.cpu import count_restoration_slots
from fltop.pruning.emissions import CudaBatch, validate_lengths
from fltop.pruning.restoration import REQUESTED_FRAME, WINDOW_START
from fltop.pruning.simd import FLOAT32, LANES
from fltop.pruning.sparse_frames import (
    FRAME,
    MAX_SURVIVORS,
    PADDING_SCORE,
    SURVIVOR,
    OwningRows,
    PrunedTokens,
    SparseFrames,
    check_survivor_count,
    make_frame_error,
)

_INITIAL_CAPACITY = 8  # Survivors per frame, on average. A batch with more is pruned again.
_WINDOW_SCORES = 1 << 16  # Copying this many to the host takes about as long as starting a copy.
_MAX_BLOCK_SCORES = 1 << 23  # torch's temporary tensors take about 30 bytes per score.

_triton_failed = False


class _DenseWindows:
    """For each utterance of (B, T, V) `emissions`, a host copy of some consecutive frames."""

    def __init__(self, emissions: torch.Tensor) -> None:
        batch_size, max_frames, vocab_size = emissions.shape
        length = min(_WINDOW_SCORES // vocab_size + 1, max_frames)
        self._emissions = emissions.detach()
        self._scores = np.empty((batch_size, length, max(vocab_size, LANES)), np.float32)
        self._scores[..., vocab_size:] = -np.inf
        utterance_stride, frame_stride, _ = self._scores.strides
        self.rows = np.zeros((batch_size, REQUESTED_FRAME + 1), np.int64)
        self.rows[:, 0] = self._scores.ctypes.data + utterance_stride * np.arange(batch_size)
        self.rows[:, [2, 3, REQUESTED_FRAME]] = frame_stride, FLOAT32, -1

    def fetch_window(self, index: int) -> None:
        """Copy the window that starts at frame `index` of the padded batch."""
        utterance, time = divmod(index, self._emissions.shape[1])
        source = self._emissions[utterance, time : time + self._scores.shape[1]]
        torch.from_numpy(self._scores[utterance, : len(source), : source.shape[1]]).copy_(source)
        self.rows[utterance, WINDOW_START:] = index, index + len(source), -1


def prune_on_gpu(batch: CudaBatch, rule: PruningRule, blank: int) -> SparseFrames:
    """Prune `batch` on its device. The result is in host memory."""
    sparse = _prune_strictly(batch, rule, blank)
    if not (max_restored := rule.get_max_restored(batch.vocab_size)):
        return sparse
    slot_count = count_restoration_slots(len(sparse.spans), len(sparse.frames), max_restored)
    size = len(sparse.survivors) + slot_count
    check_survivor_count(size)
    survivors = np.empty(size, SURVIVOR)  # The slots occupy memory only where they are written.
    survivors.view(np.int64)[: len(sparse.survivors)] = sparse.survivors.view(np.int64)
    windows = _DenseWindows(batch.emissions)
    rows = windows.rows.view(OwningRows)
    rows.owners = windows
    pruned = PrunedTokens(rows, max_restored, max(batch.vocab_size, LANES), int(blank))
    return sparse._replace(survivors=survivors, pruned=pruned)


def get_buffer_offsets(batch_size: int, frame_count: int) -> tuple[int, int]:
    """Return `(frames_offset, survivors_offset)`, which are multiples of 16 bytes."""
    frames_offset = (1 + batch_size + 3) // 4 * 4
    return frames_offset, frames_offset + 4 * frame_count


def _prune_strictly(batch: CudaBatch, rule: PruningRule, blank: int) -> SparseFrames:
    emissions, lengths = batch.emissions, batch.lengths
    batch_size, max_frames, vocab_size = emissions.shape
    frame_count, max_survivors = batch_size * max_frames, rule.get_max_survivors(vocab_size)
    check_survivor_count(frame_count * min(max_survivors, _INITIAL_CAPACITY))
    # The kernel indexes survivors with 32 bits.
    top_n = min(max_survivors, MAX_SURVIVORS // max(frame_count, 1))
    if lengths is not None and not (frame_count and _is_readable_by_kernel(lengths, emissions)):
        lengths = torch.from_numpy(validate_lengths(lengths, batch_size, max_frames))
        lengths = lengths.to(emissions.device, non_blocking=True)
    frames_offset, survivors_offset = offsets = get_buffer_offsets(batch_size, frame_count)
    with torch.cuda.device_of(emissions):
        buffer = _fill_buffer(emissions, lengths, blank, top_n, rule.log_threshold, offsets)

    frames = buffer[frames_offset:survivors_offset].view(FRAME)
    spans = np.arange(batch_size, dtype=np.int64).repeat(2).reshape(-1, 2) * max_frames
    if lengths is None:
        spans[:, 1] += max_frames
    else:
        spans[:, 1] += validate_lengths(buffer[1 : 1 + batch_size], batch_size, max_frames)
    if not (is_finite := np.isfinite(frames["best"])).all():
        index = int(is_finite.argmin())
        raise make_frame_error(frames["best"][index], *divmod(index, max_frames))
    frames[(frames["best"] == PADDING_SCORE) & (frames["blank"] == PADDING_SCORE)] = 0
    if top_n < max_survivors:  # With blank, a frame may have had more survivors than `top_n`.
        check_survivor_count(frame_count * (int(frames["count"].max()) + 2))
    return SparseFrames(frames, buffer[survivors_offset:].view(SURVIVOR)[: buffer[0]], spans)


def _is_readable_by_kernel(lengths: Any, emissions: torch.Tensor) -> bool:
    """Such `lengths` are copied with the frames, which saves a synchronization."""
    return (
        isinstance(lengths, torch.Tensor)
        and lengths.device == emissions.device
        and lengths.dtype in (torch.int32, torch.int64)
        and lengths.shape == emissions.shape[:1]
        and lengths.is_contiguous()
    )


def _fill_buffer(*arguments: Any) -> np.ndarray:
    """Prune with Triton, or with torch once Triton has failed."""
    global _triton_failed
    if not _triton_failed:
        try:
            return _prune_with_triton(*arguments)
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:  # It has no one error for a missing compiler, header or driver.
            warnings.warn(
                f"fltop prunes with torch's slower operations, as Triton failed: {error!r}",
                stacklevel=1,
            )
            _triton_failed = True
    return _prune_with_torch(*arguments)


def _prune_with_triton(
    emissions: torch.Tensor,
    lengths: torch.Tensor | None,
    blank: int,
    top_n: int,
    log_threshold: float,
    offsets: tuple[int, int],
) -> np.ndarray:
    from fltop.pruning.cuda_kernel import launch_kernel

    frame_count = emissions.shape[0] * emissions.shape[1]
    capacity = frame_count * (top_n if log_threshold == -np.inf else min(top_n, _INITIAL_CAPACITY))
    while True:
        output = launch_kernel(emissions, lengths, blank, top_n, log_threshold, offsets, capacity)
        buffer = _copy_to_host(output)
        if buffer[0] <= capacity:
            return buffer
        capacity = int(buffer[0])


@torch.no_grad()
def _prune_with_torch(
    emissions: torch.Tensor,
    lengths: torch.Tensor | None,
    blank: int,
    top_n: int,
    log_threshold: float,
    offsets: tuple[int, int],
) -> np.ndarray:
    batch_size, max_frames, vocab_size = emissions.shape
    output = emissions.new_zeros(offsets[1], dtype=torch.int32)
    frames = output[offsets[0] :].view(batch_size, max_frames, 4)
    is_valid = torch.ones_like(frames[..., 0], dtype=torch.bool)
    if lengths is not None:
        output[1 : 1 + batch_size] = lengths.clamp(-(2**31 - 1), 2**31 - 1)
        is_valid = torch.arange(max_frames, device=output.device) < lengths[:, None]

    parts, survivor_count = [output], 0
    block_size = max(_MAX_BLOCK_SCORES // vocab_size, 1)
    for block in is_valid.nonzero().split(block_size) if is_valid.any() else ():
        indices = block.unbind(1)
        scores = emissions[indices].float()
        best = scores.amax(1, keepdim=True)
        is_survivor = ((scores > best + log_threshold) | (scores == best)) & best.isfinite()
        tokens = _find_top_tokens(scores, min(top_n, int(is_survivor.sum(1).max())))
        is_listed = is_survivor.gather(1, tokens) & (tokens != blank)
        counts = is_listed.sum(1)
        firsts = survivor_count + counts.cumsum(0) - counts
        frames[indices] = _pack_records(firsts, counts, scores[:, blank], best[:, 0])
        parts.append(_pack_records(tokens, scores.gather(1, tokens))[is_listed].flatten())
        survivor_count += len(parts[-1]) // 2
    output[0] = survivor_count
    return _copy_to_host(torch.cat(parts))


def _find_top_tokens(scores: torch.Tensor, count: int) -> torch.Tensor:
    """Each frame's `count` best tokens. `topk` breaks ties arbitrarily, so its keys have none."""
    bits = scores.view(torch.int32)
    ranks = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    keys = ranks.long() * scores.shape[1] - torch.arange(scores.shape[1], device=scores.device)
    return keys.topk(count).indices


def _pack_records(*fields: torch.Tensor) -> torch.Tensor:
    columns = [f.view(torch.int32) if f.is_floating_point() else f.int() for f in fields]
    return torch.stack(columns, -1)


def _copy_to_host(output: torch.Tensor) -> np.ndarray:
    pinned = output.to("cpu", non_blocking=True)
    if output.is_cuda:  # Triton's interpreter works on CPU tensors.
        torch.cuda.current_stream().synchronize()
    return pinned.numpy()
