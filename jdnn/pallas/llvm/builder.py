"""How a JAX value is held in LLVM: as a scalar, or as a few vectors of power-of-two lengths.

LLVM splits a power-of-two vector over registers, but takes any other apart into scalars wherever
it crosses a loop or a branch. So 150 lanes are held as parts of 128, 16 and 8, of which the last
two lanes are padding. Padding holds arbitrary numbers, and never reaches memory or a reduction.

An array of any rank is held flat, in row-major order. Half types are held as their bits.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from jax.experimental import pallas as pl
from llvmlite import ir
from numpy.typing import ArrayLike, NDArray

from jdnn.pallas.llvm import halves
from jdnn.pallas.llvm.target import Target

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
POINTER, VOID = ir.PointerType(), ir.VoidType()
_FLOATS = {"float32": ir.FloatType(), "float64": ir.DoubleType()}

Positions = NDArray[np.integer]


class BFloatType(ir.Type):
    """llvmlite has no bfloat16."""

    def _to_string(self) -> str:
        return "bfloat"


class Aval(Protocol):
    """The type of a JAX array or ref."""

    shape: tuple[int, ...]
    dtype: np.dtype
    size: int


@dataclasses.dataclass(frozen=True)
class Value:
    """The first `lanes` lanes of `parts`, laid end to end. A scalar or a pointer is one part."""

    parts: tuple[ir.Value, ...]
    lanes: int = 1

    @property
    def only(self) -> ir.Value:
        (part,) = self.parts
        return part


def scalar(value: ir.Value) -> Value:
    return Value((value,))


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"jdnn's backend for Pallas does not support {what}")


def element_type(dtype: np.dtype) -> ir.Type:
    if dtype.name in _FLOATS:
        return _FLOATS[dtype.name]
    if dtype.kind in "iu" or dtype.name in halves.WIDEN:
        return ir.IntType(8 * dtype.itemsize)
    if dtype.kind == "b":
        return I1
    raise unsupported(f"the type {dtype}")


def shaped_like(part: ir.Value, element: ir.Type) -> ir.Type:
    """The type with as many lanes as `part`, and another element."""
    is_vector = isinstance(part.type, ir.VectorType)
    return ir.VectorType(element, part.type.count) if is_vector else element


def each_part(emit: Callable[..., ir.Value], *operands: Value) -> Value:
    """Applies a lanewise operation to operands of one length."""
    parts = zip(*(operand.parts for operand in operands), strict=True)
    return Value(tuple(emit(*same) for same in parts), operands[0].lanes)


class Builder(ir.IRBuilder):
    """An IR builder that also builds `Value`s, and moves their lanes."""

    def __init__(self, block: ir.Block, target: Target):
        super().__init__(block)
        self.target = target

    def call_named(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        """Calls a function by its exact name, and declares it if need be."""
        signature = ir.FunctionType(result, [arg.type for arg in args])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, args)

    def intrinsic(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        """Calls an overloaded `llvm.name`. LLVM's parser corrects the suffix that names types."""
        types = re.sub(r"\W", "", "_".join(map(str, (result, *(arg.type for arg in args)))))
        return self.call_named(f"llvm.{name}.of_{types}", result, *args)

    def freeze(self, part: ir.Value) -> ir.Value:
        """Turns poison into some fixed number, so that a later clamp of it holds."""
        instruction = ir.Instruction(self.block, part.type, "freeze", [part])
        self._insert(instruction)
        return instruction

    def opaque(self, word: ir.Value) -> ir.Value:
        """The same integer in a CPU's register, with all that LLVM knows of its bits forgotten."""
        nothing = ir.InlineAsm(ir.FunctionType(word.type, [word.type]), "", "=r,0")
        return self.call(nothing, [word], attrs=("nounwind", "readnone"))

    def spans(self, lanes: int) -> list[range]:
        """The lanes in each part, with padding. Types share them, so conversions move no lane."""
        tail = lanes % (self.target.vector_bytes // 4)
        whole = lanes - tail
        lengths = [1 << bit for bit in reversed(range(whole.bit_length())) if whole >> bit & 1]
        lengths += [pl.next_power_of_2(tail)] if tail else []
        return [range(sum(lengths[:k]), sum(lengths[: k + 1])) for k in range(len(lengths))]

    def constant(self, numbers: ArrayLike, dtype: np.dtype) -> Value:
        array, element = np.asarray(numbers, dtype), element_type(dtype)
        if dtype.name in halves.WIDEN:
            array = array.view(np.uint16)
        if not array.ndim:
            return scalar(element(array.item()))
        padded = array.ravel().tolist() + [0] * array.size
        parts = (
            ir.VectorType(element, len(span))(padded[span.start : span.stop])
            for span in self.spans(array.size)
        )
        return Value(tuple(parts), array.size)

    def splat(self, value: Value, lanes: int) -> Value:
        """Repeats the first lane."""
        first = self.as_vector(value.parts[0])
        parts = (
            self.shuffle_vector(first, first, ir.VectorType(I32, len(span))(None))
            for span in self.spans(lanes)
        )
        return Value(tuple(parts), lanes)

    def as_vector(self, part: ir.Value) -> ir.Value:
        if isinstance(part.type, ir.VectorType):
            return part
        return self.insert_element(ir.VectorType(part.type, 1)(None), part, I32(0))

    def take(self, parts: Sequence[ir.Value], positions: Positions) -> ir.Value:
        """One LLVM vector of these lanes of `parts`. A position past the end is the last lane."""
        starts = np.cumsum([0, *(getattr(part.type, "count", 1) for part in parts)])
        positions = np.minimum(positions, starts[-1] - 1)
        owners = np.searchsorted(starts, positions, side="right") - 1
        used, slots = np.unique(owners, return_inverse=True)
        sources = [self.as_vector(parts[owner]) for owner in used]
        # A shuffle has two operands of one length, so the sources are joined into two.
        width = max(source.type.count for source in sources)
        sources = [self._shuffle(s, s, np.arange(width) % s.type.count) for s in sources]
        while len(sources) > 2:
            sources += sources[-1:] * (len(sources) % 2)
            both = np.arange(2 * sources[0].type.count)
            pairs = zip(sources[::2], sources[1::2], strict=True)
            sources = [self._shuffle(low, high, both) for low, high in pairs]
        return self._shuffle(sources[0], sources[-1], slots * width + positions - starts[owners])

    def _shuffle(self, low: ir.Value, high: ir.Value, positions: Positions) -> ir.Value:
        if np.array_equal(positions, np.arange(low.type.count)):
            return low
        return self.shuffle_vector(
            low, high, ir.VectorType(I32, len(positions))(positions.tolist())
        )

    def shuffle(self, parts: Sequence[ir.Value], positions: Positions) -> Value:
        """These lanes of `parts`, as a value of the shape of `positions`."""
        if not positions.ndim:
            return scalar(self.extract_element(self.take(parts, positions.reshape(1)), I32(0)))
        # Padding runs on from the last lane, which keeps a plain slice free.
        padded = np.r_[positions.ravel(), positions.flat[-1] + 1 + np.arange(positions.size)]
        spans = self.spans(positions.size)
        return Value(tuple(self.take(parts, padded[span]) for span in spans), positions.size)

    def scalars(self, value: Value) -> list[ir.Value]:
        """Each lane by itself."""
        return [self.shuffle(value.parts, np.array(lane)).only for lane in range(value.lanes)]

    def split(self, value: Value, lanes: int) -> list[ir.Value]:
        """Equal vectors that cover a value, for an instruction that takes so many lanes."""
        starts = range(0, value.lanes, lanes)
        return [self.take(value.parts, start + np.arange(lanes)) for start in starts]

    def join(self, vectors: Sequence[ir.Value], lanes: int) -> Value:
        """The inverse of `split`."""
        return self.shuffle(vectors, np.arange(lanes))

    def fill_padding(self, value: Value, number: float) -> Value:
        """The same value, with `number` in its padding."""
        span, last = self.spans(value.lanes)[-1], value.parts[-1]
        if span.stop == value.lanes:
            return value
        live = shaped_like(last, I1)([lane < value.lanes for lane in span])
        return Value((*value.parts[:-1], self.select(live, last, last.type(number))), value.lanes)
