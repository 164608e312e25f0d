"""LLVM's types, and its values: constants, and the names of what instructions compute."""

import functools
import struct
from collections.abc import Sequence


class Type:
    """A scalar or a vector type. Each exists once, so types compare by identity.

    Attributes:
      element: A vector's scalar type, or the scalar type itself.
      count: The number of lanes, which is 1 for a scalar.
      width: The bits of an integer element, and 0 for any other.
      low: The least integer element. Integers count as signed, except that `i1` is 0 or 1.
      high: The greatest.
    """

    def __init__(self, text: str, width: int = 0, element: "Type | None" = None, count: int = 1):
        self.text, self.width, self.count = text, width, count
        self.element, self.is_vector = element or self, element is not None
        self.low = -(1 << width - 1) if width > 1 else 0
        self.high = self.low + (1 << width) - 1

    def __call__(self, number: float) -> "Value":
        """The constant that has this number in every lane. An integer wraps around."""
        if self.width:
            return _integer_constant(self, int(number))
        return Value(self, self._splat(self._spell(number)))

    def of(self, numbers: Sequence[float]) -> "Value":
        """The constant vector that has a number for each lane."""
        lanes = f"<{', '.join(f'{self.element.text} {self._spell(n)}' for n in numbers)}>"
        if not self.width:
            return Value(self, lanes)
        wrapped = [self.wrap(int(number)) for number in numbers]
        return Value(self, lanes, 0, min(wrapped), max(wrapped))

    @property
    def zero(self) -> "Value":
        return self(0) if self.width else Value(self, "zeroinitializer")

    def wrap(self, number: int) -> int:
        return (number - self.low) % (1 << self.width) + self.low

    def _spell(self, number: float) -> str:
        """LLVM takes any float as the bits of a double, which must be exact in the type."""
        if self.width:
            return str(self.wrap(int(number)))
        if self.element is FLOAT:
            (number,) = struct.unpack("f", struct.pack("f", number))
        return f"0x{struct.pack('>d', number).hex()}"

    def _splat(self, lane: str) -> str:
        return f"splat ({self.element.text} {lane})" if self.is_vector else lane


class Value:
    """An operand of an instruction.

    Attributes:
      depth: How many loops and branches enclose its definition.
      low: For an integer, a bound that holds in every lane, whatever the data.
      high: Likewise.
      operation: The instruction or intrinsic that computed it, if that was a pure one.
      operands: Those of the operation.
    """

    __slots__ = ("depth", "high", "low", "name", "operands", "operation", "text", "type")

    def __init__(
        self, kind: Type, name: str, depth: int = 0, low: int | None = None, high: int | None = None
    ):
        self.type, self.name, self.text, self.depth = kind, name, f"{kind.text} {name}", depth
        self.low, self.high = kind.low if low is None else low, kind.high if high is None else high
        self.operation: str = ""
        self.operands: Sequence[Value] = ()

    @property
    def is_constant(self) -> bool:
        return self.name[0] not in "%@"

    @property
    def known(self) -> int | None:
        """The integer that is in every lane, if the bounds leave only one."""
        return self.low if self.low == self.high and self.type.width else None

    def repeated(self, lanes: int) -> "Value":
        """A constant scalar, in each lane of a vector."""
        kind = vector(self.type, lanes)
        return Value(kind, f"splat ({self.text})", 0, self.low, self.high)


@functools.lru_cache(maxsize=4096)
def _integer_constant(kind: Type, number: int) -> Value:
    number = kind.wrap(number)
    return Value(kind, kind._splat(str(number)), 0, number, number)


@functools.cache
def integer(width: int) -> Type:
    return Type(f"i{width}", width)


@functools.cache
def vector(element: Type, count: int) -> Type:
    return Type(f"<{count} x {element.text}>", element.width, element, count)


I1, I8, I32, I64 = map(integer, (1, 8, 32, 64))
HALF, BFLOAT, FLOAT, DOUBLE = map(Type, ("half", "bfloat", "float", "double"))
VOID, POINTER, GLOBAL_POINTER = map(Type, ("void", "ptr", "ptr addrspace(1)"))
