"""Vector reads of one frame of float32, float16 or bfloat16 scores, given its address.

LLVM's vectorizer needs rows far longer than 32 tokens to pay off, and Numba has no 16-bit
floats. These portable vector operations become AVX-512, AVX2, SSE or NEON as the host allows.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fltop.runtime.intrinsics import emit_prefetch, has_float16_conversion

LANES = 16
FLOAT32, FLOAT16, BFLOAT16 = range(3)

_I16, _I32, _I64, _F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()

Load = Callable[..., Any]  # (first token, lanes, prefetch offset in bytes) -> a float32 vector


@intrinsic
def find_max_score(_: Any, row: Any, encoding: Any, vocab_size: Any) -> Any:
    """The highest of `vocab_size` >= LANES scores. It may or may not propagate NaN."""

    def generate_code(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        def select_max(a: Any, b: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", a, b), a, b)

        def emit_reduction(load: Load) -> Any:
            tail = builder.sub(args[2], _I64(LANES))
            running_max = cgutils.alloca_once_value(builder, load(tail, LANES))
            with cgutils.for_range_slice(builder, _I64(0), tail, _I64(LANES)) as (token, _):
                builder.store(
                    select_max(load(token, LANES), builder.load(running_max)), running_max
                )
            best = builder.load(running_max)
            for half in (8, 4, 2, 1):
                swap = ir.VectorType(_I32, LANES)([lane ^ half for lane in range(LANES)])
                best = select_max(builder.shuffle_vector(best, best, swap), best)
            return builder.extract_element(best, _I32(0))

        return _switch_on_encoding(builder, args[0], args[1], _F32, emit_reduction)

    return types.float32(types.int64, types.int64, types.int64), generate_code


@intrinsic
def find_next_matches(
    _: Any, row: Any, encoding: Any, token: Any, vocab_size: Any, cutoff: Any, prefetch_offset: Any
) -> Any:
    """From `token` on, find the next LANES scores of which some reach `cutoff` or are NaN.

    Return their first token and a bit mask of the matches, which may be 0 at the row's end. Memory
    `prefetch_offset` bytes ahead is prefetched, or this second pass would leave the bus idle.
    """
    result = types.UniTuple(types.int64, 2)

    def generate_code(context: Any, builder: Any, _s: Any, args: Any) -> Any:
        row, encoding, token, vocab_size, cutoff, prefetch_offset = args
        lane = builder.insert_element(ir.VectorType(_F32, LANES)(None), cutoff, _I32(0))
        cutoffs = builder.shuffle_vector(lane, lane, ir.VectorType(_I32, LANES)(None))
        tail = builder.sub(vocab_size, _I64(LANES))

        def emit_scan(load: Load) -> Any:
            def emit_match_mask(start: Any) -> Any:
                mask = builder.fcmp_unordered(">=", load(start, LANES, prefetch_offset), cutoffs)
                return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), _I64)

            output = cgutils.alloca_once(builder, context.get_value_type(result))
            done = builder.append_basic_block()
            with cgutils.for_range_slice(builder, token, tail, _I64(LANES)) as (start, _):
                mask = emit_match_mask(start)
                with builder.if_then(builder.icmp_signed("!=", mask, _I64(0))):
                    builder.store(cgutils.pack_array(builder, [start, mask]), output)
                    builder.branch(done)
            # The last load overlaps the one before it, whose bits are shifted out.
            start = builder.and_(builder.sub(vocab_size, _I64(1)), _I64(-LANES))
            mask = builder.lshr(emit_match_mask(tail), builder.sub(start, tail))
            builder.store(cgutils.pack_array(builder, [start, mask]), output)
            builder.branch(done)
            builder.position_at_end(done)
            return builder.load(output)

        return _switch_on_encoding(
            builder, row, encoding, context.get_value_type(result), emit_scan
        )

    return result(*[types.int64] * 4, types.float32, types.int64), generate_code


@intrinsic
def load_score(_: Any, row: Any, encoding: Any, token: Any) -> Any:
    def generate_code(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        def emit_load(load: Load) -> Any:
            return builder.extract_element(load(args[2], 1), _I32(0))

        return _switch_on_encoding(builder, args[0], args[1], _F32, emit_load)

    return types.float32(types.int64, types.int64, types.int64), generate_code


def _switch_on_encoding(builder: Any, row: Any, encoding: Any, result: Any, body: Any) -> Any:
    """Emit `body(load)` once per encoding, and select one at run time."""
    value = cgutils.alloca_once(builder, result)
    for case in (FLOAT32, FLOAT16, BFLOAT16):
        with builder.if_then(builder.icmp_signed("==", encoding, _I64(case))):
            builder.store(body(_make_loader(builder, row, case)), value)
    return builder.load(value)


def _make_loader(builder: Any, row: Any, encoding: int) -> Load:
    def load(token: Any, lanes: int, prefetch_offset: Any = None) -> Any:
        item, size = (_F32, 4) if encoding == FLOAT32 else (_I16, 2)
        address = builder.add(row, builder.mul(token, _I64(size)))
        if prefetch_offset is not None:
            emit_prefetch(builder, builder.add(address, prefetch_offset))
        pointer = builder.inttoptr(address, ir.VectorType(item, lanes).as_pointer())
        raw = builder.load(pointer, align=1)
        if encoding == FLOAT32:
            return raw
        integers, floats = ir.VectorType(_I32, lanes), ir.VectorType(_F32, lanes)
        if encoding == FLOAT16 and has_float16_conversion():
            return builder.fpext(builder.bitcast(raw, ir.VectorType(ir.HalfType(), lanes)), floats)
        high_half = builder.shl(builder.zext(raw, integers), integers([16] * lanes))
        bits = high_half if encoding == BFLOAT16 else _convert_float16(builder, high_half, lanes)
        return builder.bitcast(bits, floats)

    return load


def _convert_float16(builder: Any, half: Any, lanes: int) -> Any:
    """float16 bits, in the high half of each lane, to float32 bits."""
    integers, floats = ir.VectorType(_I32, lanes), ir.VectorType(_F32, lanes)

    def broadcast(value: int) -> Any:
        return integers([value] * lanes)

    magnitude = builder.lshr(builder.and_(half, broadcast(0x7FFF0000)), broadcast(3))
    normal = builder.add(magnitude, broadcast((127 - 15) << 23))
    not_finite = builder.or_(magnitude, broadcast(0xFF << 23))
    subnormal = builder.fmul(builder.sitofp(magnitude, floats), floats([2.0**-37] * lanes))
    bits = builder.select(
        builder.icmp_signed(">=", magnitude, broadcast(31 << 23)), not_finite, normal
    )
    is_subnormal = builder.icmp_signed("<", magnitude, broadcast(1 << 23))
    bits = builder.select(is_subnormal, builder.bitcast(subnormal, integers), bits)
    return builder.or_(bits, builder.and_(half, broadcast(-(1 << 31))))
