"""Validation of the caller's emissions, and their description for the pruners, without a copy."""

import sys
from collections.abc import Sequence
from ctypes import addressof, c_char
from dataclasses import dataclass
from typing import Any

import numpy as np

from fltop.options import MAX_FRAMES, MAX_TOKENS
from fltop.pruning.simd import BFLOAT16, FLOAT16, FLOAT32, LANES
from fltop.runtime.validation import RAISE_ON_ERROR, WarnOnError

Array = Any  # A NumPy array or a torch tensor; the core never imports torch.

_ARRAY_ENCODINGS = {np.dtype(np.float32): FLOAT32, np.dtype(np.float16): FLOAT16}
_TENSOR_ENCODINGS = {"torch.float32": FLOAT32, "torch.float16": FLOAT16, "torch.bfloat16": BFLOAT16}


@dataclass(slots=True)
class CpuBatch:
    """Emissions in host memory, in a layout that the SIMD pruner can read."""

    rows: np.ndarray  # (B, 4): each utterance's address, frame count, byte stride and encoding.
    vocab_size: int
    owners: Any  # Keeps the addresses alive; `owners[u]` is utterance `u` of the whole batch.
    first_index: int = 0  # Of this sub-batch in the whole batch.
    warn_on_error: WarnOnError = RAISE_ON_ERROR

    def slice_utterances(self, start: int, stop: int) -> "CpuBatch":
        rows, first_index = self.rows[start:stop], self.first_index + start
        return CpuBatch(rows, self.vocab_size, self.owners, first_index, self.warn_on_error)

    @property
    def lengths(self) -> np.ndarray:
        return self.rows[:, 1]

    def get_emissions(self, utterance: int, length: int) -> Array:
        return self.owners[self.first_index + utterance][:length, : self.vocab_size]


@dataclass(slots=True)
class CudaBatch:
    emissions: Array  # (B, T, V).
    lengths: Array | None  # Validated by the pruner, which copies them to the host with the frames.
    vocab_size: int
    warn_on_error: WarnOnError = RAISE_ON_ERROR

    def get_emissions(self, utterance: int, length: int) -> Array:
        return self.emissions[utterance, :length]


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def make_batch(
    batch: Any, lengths: Any = None, vocab_size: int | None = None
) -> CpuBatch | CudaBatch:
    """Validate a (B, T, V) array or a list of (T, V) ones. `vocab_size` is the required V."""
    if not isinstance(batch, list | tuple):
        batch = validate_emissions(batch, ("B", "T", "V"), vocab_size)
        return _make_padded_batch(batch, lengths)
    utterances = []
    for utterance in batch:
        utterances.append(validate_emissions(utterance, ("T", "V"), vocab_size))
        vocab_size = utterances[0].shape[1]
    if lengths is not None:
        lengths = validate_lengths(lengths, len(utterances), [len(u) for u in utterances])
        utterances = [u[:length] for u, length in zip(utterances, lengths.tolist(), strict=True)]
    if utterances and all(_is_cuda(utterance) for utterance in utterances):
        return _make_cuda_batch(utterances)
    owners = []
    rows: list[int] = []
    for utterance in utterances:
        owner, address, strides, encoding = _make_readable(utterance)
        owners.append(owner)
        rows += address, len(owner), strides[0], encoding
    return CpuBatch(np.array(rows, np.int64).reshape(-1, 4), vocab_size or 0, owners)


def make_single_batch(emissions: Any, vocab_size: int) -> CpuBatch | CudaBatch:
    """As `make_batch([emissions])`, in half the time, which matters for a stream's chunks."""
    emissions = validate_emissions(emissions, ("T", "V"), vocab_size)
    if _is_cuda(emissions):
        return _make_cuda_batch([emissions])
    owner, address, strides, encoding = _make_readable(emissions)
    return CpuBatch(
        np.array([(address, len(owner), strides[0], encoding)], np.int64), vocab_size, [owner]
    )


def validate_emissions(
    emissions: Any, axes: tuple[str, ...], vocab_size: int | None = None
) -> Array:
    """Return `emissions` as an array or tensor of floats, with one dimension for each of `axes`."""
    if not isinstance(emissions, np.ndarray) and is_tensor(emissions):
        is_float = emissions.is_floating_point()
    else:
        emissions = np.asarray(emissions)
        is_float = emissions.dtype.kind == "f"
    shape = emissions.shape
    if len(shape) != len(axes):
        raise ValueError(f"emissions must have shape ({', '.join(axes)}), not {tuple(shape)}")
    if not is_float:
        raise ValueError(f"emissions must be floating point, not {emissions.dtype}")
    if vocab_size is not None and shape[-1] != vocab_size:
        raise ValueError(
            f"the emissions have {shape[-1]} columns (shape {tuple(shape)}), "
            f"but there are {vocab_size} tokens, blank included"
        )
    if not 1 <= shape[-1] <= MAX_TOKENS or shape[-2] > MAX_FRAMES:
        raise ValueError(
            f"emissions may have up to {MAX_FRAMES:,} frames of 1 to {MAX_TOKENS:,} tokens, "
            f"not shape {tuple(shape)}"
        )
    return emissions


def validate_lengths(lengths: Any, count: int, max_length: Any) -> np.ndarray:
    """Return `count` integers from 0 to `max_length`, which is a scalar or one per utterance."""
    values = np.asarray(lengths.tolist() if is_tensor(lengths) else lengths)
    if values.shape != (count,):
        raise ValueError(f"lengths must have shape ({count},) like the batch, not {values.shape}")
    # Whole floats pass, as in torchaudio, unless they may be relative to the longest one.
    is_whole = values.dtype.kind == "f" and (values == values.round()).all() and (values > 1).any()
    if count and not (values.dtype.kind in "iu" or is_whole):
        raise ValueError(f"lengths must be integers that count frames, not {values.dtype}")
    is_invalid = (values < 0) | (values > max_length)
    if is_invalid.any():
        index = int(is_invalid.argmax())
        limit = np.broadcast_to(max_length, count)[index]
        raise ValueError(
            f"lengths[{index}] is {values[index]}, but the utterance has {limit} frames"
        )
    return values.astype(np.int64)


def _make_padded_batch(batch: Array, lengths: Any) -> CpuBatch | CudaBatch:
    count, max_frames, vocab_size = batch.shape
    if _is_cuda(batch):
        return CudaBatch(batch, lengths, vocab_size)
    batch, address, strides, encoding = _make_readable(batch)
    rows = np.array([(address, max_frames, strides[1], encoding)], np.int64)
    if count != 1:
        rows = rows.repeat(count, axis=0)
        rows[:, 0] += np.arange(count, dtype=np.int64) * strides[0]
    if lengths is not None:
        rows[:, 1] = validate_lengths(lengths, count, max_frames)
    return CpuBatch(rows, vocab_size, batch)


def _make_cuda_batch(utterances: list[Array]) -> CudaBatch:
    vocab_size = utterances[0].shape[1]
    if len(utterances) == 1:
        return CudaBatch(utterances[0][None], None, vocab_size)
    padded = sys.modules["torch"].nn.utils.rnn.pad_sequence(utterances, batch_first=True)
    return CudaBatch(padded, [len(utterance) for utterance in utterances], vocab_size)


def _is_cuda(emissions: Array) -> bool:
    return getattr(emissions, "is_cuda", False)


def get_memory_layout(emissions: Array, vocab_size: int) -> tuple[int, Sequence[int], int] | None:
    """Return `(address, byte_strides, encoding)`, or None if vector loads cannot read it."""
    if isinstance(emissions, np.ndarray):
        encoding, strides = _ARRAY_ENCODINGS.get(emissions.dtype), emissions.strides
        if encoding is not None and strides[-1] == emissions.itemsize and vocab_size >= LANES:
            # The buffer protocol is three times as fast, but needs a contiguous, writable array.
            if emissions.flags.carray and emissions.size:
                return addressof(c_char.from_buffer(emissions)), strides, encoding
            return emissions.ctypes.data, strides, encoding
    else:
        encoding, element_strides = _TENSOR_ENCODINGS.get(str(emissions.dtype)), emissions.stride()
        if (
            encoding is not None
            and element_strides[-1] == 1
            and vocab_size >= LANES
            and emissions.is_cpu
        ):
            size = 4 if encoding == FLOAT32 else 2
            return emissions.data_ptr(), [stride * size for stride in element_strides], encoding
    return None


def _make_readable(emissions: Array) -> tuple[Array, int, Sequence[int], int]:
    """Return `emissions`, copied to float32 if necessary, followed by its memory layout."""
    vocab_size = emissions.shape[-1]
    if layout := get_memory_layout(emissions, vocab_size):
        return emissions, *layout
    if not isinstance(emissions, np.ndarray):
        emissions = emissions.detach().float().cpu().numpy()
    copy = np.empty((*emissions.shape[:-1], max(vocab_size, LANES)), np.float32)
    with np.errstate(over="ignore"):  # float64's lowest value, a common mask, becomes -inf.
        copy[..., :vocab_size], copy[..., vocab_size:] = emissions, -np.inf
    return copy, addressof(c_char.from_buffer(copy)) if copy.size else 0, copy.strides, FLOAT32
