"""The Triton kernel that prunes emissions on a GPU, to the same frames as `cpu.py`.

A frame's tokens are distributed over LANES lanes. One pass over the frame leaves each lane's two
best scores in registers, and the survivors are selected from those in order. Only a lane with more
than one survivor is read again, from the cache.

That pass loads VECTOR scores at a time, and such a load must be aligned. So it starts up to
VECTOR - 1 scores before the frame and ends as many after it, and ignores those.
"""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch.torch_version import TorchVersion

_MIN_TRITON_VERSION = "3.6"
_VECTOR_BYTES = 16  # The widest load of one thread.

NEG_INF = tl.constexpr(float("-inf"))

if TorchVersion(triton.__version__) < _MIN_TRITON_VERSION:
    raise ImportError(f"Triton {triton.__version__} is older than {_MIN_TRITON_VERSION}")


def launch_kernel(
    emissions: torch.Tensor,
    lengths: torch.Tensor | None,
    blank: int,
    top_n: int,
    log_threshold: float,
    offsets: tuple[int, int],
    capacity: int,
) -> torch.Tensor:
    """Start pruning (B, T, V) `emissions`, and return the output buffer that `cuda.py` describes.

    `offsets` are those of its frames and survivors. It has `capacity` slots for survivors. If more
    are requested, the survivors are incomplete.
    """
    batch_size, max_frames, vocab_size = emissions.shape
    frame_count = batch_size * max_frames
    output = emissions.new_zeros(offsets[1] + 2 * capacity, dtype=torch.int32)
    utterance_stride, time_stride, token_stride = emissions.stride()
    is_aligned = token_stride == 1 and emissions.data_ptr() % _VECTOR_BYTES == 0
    vector = _VECTOR_BYTES // emissions.element_size() if is_aligned else 1
    stride_unit = math.gcd(utterance_stride, time_stride, vector)
    tiling = select_tiling(vocab_size, vector, stride_unit)
    if frame_count:
        prune_frames[(-(-frame_count // tiling["ROWS"]),)](
            emissions,
            lengths,
            output,
            *offsets,
            capacity,
            frame_count,
            max_frames,
            utterance_stride // stride_unit,
            time_stride // stride_unit,
            token_stride,
            blank,
            top_n,
            log_threshold,
            **tiling,
            enable_fp_fusion=False,  # There is nothing to fuse, but Triton warns unless told.
        )
    return output


@cache
def select_tiling(vocab_size: int, vector: int, stride_unit: int) -> dict[str, int]:
    """The kernel's constants for frames at multiples of `stride_unit`. Tuned on an H100."""
    span = vocab_size + vector - stride_unit  # With the scores before an unaligned frame.
    # One warp needs no barriers, and suffices until a frame is too long for it to keep up.
    lanes, max_unroll, warps = (128, 10, 1) if vocab_size <= 16_384 else (1024, 7, 4)
    lanes = min(lanes, triton.next_power_of_2(span))
    block_count = triton.cdiv(span, lanes)
    return {
        "STRIDE_UNIT": stride_unit,
        "VECTOR": vector,
        "VOCAB_SIZE": vocab_size,
        "ROWS": 1 if lanes >= 128 else 256 // lanes,
        "LANES": lanes,
        "UNROLL": triton.cdiv(block_count, triton.cdiv(block_count, max_unroll)),
        "DEPTH": triton.next_power_of_2(block_count),
        "num_warps": warps,
    }


# Triton compiles again for each integer that is 1 or a multiple of 16, unless it is listed here.
@triton.jit(
    do_not_specialize=[
        "frames_offset",
        "survivors_offset",
        "capacity",
        "frame_count",
        "max_frames",
        "utterance_stride",
        "time_stride",
        "blank",
        "top_n",
    ]
)
def prune_frames(
    emissions: tl.tensor,
    lengths: tl.tensor,  # Or None.
    output: tl.tensor,
    frames_offset: int,
    survivors_offset: int,
    capacity: int,
    frame_count: int,
    max_frames: int,
    utterance_stride: int,  # In units of STRIDE_UNIT, which may prove that frames are aligned.
    time_stride: int,
    token_stride: int,  # In effect only if VECTOR is 1.
    blank: int,
    top_n: int,
    log_threshold: float,
    STRIDE_UNIT: tl.constexpr,
    VECTOR: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    ROWS: tl.constexpr,  # Frames for each program.
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
    DEPTH: tl.constexpr,  # A power of two of at least VOCAB_SIZE / LANES.
) -> None:
    frame = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    utterance, time = frame // max_frames, frame % max_frames
    is_valid = frame < frame_count
    if lengths is not None:
        length = tl.load(lengths + utterance, mask=is_valid, other=0).to(tl.int64)
        clamped = tl.minimum(tl.maximum(length, -(2**31 - 1)), 2**31 - 1).to(tl.int32)
        tl.store(output + 1 + utterance, clamped, mask=is_valid & (time == 0))
        is_valid &= time < length
    offset = utterance.to(tl.int64) * utterance_stride + time.to(tl.int64) * time_stride
    offset *= STRIDE_UNIT
    row = emissions + offset
    if VECTOR > 1:  # Triton takes no argument annotated `int` for a constant.
        token_stride = 1

    blank_score = tl.load(row + tl.cast(blank, tl.int64) * token_stride, mask=is_valid)
    blank_score = blank_score.to(tl.float32)
    lane_best, lane_token, lane_second = _scan_frame(
        emissions,
        offset,
        is_valid,
        token_stride,
        STRIDE_UNIT,
        VECTOR,
        VOCAB_SIZE,
        ROWS,
        LANES,
        UNROLL,
    )
    has_nan = tl.max((lane_best != lane_best).to(tl.int32), 1) > 0
    best = tl.where(has_nan, float("nan"), tl.max(lane_best, 1))
    cutoff = best + log_threshold
    is_finite = is_valid & (tl.abs(best) < -NEG_INF)

    # Request slots for an upper bound on each frame's survivors.
    has_two = _is_survivor(lane_second, best[:, None], cutoff[:, None]) & is_finite[:, None]
    has_one = _is_survivor(lane_best, best[:, None], cutoff[:, None]) & is_finite[:, None]
    bound = tl.sum(tl.where(has_two, tl.cdiv(VOCAB_SIZE, LANES), has_one.to(tl.int32)), 1)
    bound = tl.where((bound == 1) & (blank_score == best), 0, tl.minimum(bound, top_n))
    first, count = tl.zeros([ROWS], tl.int32), tl.zeros([ROWS], tl.int32)
    max_bound = tl.max(bound)
    if max_bound > 0:
        first += tl.atomic_add(output, tl.sum(bound), sem="relaxed") + tl.cumsum(bound, 0) - bound
        any_has_two = tl.max(has_two.to(tl.int32)) > 0
        rank = 0
        while rank < max_bound:
            score, token = _find_best(lane_best, lane_token, VOCAB_SIZE)
            is_listed = (rank < bound) & _is_survivor(score, best, cutoff) & (token != blank)
            survivor = output + survivors_offset + 2 * (first + count).to(tl.int64)
            is_stored = is_listed & (first + count < capacity)
            tl.store(survivor, token, mask=is_stored)
            tl.store(survivor + 1, score.to(tl.int32, bitcast=True), mask=is_stored)
            count += is_listed.to(tl.int32)
            is_selected = lane_token == token[:, None]
            lane_best = tl.where(is_selected, NEG_INF, lane_best)
            if any_has_two:
                score, token = _find_next_in_lane(
                    row, is_valid, token_stride, score, token, VOCAB_SIZE, LANES, DEPTH
                )
                lane_best = tl.where(is_selected, score[:, None], lane_best)
                lane_token = tl.where(is_selected, token[:, None], lane_token)
            rank += 1

    record = output + frames_offset + 4 * frame.to(tl.int64)
    tl.store(record, first, mask=is_valid)
    tl.store(record + 1, count, mask=is_valid)
    tl.store(record + 2, blank_score.to(tl.int32, bitcast=True), mask=is_valid)
    tl.store(record + 3, best.to(tl.int32, bitcast=True), mask=is_valid)


@triton.jit
def _scan_frame(
    emissions: tl.tensor,
    offset: tl.tensor,
    is_valid: tl.tensor,
    token_stride: int,
    STRIDE_UNIT: tl.constexpr,
    VECTOR: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tuple:
    """Each lane's best score (NaN if it has one), the first token with it, and its second best."""
    lane = tl.arange(0, LANES)[None, :]
    # Triton sees that a number is aligned only if it is written as a product.
    aligned_row = (emissions + offset // VECTOR * VECTOR)[:, None]
    shift = (offset & (VECTOR - 1)).to(tl.int32)[:, None]
    end = tl.where(is_valid[:, None], (shift + VOCAB_SIZE + VECTOR - 1) // VECTOR, 0) * VECTOR
    best = tl.full([ROWS, LANES], NEG_INF, tl.float32)
    second = tl.full([ROWS, LANES], NEG_INF, tl.float32)
    best_start = tl.zeros([ROWS, LANES], tl.int32)
    for group in range(0, VOCAB_SIZE + VECTOR - STRIDE_UNIT, LANES * UNROLL):
        for block in tl.static_range(UNROLL):
            start = group + block * LANES
            index = start + lane
            score = tl.load(aligned_row + index.to(tl.int64) * token_stride, mask=index < end)
            is_in_frame = is_valid[:, None] & (index >= shift) & (index < shift + VOCAB_SIZE)
            score = tl.where(is_in_frame, score.to(tl.float32), NEG_INF)
            best_start = tl.where(score > best, start, best_start)
            second = tl.maximum(second, tl.minimum(score, best))
            best = tl.maximum(best, score, propagate_nan=tl.PropagateNan.ALL)
    return best, tl.where(best == NEG_INF, VOCAB_SIZE, best_start + lane - shift), second


@triton.jit
def _find_next_in_lane(
    row: tl.tensor,
    is_valid: tl.tensor,
    token_stride: int,
    score: tl.tensor,
    token: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple:
    """The score and token that rank next after `token` among those of its lane."""
    tokens = (token % LANES)[:, None] + tl.arange(0, DEPTH)[None, :] * LANES
    exists = is_valid[:, None] & (tokens < VOCAB_SIZE)
    scores = tl.load(row[:, None] + tokens.to(tl.int64) * token_stride, mask=exists).to(tl.float32)
    is_worse = (scores < score[:, None]) | ((scores == score[:, None]) & (tokens > token[:, None]))
    return _find_best(tl.where(exists & is_worse, scores, NEG_INF), tokens, VOCAB_SIZE)


@triton.jit
def _find_best(scores: tl.tensor, tokens: tl.tensor, VOCAB_SIZE: tl.constexpr) -> tuple:
    best = tl.max(scores, 1)
    return best, tl.min(tl.where(scores == best[:, None], tokens, VOCAB_SIZE), 1)


@triton.jit
def _is_survivor(score: tl.tensor, best: tl.tensor, cutoff: tl.tensor) -> tl.tensor:
    return (score > cutoff) | (score == best)
