"""JAX's value primitives as LLVM instructions, with XLA's results where LLVM's are undefined.

A rank-0 value is an LLVM scalar and any other a flat LLVM vector of any length, which LLVM splits
over registers. Half types are carried as their bits: they can be moved and converted only.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from jdnn.pallas.llvm import halves

I32 = ir.IntType(32)
_FLOATS = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"jdnn's CPU backend for Pallas does not support {what}")


def scalar_type(dtype: np.dtype) -> ir.Type:
    if dtype.name in _FLOATS:
        return _FLOATS[dtype.name]
    if dtype.kind in "iu" or dtype.name in halves.WIDEN:
        return ir.IntType(8 * dtype.itemsize)
    if dtype.kind == "b":
        return ir.IntType(1)
    raise unsupported(f"the type {dtype}")


def value_type(aval: Any) -> ir.Type:
    scalar = scalar_type(aval.dtype)
    return ir.VectorType(scalar, aval.size) if aval.shape else scalar


def shaped_like(kind: ir.Type, scalar: ir.Type) -> ir.Type:
    return ir.VectorType(scalar, kind.count) if isinstance(kind, ir.VectorType) else scalar


def constant(value: Any, aval: Any) -> ir.Value:
    number = np.asarray(value, aval.dtype)
    if aval.dtype.name in halves.WIDEN:
        number = number.view(np.uint16)
    return value_type(aval)(number.ravel().tolist() if number.ndim else number.item())


def _mangled(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return str(kind.intrinsic_name)


class Arithmetic(ir.IRBuilder):
    """An IR builder that also knows JAX's value primitives."""

    def intrinsic(self, name: str, kind: ir.Type, *args: ir.Value, **flags: Any) -> ir.Value:
        """Calls `llvm.name`; LLVM's parser corrects the type suffix, which need only be unique."""
        name = f"llvm.{name}.{_mangled(kind)}.{_mangled(args[-1].type)}"
        signature = ir.FunctionType(kind, [arg.type for arg in args])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, args, **flags)

    def splat(self, value: ir.Value, kind: ir.Type) -> ir.Value:
        """Repeats a scalar, or a vector of one lane, to the length of `kind`."""
        if value.type == shaped_like(kind, getattr(value.type, "element", value.type)):
            return value
        if not isinstance(value.type, ir.VectorType):
            value = self.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
        return self.shuffle_vector(value, value, shaped_like(kind, I32)(None))

    def convert(self, value: ir.Value, source: np.dtype, target: np.dtype) -> ir.Value:
        kind, signed = shaped_like(value.type, scalar_type(target)), source.kind == "i"
        if target.kind == "b":
            return self.compare("ne", source, value, value.type(None))
        if source.kind == "f" and target.kind == "f":
            return (self.fpext if target.itemsize > source.itemsize else self.fptrunc)(value, kind)
        if source.kind == "f":
            return self.intrinsic("fptosi.sat" if target.kind == "i" else "fptoui.sat", kind, value)
        if target.kind == "f":
            return (self.sitofp if signed else self.uitofp)(value, kind)
        if target.itemsize < source.itemsize:
            return self.trunc(value, kind)
        return (self.sext if signed else self.zext)(value, kind)

    def compare(self, name: str, dtype: np.dtype, a: ir.Value, b: ir.Value) -> ir.Value:
        if dtype.kind == "f":
            emit = self.fcmp_unordered if name == "ne" else self.fcmp_ordered
        else:
            emit = self.icmp_signed if dtype.kind == "i" else self.icmp_unsigned
        return emit(_COMPARISONS[name], a, b)

    def primitive(self, name: str, dtype: np.dtype, kind: ir.Type, *x: ir.Value) -> ir.Value:
        """Applies a primitive to operands of type `dtype`, giving a value of type `kind`."""
        if dtype.name in halves.WIDEN and name not in ("select_n", "broadcast_in_dim"):
            raise unsupported(f"the primitive '{name}' on {dtype}: convert to float32 first")
        if name == "reduce_sum" and kind != x[0].type:
            if dtype.kind != "f":
                return self.intrinsic("vector.reduce.add", kind, *x)
            return self.intrinsic("vector.reduce.fadd", kind, kind(-0.0), *x, fastmath=["reassoc"])
        x = tuple(self.splat(value, kind) for value in x)
        if name in ("broadcast_in_dim", "reduce_sum"):
            return x[0]
        if name == "clamp":
            return self.primitive(
                "min", dtype, kind, self.primitive("max", dtype, kind, *x[:2]), x[2]
            )
        if name in _COMPARISONS:
            return self.compare(name, dtype, *x)
        if name == "select_n" and len(x) == 3 and x[0].type == shaped_like(kind, ir.IntType(1)):
            return self.select(x[0], x[2], x[1])
        if dtype.kind == "f":
            return self._float_primitive(name, kind, *x)
        return self._integer_primitive(name, dtype, kind, *x)

    def _float_primitive(self, name: str, kind: ir.Type, *x: ir.Value) -> ir.Value:
        match name:
            case "add" | "sub" | "mul" | "div" | "rem":
                return getattr(self, "f" + name)(*x, flags=["contract"])
            case "add_any":
                return self._float_primitive("add", kind, *x)
            case "neg":
                return self.fneg(*x)
            case "max" | "min":
                return self.intrinsic(name + "imum", kind, *x, fastmath=["nsz"])
            case "abs":
                return self.intrinsic("fabs", kind, *x)
            case "floor":
                return self.intrinsic("floor", kind, *x)
            case "round":
                return self.intrinsic("roundeven", kind, *x)
            case "is_finite":
                return self.fcmp_ordered(
                    "<", self.intrinsic("fabs", x[0].type, *x), x[0].type(np.inf)
                )
        raise unsupported(f"the primitive '{name}'")

    def _integer_primitive(
        self, name: str, dtype: np.dtype, kind: ir.Type, *x: ir.Value
    ) -> ir.Value:
        sign = "s" if dtype.kind == "i" else "u"
        match name:
            case "add" | "sub" | "mul" | "xor" | "neg":
                return getattr(self, name)(*x)
            case "and" | "or" | "not":
                return getattr(self, name + "_")(*x)
            case "max" | "min":
                return self.intrinsic(sign + name, kind, *x)
            case "population_count":
                return self.intrinsic("ctpop", kind, *x)
            case "shift_left" | "shift_right_logical":
                shifted = (self.shl if name == "shift_left" else self.lshr)(*x)
                short = self.icmp_unsigned("<", x[1], kind(8 * dtype.itemsize))
                return self.select(short, shifted, kind(0))
            case "div" | "rem":
                # The processor traps on a divisor of 0, and on the lowest integer over -1.
                traps = by_zero = self.icmp_signed("==", x[1], kind(0))
                if sign == "s":
                    lowest = self.icmp_signed("==", x[0], kind(int(np.iinfo(dtype).min)))
                    negated = self.icmp_signed("==", x[1], kind(-1))
                    traps = self.or_(by_zero, self.and_(lowest, negated))
                result = getattr(self, sign + name)(x[0], self.select(traps, kind(1), x[1]))
                return self.select(by_zero, kind(-1) if name == "div" else x[0], result)
        raise unsupported(f"the primitive '{name}'")
