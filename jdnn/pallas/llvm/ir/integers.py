"""Integer instructions. Each bounds its result by its operands' bounds, and is left out if idle.

The bounds hold whatever the data are, so a clamp that they prove idle need not be written. They
also tell LLVM which sums cannot wrap, which lets it turn an index into a running address.
"""

import functools
import operator
from collections.abc import Callable

from jdnn.pallas.llvm.ir.function import Function
from jdnn.pallas.llvm.ir.values import I1, Type, Value, vector

Bounds = tuple[int, int]

PREDICATES = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def shaped_like(part: Value, element: Type) -> Type:
    """The type with as many lanes as `part`, and another element."""
    return vector(element, part.type.count) if part.type.is_vector else element


def _bounds(x: Value, is_signed: bool) -> Bounds:
    """Those of a value's bits, read as a signed or as an unsigned number."""
    if is_signed or x.low >= 0:
        return x.low, x.high
    span = 1 << x.type.width
    return (x.low + span, x.high + span) if x.high < 0 else (0, span - 1)


def _fitted(kind: Type, low: int, high: int) -> Bounds:
    """What is known of a number between these bounds, once it has wrapped into a type."""
    if kind.low <= low and high <= kind.high:
        return low, high
    shift = kind.wrap(low) - low
    return (low + shift, high + shift) if high + shift <= kind.high else (kind.low, kind.high)


class Integers(Function):
    def _binary(self, name: str, a: Value, b: Value, low: int, high: int, flags: str = "") -> Value:
        text = f"{name} {flags} {a.text}, {b.name}"
        return self.pure(a.type, name, (a, b), text, *_fitted(a.type, low, high))

    def _wrapping(self, name: str, a: Value, b: Value, low: int, high: int) -> Value:
        flags = ""
        if a.type.width > 1 and a.type.low <= low and high <= a.type.high:
            flags = "nuw nsw" if min(a.low, b.low, low) >= 0 else "nsw"
        return self._binary(name, a, b, low, high, flags)

    def add(self, a: Value, b: Value) -> Value:
        if a.known is not None:
            a, b = b, a
        return a if b.known == 0 else self._wrapping("add", a, b, a.low + b.low, a.high + b.high)

    def sub(self, a: Value, b: Value) -> Value:
        return a if b.known == 0 else self._wrapping("sub", a, b, a.low - b.high, a.high - b.low)

    def neg(self, x: Value) -> Value:
        return self.sub(x.type(0), x)

    def mul(self, a: Value, b: Value) -> Value:
        if a.known is not None:
            a, b = b, a
        if b.known == 1:
            return a
        corners = a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high
        return self._wrapping("mul", a, b, min(corners), max(corners))

    def divide(self, name: str, a: Value, b: Value) -> Value:
        """`sdiv`, `udiv`, `srem` or `urem`, by a divisor at which the processor never traps."""
        is_remainder = name.endswith("rem")
        if b.known == 1:
            return a.type(0) if is_remainder else a
        if b.low > 0 and a.low >= 0:
            if not is_remainder:
                return self._binary("udiv", a, b, a.low // b.high, a.high // b.low)
            return a if a.high < b.low else self._binary("urem", a, b, 0, min(a.high, b.high - 1))
        low, high = _bounds(a, name.startswith("s"))
        if b.low <= 0:
            return self._binary(name, a, b, a.type.low, a.type.high)
        if is_remainder:
            return self._binary(name, a, b, 1 - b.high if low < 0 else 0, b.high - 1)
        return self._binary(name, a, b, min(low // b.low, 0), max(high // b.low, 0))

    def and_(self, a: Value, b: Value) -> Value:
        if a.known is not None:
            a, b = b, a
        if b.known == a.type.wrap(-1):
            return a
        if a.known is not None and b.known is not None:
            return a.type(a.known & b.known)
        highs = [x.high for x in (a, b) if x.low >= 0]
        return self._binary("and", a, b, *((0, min(highs)) if highs else (a.type.low, a.type.high)))

    def or_(self, a: Value, b: Value) -> Value:
        if a.known is not None:
            a, b = b, a
        return b if b.known == a.type.wrap(-1) else self._bitwise("or", operator.or_, a, b)

    def xor(self, a: Value, b: Value) -> Value:
        return self._bitwise("xor", operator.xor, a, b)

    def not_(self, x: Value) -> Value:
        return self.xor(x, x.type(-1))

    def _bitwise(self, name: str, fold: Callable[[int, int], int], a: Value, b: Value) -> Value:
        if b.known == 0:
            return a
        if a.known is not None and b.known is not None:
            return a.type(fold(a.known, b.known))
        if min(a.low, b.low) < 0:
            return self._binary(name, a, b, a.type.low, a.type.high)
        return self._binary(name, a, b, 0, (1 << max(a.high, b.high).bit_length()) - 1)

    def shift(self, name: str, x: Value, count: Value) -> Value:
        """`shl`, `lshr` or `ashr`. A count past the type's width gives poison."""
        if (by := count.known) == 0:
            return x
        if by is None or not 0 < by < x.type.width:
            return self._binary(name, x, count, x.type.low, x.type.high)
        if name == "shl":
            return self._wrapping(name, x, count, x.low << by, x.high << by)
        low, high = _bounds(x, name == "ashr")
        return self._binary(name, x, count, low >> by, high >> by)

    shl = functools.partialmethod(shift, "shl")
    lshr = functools.partialmethod(shift, "lshr")
    ashr = functools.partialmethod(shift, "ashr")

    def extremum(self, name: str, a: Value, b: Value) -> Value:
        """`smin`, `smax`, `umin` or `umax`."""
        is_signed, is_minimum = name.startswith("s"), name.endswith("min")
        (a_low, a_high), (b_low, b_high) = _bounds(a, is_signed), _bounds(b, is_signed)
        if a_high <= b_low or b_high <= a_low:
            return a if (a_high <= b_low) == is_minimum else b
        pick, kind = min if is_minimum else max, a.type
        text = f"call {kind.text} {self.overloaded(name, kind, kind, kind)}({a.text}, {b.text})"
        bounds = _fitted(kind, pick(a_low, b_low), pick(a_high, b_high))
        return self.pure(kind, name, (a, b), text, *bounds)

    def compare(self, symbol: str, a: Value, b: Value, *, is_signed: bool) -> Value:
        (a_low, a_high), (b_low, b_high) = _bounds(a, is_signed), _bounds(b, is_signed)
        kind, predicate = shaped_like(a, I1), PREDICATES[symbol]
        if order := _ORDERS.get(symbol):
            predicate = ("s" if is_signed else "u") + predicate
            if order(a_low, b_high) == order(a_high, b_low):
                return kind(order(a_low, b_high))
        elif a_high < b_low or b_high < a_low:
            return kind(symbol == "!=")
        elif a_low == a_high == b_low == b_high:
            return kind(symbol == "==")
        return self.pure(kind, "icmp", (a, b), f"icmp {predicate} {a.text}, {b.name}")

    icmp_signed = functools.partialmethod(compare, is_signed=True)
    icmp_unsigned = functools.partialmethod(compare, is_signed=False)

    def resize(self, x: Value, kind: Type, *, is_signed: bool) -> Value:
        """Truncates, or extends with the sign or with zeros."""
        if kind is x.type:
            return x
        name = "sext" if is_signed else "zext"
        if kind.width < x.type.width:
            name, is_signed = "trunc", True
        elif x.low >= 0 and x.type.width > 1:
            name = "zext nneg"
        text = f"{name} {x.text} to {kind.text}"
        return self.pure(kind, "resize", (x,), text, *_fitted(kind, *_bounds(x, is_signed)))

    sext = functools.partialmethod(resize, is_signed=True)
    zext = trunc = functools.partialmethod(resize, is_signed=False)
