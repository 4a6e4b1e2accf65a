"""Conversion of `nnet_output` and its supervision segments to a batch. Does not import k2."""

from typing import Any

import numpy as np
import torch

from fltop.pruning import make_batch
from fltop.pruning.emissions import CpuBatch, CudaBatch, validate_emissions
from fltop.runtime.validation import check_count


def validate_segments(
    nnet_output: Any, supervision_segments: Any, subsampling_factor: int
) -> np.ndarray:
    """Return the (sequence, start, duration) rows as int64, truncated to `nnet_output`.

    `nnet_output` has shape (N, T, C). A segment may exceed T by `subsampling_factor - 1` frames.
    """
    check_count("subsampling_factor", subsampling_factor)
    if not isinstance(nnet_output, torch.Tensor):
        raise ValueError(f"nnet_output must be a torch tensor, not {type(nnet_output).__name__}")
    batch_size, frame_count, _ = validate_emissions(nnet_output, ("N", "T", "C")).shape
    segments = torch.as_tensor(supervision_segments).cpu().numpy()
    if segments.shape[1:] != (3,) or not len(segments) or segments.dtype.kind not in "iu":
        raise ValueError(
            "supervision_segments must be one or more integer rows of (sequence, start, duration), "
            f"not {segments.dtype} of shape {segments.shape}"
        )
    for row, (sequence, start, duration) in enumerate(segments.tolist()):
        if not 0 <= sequence < batch_size:
            raise ValueError(
                f"supervision_segments[{row}] names sequence {sequence}, "
                f"but the batch has {batch_size}"
            )
        if not (
            0 <= start < frame_count and 0 <= duration < frame_count + subsampling_factor - start
        ):
            raise ValueError(
                f"supervision_segments[{row}] has {duration} frames from frame {start}, "
                f"but nnet_output has {frame_count}; segments count frames after subsampling"
            )
    segments = segments.astype(np.int64)
    segments[:, 2] = np.minimum(segments[:, 2], frame_count - segments[:, 1])
    return segments


def build_segment_batch(nnet_output: torch.Tensor, segments: np.ndarray) -> CpuBatch | CudaBatch:
    """Return a batch with one utterance per row of the validated `segments`."""
    rows = segments.tolist()
    if [row[:2] for row in rows] == [[sequence, 0] for sequence in range(len(nnet_output))]:
        return make_batch(nnet_output, segments[:, 2])
    return make_batch(
        [nnet_output[sequence, start : start + duration] for sequence, start, duration in rows]
    )
