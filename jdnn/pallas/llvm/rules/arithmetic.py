"""Rules for lanewise primitives and reductions, with XLA's results where LLVM's are undefined."""

import functools
import math
from collections.abc import Callable

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jdnn.pallas.llvm import elementary, halves, ir
from jdnn.pallas.llvm.builder import Builder, Value, each_part, scalar, unsupported
from jdnn.pallas.llvm.flow import switch
from jdnn.pallas.llvm.ir import I1, I32, shaped_like
from jdnn.pallas.llvm.lowering import Lowering, aval_of, lowers
from jdnn.pallas.llvm.rules.lanes import broadcast_operands

# Emits one part of a result, from a builder and the same part of each operand.
Emitter = Callable[..., ir.Value]

_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def _intrinsic(name: str) -> Emitter:
    return lambda builder, *x: builder.intrinsic(name, x[0].type, *x)


def _instruction(method: Emitter, name: str) -> Emitter:
    return lambda builder, *x: method(builder, name, *x)


def _fusable(name: str) -> Emitter:
    """Lets LLVM fuse a product and a sum, as XLA does."""
    return _instruction(Builder.arithmetic, f"{name} contract")


def _extremum(name: str) -> Emitter:
    """Propagates NaN, but may take either zero for the larger, which saves x86 a sign test."""
    return lambda builder, a, b: builder.intrinsic(name, a.type, a, b, flags="nsz")


def _comparisons(instruction: Emitter) -> dict[str, Emitter]:
    return {name: _instruction(instruction, symbol) for name, symbol in _COMPARISONS.items()}


def _shift(instruction: Emitter) -> Emitter:
    """A shift by the type's width or more gives 0."""

    def emit(builder: Builder, x: ir.Value, count: ir.Value) -> ir.Value:
        in_range = builder.icmp_unsigned("<", count, x.type(x.type.width))
        return builder.select(in_range, instruction(builder, x, count), x.type(0))

    return emit


def _shift_right_arithmetic(builder: Builder, x: ir.Value, count: ir.Value) -> ir.Value:
    return builder.ashr(x, builder.extremum("umin", count, x.type(x.type.width - 1)))


def _division(name: str) -> Emitter:
    """The processor traps on a divisor of 0, and on the lowest integer over -1."""

    def emit(builder: Builder, x: ir.Value, divisor: ir.Value) -> ir.Value:
        kind = x.type
        if divisor.low > 0:
            return builder.divide(name, x, divisor)
        traps = by_zero = builder.icmp_signed("==", divisor, kind(0))
        if name.startswith("s"):
            lowest = builder.icmp_signed("==", x, kind(kind.low))
            negated = builder.icmp_signed("==", divisor, kind(-1))
            traps = builder.or_(by_zero, builder.and_(lowest, negated))
        result = builder.divide(name, x, builder.select(traps, kind(1), divisor))
        return builder.select(by_zero, kind(-1) if name.endswith("div") else x, result)

    return emit


def _remainder(builder: Builder, x: ir.Value, divisor: ir.Value) -> ir.Value:
    """`frem` calls the C library for each lane. But for float32 with a quotient below 2²⁴, dividing
    and subtracting in float64 is exact."""
    if not x.type.is_vector or x.type.element != ir.FLOAT:
        return builder.frem(x, divisor)
    wide = shaped_like(x, ir.DOUBLE)
    a, b = builder.cast("fpext", x, wide), builder.cast("fpext", divisor, wide)
    quotient = builder.intrinsic("trunc", wide, builder.fdiv(a, b))
    small, finite = (
        builder.fcmp_ordered("<", builder.intrinsic("fabs", wide, number), wide(limit))
        for number, limit in ((quotient, 2.0**24), (b, math.inf))
    )

    def compute(is_exact: int) -> list[Value]:
        if not is_exact:
            return [scalar(builder.frem(x, divisor))]
        rest = builder.cast("fptrunc", builder.fsub(a, builder.fmul(quotient, b)), x.type)
        return [scalar(builder.intrinsic("copysign", x.type, rest, x))]

    every_lane = builder.intrinsic("vector.reduce.and", I1, builder.and_(small, finite))
    return switch(builder, every_lane, 2, compute)[0].only


_FLOAT: dict[str, Emitter] = _comparisons(Builder.fcmp_ordered) | {
    "ne": lambda builder, a, b: builder.fcmp("une", a, b),
    "add": _fusable("fadd"),
    "add_any": _fusable("fadd"),
    "sub": _fusable("fsub"),
    "mul": _fusable("fmul"),
    "div": Builder.fdiv,
    "rem": _remainder,
    "neg": _instruction(Builder.arithmetic, "fneg"),
    "max": _extremum("maximum"),
    "min": _extremum("minimum"),
    "abs": _intrinsic("fabs"),
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "sqrt": _intrinsic("sqrt"),
}
_INTEGER: dict[str, Emitter] = {
    "add": Builder.add,
    "sub": Builder.sub,
    "mul": Builder.mul,
    "neg": Builder.neg,
    "and": Builder.and_,
    "or": Builder.or_,
    "xor": Builder.xor,
    "not": Builder.not_,
    "population_count": _intrinsic("ctpop"),
    "shift_left": _shift(Builder.shl),
    "shift_right_logical": _shift(Builder.lshr),
    "shift_right_arithmetic": _shift_right_arithmetic,
}
_SIGNED: dict[str, Emitter] = {
    **_INTEGER,
    **_comparisons(Builder.icmp_signed),
    "max": _instruction(Builder.extremum, "smax"),
    "min": _instruction(Builder.extremum, "smin"),
    "div": _division("sdiv"),
    "rem": _division("srem"),
    "abs": lambda builder, x: builder.intrinsic("abs", x.type, x, I1(0)),
}
_UNSIGNED: dict[str, Emitter] = {
    **_INTEGER,
    **_comparisons(Builder.icmp_unsigned),
    "max": _instruction(Builder.extremum, "umax"),
    "min": _instruction(Builder.extremum, "umin"),
    "div": _division("udiv"),
    "rem": _division("urem"),
}
# By NumPy's letter for the kind of the operands' type.
_EMITTERS = {"f": _FLOAT, "i": _SIGNED, "u": _UNSIGNED, "b": _UNSIGNED}


def _emitter(builder: Builder, name: str, dtype: np.dtype) -> Emitter:
    _refuse_halves(name, dtype)
    if name not in _EMITTERS.get(dtype.kind, ()):
        raise unsupported(f"the primitive '{name}' on {dtype}")
    return functools.partial(_EMITTERS[dtype.kind][name], builder)


def _refuse_halves(name: str, dtype: np.dtype) -> None:
    if dtype in halves.WIDEN:
        raise unsupported(f"the primitive '{name}' on {dtype}: convert to float32 first")


@lowers(*_FLOAT, *_SIGNED)
def _lanewise(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    builder, name, dtype = lowering.builder, eqn.primitive.name, aval_of(eqn.invars[0]).dtype
    if eqn.params.get("out_dtype") not in (None, dtype):
        raise unsupported(f"the primitive '{name}' with {eqn.params}")
    if name == "rem" and dtype in (np.float32, np.float64) and builder.target.has_warps:
        return lowering.expand(elementary.remainder, eqn, operands)  # LLVM's is inexact there.
    return [each_part(_emitter(builder, name, dtype), *broadcast_operands(builder, eqn, operands))]


@lowers("select_n")
def _select_n(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    builder = lowering.builder

    def select(which: ir.Value, chosen: ir.Value, *others: ir.Value) -> ir.Value:
        for number, other in enumerate(others, 1):
            reached = builder.icmp_unsigned(">=", which, which.type(number))
            chosen = builder.select(reached, other, chosen)
        return chosen

    return [each_part(select, *broadcast_operands(builder, eqn, operands))]


@lowers("round")
def _round(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    _refuse_halves("round", aval_of(eqn.invars[0]).dtype)
    to_even = eqn.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
    emit = _intrinsic("roundeven" if to_even else "round")
    return [each_part(functools.partial(emit, lowering.builder), *operands)]


@lowers("reduce_precision")
def _reduce_precision(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    """To the type's own precision, which keeps a product from being fused with a sum."""
    dtype = aval_of(eqn.invars[0]).dtype
    _refuse_halves("reduce_precision", dtype)
    bits = eqn.params["exponent_bits"], eqn.params["mantissa_bits"]
    if bits != (np.finfo(dtype).nexp, np.finfo(dtype).nmant):
        raise unsupported(f"the primitive 'reduce_precision' to fewer bits than {dtype} has")
    fence = functools.partial(_intrinsic("arithmetic.fence"), lowering.builder)
    return [each_part(fence, *operands)]


@lowers("integer_pow")
def _integer_pow(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    power = functools.partial(elementary.integer_pow, exponent=eqn.params["y"])
    return lowering.expand(power, eqn, operands)


@lowers(*elementary.COMPOSITE)
def _composite(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    return lowering.expand(elementary.COMPOSITE[eqn.primitive.name], eqn, operands)


@lowers(*elementary.FLOAT32)
def _transcendental(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    """float32 has vector code of its own. float64 calls the C library for each lane."""
    builder, name, dtype = lowering.builder, eqn.primitive.name, aval_of(eqn.invars[0]).dtype
    _refuse_halves(name, dtype)
    if aval_of(eqn.invars[-1]).dtype != dtype:
        return lowering.expand(lambda x, y: x ** y.astype(dtype), eqn, operands)
    if dtype == np.float32:
        return lowering.expand(elementary.FLOAT32[name], eqn, operands)
    if builder.target.has_warps:
        raise unsupported(f"the primitive '{name}' on {dtype} on a GPU, which has no C library")

    def call_libm(*parts: ir.Value) -> ir.Value:
        result = parts[0]
        if not result.type.is_vector:
            return builder.call_named(name, result.type, *parts)
        for lane in map(I32, range(result.type.count)):
            number = call_libm(*(builder.extract_element(part, lane) for part in parts))
            result = builder.insert_element(result, number, lane)
        return result

    return [each_part(call_libm, *broadcast_operands(builder, eqn, operands))]


def _extremes(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)


# The lanewise primitive of each reduction, and its identity in a type.
_REDUCTIONS: dict[str, tuple[str, Callable[[np.dtype], float]]] = {
    "reduce_sum": ("add", lambda dtype: -0.0 if dtype.kind == "f" else 0),
    "reduce_max": ("max", lambda dtype: _extremes(dtype)[0]),
    "reduce_min": ("min", lambda dtype: _extremes(dtype)[1]),
    "reduce_or": ("or", lambda dtype: 0),
    "reduce_and": ("and", lambda dtype: -1),
}


@lowers(*_REDUCTIONS)
def _reduce(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    builder, (value,), like = lowering.builder, operands, aval_of(eqn.invars[0])
    (name, identity), axes = _REDUCTIONS[eqn.primitive.name], eqn.params["axes"]
    combine, shape = _emitter(builder, name, like.dtype), aval_of(eqn.outvars[0]).shape
    if shape or not axes:
        lanes = np.moveaxis(np.arange(like.size).reshape(like.shape), axes, range(len(axes)))
        terms = (builder.shuffle(value.parts, term) for term in lanes.reshape(-1, *shape))
        return [functools.reduce(functools.partial(each_part, combine), terms)]

    def fold(vector: ir.Value, lanes: int) -> ir.Value:
        while vector.type.count > lanes:
            both = np.arange(vector.type.count).reshape(2, -1)
            vector = combine(*(builder.take([vector], half) for half in both))
        return vector

    total, *shorter = builder.fill_padding(value, identity(like.dtype)).parts
    for part in shorter:
        total = combine(fold(total, part.type.count), part)
    if like.dtype.kind == "b" and name in ("and", "or"):
        return [scalar(builder.intrinsic(f"vector.reduce.{name}", I1, total))]
    return [scalar(builder.extract_element(fold(total, 1), I32(0)))]
