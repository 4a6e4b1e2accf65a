"""Machine instructions that Numba does not expose, and the features of the target CPU.

The first parameter of an intrinsic is Numba's typing context, which callers do not pass.
"""

import functools
import re
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)

_VECTOR_ADD_IR = """
define <16 x i32> @sum(<16 x i32> %a, <16 x i32> %b) {
  %sum = add <16 x i32> %a, %b
  ret <16 x i32> %sum
}"""
_FLOAT16_CONVERSION_IR = """
define <16 x float> @widen(<16 x half> %halves) {
  %floats = fpext <16 x half> %halves to <16 x float>
  ret <16 x float> %floats
}"""
_VECTOR_ADD_PATTERNS = {
    "AVX-512": r"vpaddd\s+%zmm",
    "AVX2": r"vpaddd\s+%ymm",
    "AVX": r"vpaddd",
    "SSE2": r"paddd",
    "NEON": r"\.4s",
}


@intrinsic
def count_set_bits(_: Any, bits: Any) -> Any:
    return types.int64(types.uint64), lambda _c, builder, _s, args: builder.ctpop(args[0])


@intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of `bits`, which must not be zero."""
    return types.int64(types.int64), lambda _c, builder, _s, args: builder.cttz(
        *args, cgutils.true_bit
    )


@intrinsic
def bitcast_to_float(_: Any, bits: Any) -> Any:
    return types.float32(types.uint32), lambda _c, builder, _s, args: builder.bitcast(
        *args, ir.FloatType()
    )


@intrinsic
def bitcast_to_uint32(_: Any, value: Any) -> Any:
    return types.uint32(types.float32), lambda _c, builder, _s, args: builder.bitcast(*args, _INT32)


@intrinsic
def load_bits(_: Any, array: Any, bit_offset: Any) -> Any:
    """Return at least 57 bits of `array` from `bit_offset` on. It reads 8 bytes, unchecked."""

    def emit_code(context: Any, builder: Any, _s: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.add(builder.ptrtoint(data, _INT64), builder.lshr(args[1], _INT64(3)))
        loaded = builder.load(builder.inttoptr(address, _INT64.as_pointer()), align=1)
        return builder.lshr(loaded, builder.and_(args[1], _INT64(7)))

    return types.int64(array, types.int64), emit_code


@intrinsic
def prefetch_item(_: Any, array: Any, index: Any) -> Any:
    """Prefetch `array[index]` into the CPU cache. An out-of-bounds `index` is safe."""

    def emit_code(context: Any, builder: Any, _s: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        emit_prefetch(builder, builder.ptrtoint(builder.gep(data, [args[1]]), _INT64))

    return types.void(array, types.int64), emit_code


def emit_prefetch(builder: Any, address: Any) -> None:
    """Append a prefetch of `address`, an LLVM i64 value, to the IR of `builder`."""
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    for_read, max_locality, data_cache = _INT32(0), _INT32(3), _INT32(1)
    builder.call(
        function, [builder.inttoptr(address, cgutils.voidptr_t), for_read, max_locality, data_cache]
    )


@intrinsic
def call_address(_: Any, address: Any, first: Any, second: Any) -> Any:
    """Call `void f(int64 first, int64 second)` at `address`. Numba cannot cache ctypes calls."""

    def emit_code(_c: Any, builder: Any, _s: Any, args: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [_INT64, _INT64])
        builder.call(builder.inttoptr(args[0], function_type.as_pointer()), args[1:])

    return types.void(types.int64, types.int64, types.int64), emit_code


def get_target_cpu() -> tuple[str, str]:
    """Return LLVM's `(name, features)` of the host CPU, or of the CPU that NUMBA_CPU_NAME sets."""
    features = (
        codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    )
    return config.CPU_NAME or llvm.get_host_cpu_name(), features


def detect_vector_extension() -> str:
    """Return the name of the target CPU's widest SIMD extension, such as "AVX2"."""
    assembly = _compile_to_assembly(_VECTOR_ADD_IR)
    names = (name for name, pattern in _VECTOR_ADD_PATTERNS.items() if re.search(pattern, assembly))
    return next(names, "no known vector instructions")


@functools.cache
def has_float16_conversion() -> bool:
    """Return whether the target CPU converts float16. If not, LLVM calls an undefined function."""
    return bool(re.search("vcvtph2ps|fcvtl", _compile_to_assembly(_FLOAT16_CONVERSION_IR)))


def _compile_to_assembly(llvm_ir: str) -> str:
    """Compile `llvm_ir` for the target CPU. A name such as x86-64-v3 has no feature list."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(*get_target_cpu()).emit_assembly(
        llvm.parse_assembly(llvm_ir)
    )
