"""Rules that change a value's type."""

import functools

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jdnn.pallas.llvm import halves, ir
from jdnn.pallas.llvm.builder import Builder, Value, each_part, element_type
from jdnn.pallas.llvm.ir import I32, shaped_like
from jdnn.pallas.llvm.lowering import Lowering, aval_of, lowers

_FLOAT32, _HALF_BITS = np.dtype(np.float32), np.dtype(np.uint16)


@lowers("convert_element_type")
def _convert_element_type(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    builder, (value,), like = lowering.builder, operands, aval_of(eqn.invars[0])
    source, target = like.dtype, aval_of(eqn.outvars[0]).dtype
    if source == target:
        return operands
    if source in halves.WIDEN:
        value, source = _widen_half(lowering, value, like.shape, source), _FLOAT32
    through = _FLOAT32 if target in halves.NARROW else target
    value = each_part(functools.partial(convert, builder, source=source, target=through), value)
    return [value if through == target else _narrow_half(lowering, value, like.shape, target)]


def _widen_half(lowering: Lowering, value: Value, shape: tuple[int, ...], half: np.dtype) -> Value:
    builder = lowering.builder

    def widen(bits: ir.Value) -> ir.Value:
        number = builder.bitcast(bits, shaped_like(bits, ir.HALF))
        return builder.cast("fpext", number, shaped_like(bits, ir.FLOAT))

    if half == np.float16 and lowering.target.converts_float16:
        return each_part(widen, value)
    like = jax.ShapeDtypeStruct(shape, _HALF_BITS)
    return lowering.inline(halves.WIDEN[half], [like], [value])[0]


def _narrow_half(lowering: Lowering, value: Value, shape: tuple[int, ...], half: np.dtype) -> Value:
    builder, target, is_float16 = lowering.builder, lowering.target, half == np.float16

    def narrow(single: ir.Value) -> ir.Value:
        kind = ir.HALF if is_float16 else ir.BFLOAT
        number = builder.cast("fptrunc", single, shaped_like(single, kind))
        return builder.bitcast(number, shaped_like(single, element_type(half)))

    if target.is_cuda or (is_float16 and target.converts_float16):
        return each_part(narrow, value)
    like = jax.ShapeDtypeStruct(shape, _FLOAT32)
    return lowering.inline(halves.NARROW[half], [like], [value])[0]


def convert(builder: Builder, part: ir.Value, source: np.dtype, target: np.dtype) -> ir.Value:
    """XLA's conversion between any two types but the half ones."""
    kind, signed = shaped_like(part, element_type(target)), source.kind == "i"
    if source == target:
        return part
    if target.kind == "b":
        if source.kind == "f":
            return builder.fcmp("une", part, part.type.zero)
        return builder.icmp_unsigned("!=", part, part.type.zero)
    if source.kind == "f" and target.kind == "f":
        return builder.cast("fpext" if target.itemsize > source.itemsize else "fptrunc", part, kind)
    if source.kind == "f":
        return _saturate_to_integer(builder, part, target)
    if target.kind == "f":
        return builder.cast("sitofp" if signed else "uitofp", part, kind)
    return builder.resize(part, kind, is_signed=signed)


def _saturate_to_integer(builder: Builder, x: ir.Value, target: np.dtype) -> ir.Value:
    """Rounds towards zero, saturates, and takes NaN to 0."""
    kind, limits = shaped_like(x, element_type(target)), np.iinfo(target)
    if not builder.target.is_x86:
        return builder.intrinsic("fptosi.sat" if target.kind == "i" else "fptoui.sat", kind, x)
    # On x86, LLVM would convert those lane by lane.
    low, past_high = x.type(float(limits.min)), x.type(float(limits.max + 1))
    raised = builder.select(builder.fcmp_ordered(">", x, low), x, low)
    wide = kind if target.itemsize >= 4 else shaped_like(x, I32)
    whole = builder.cast(
        "fptoui" if target.kind == "u" and wide is kind else "fptosi", raised, wide
    )
    whole = builder.select(builder.fcmp_ordered(">=", x, past_high), wide(int(limits.max)), whole)
    if target.kind == "i":
        whole = builder.select(builder.fcmp("uno", x, x), wide(0), whole)
    return builder.trunc(whole, kind)


@lowers("bitcast_convert_type")
def _bitcast_convert_type(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    builder, (value,) = lowering.builder, operands
    source, result = aval_of(eqn.invars[0]), aval_of(eqn.outvars[0])
    element = element_type(result.dtype)
    if source.shape == result.shape:
        return [each_part(lambda part: builder.bitcast(part, shaped_like(part, element)), value)]
    parts = [
        builder.bitcast(part, ir.vector(element, part.type.count * result.size // source.size))
        for part in map(builder.as_vector, value.parts)
    ]
    return [builder.shuffle(parts, np.arange(result.size).reshape(result.shape))]
