"""How a JAX value is held in LLVM: as a scalar, or as a few vectors of power-of-two lengths.

LLVM splits a power-of-two vector over registers, but takes any other apart into scalars wherever
it crosses a loop or a branch. So 150 lanes are held as parts of 128, 16 and 8, of which the last
two lanes are padding. Padding holds arbitrary numbers, and never reaches memory or a reduction.

An array of any rank is held flat, in row-major order. Half types are held as their bits.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np
from jax.experimental import pallas as pl
from numpy.typing import ArrayLike, NDArray

from jdnn.pallas.llvm import halves, ir
from jdnn.pallas.llvm.ir import I1, I32, shaped_like
from jdnn.pallas.llvm.target import Target

_FLOATS = {"float32": ir.FLOAT, "float64": ir.DOUBLE}

Positions = NDArray[np.integer]


class Aval(Protocol):
    """The type of a JAX array or ref."""

    shape: tuple[int, ...]
    dtype: np.dtype
    size: int


@dataclasses.dataclass
class Value:
    """The first `lanes` lanes of `parts`, laid end to end. A scalar or a pointer is one part."""

    parts: tuple[ir.Value, ...]
    lanes: int = 1

    @property
    def only(self) -> ir.Value:
        (part,) = self.parts
        return part


@dataclasses.dataclass
class Buffer(Value):
    """A ref's address. If the length of one `axis` is read at run time, that is a second part."""

    # Whether it is one of the kernel's arguments, which the kernel may only read.
    is_fixed: bool = False
    axis: int | None = None


def scalar(value: ir.Value) -> Value:
    return Value((value,))


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"jdnn's backend for Pallas does not support {what}")


@functools.cache
def element_type(dtype: np.dtype) -> ir.Type:
    if dtype.name in _FLOATS:
        return _FLOATS[dtype.name]
    if dtype.kind in "iu" or dtype in halves.WIDEN:
        return ir.integer(8 * dtype.itemsize)
    if dtype.kind == "b":
        return I1
    raise unsupported(f"the type {dtype}")


def each_part(emit: Callable[..., ir.Value], *operands: Value) -> Value:
    """Applies a lanewise operation to operands of one length."""
    return Value(tuple(map(emit, *[operand.parts for operand in operands])), operands[0].lanes)


@functools.cache
def _spans(lanes: int, vector_bytes: int) -> list[range]:
    tail = lanes % (vector_bytes // 4)
    whole = lanes - tail
    lengths = [1 << bit for bit in reversed(range(whole.bit_length())) if whole >> bit & 1]
    lengths += [pl.next_power_of_2(tail)] if tail else []
    return [range(sum(lengths[:k]), sum(lengths[: k + 1])) for k in range(len(lengths))]


@functools.lru_cache(maxsize=1024)
def _route(
    counts: tuple[int, ...], positions: tuple[int, ...]
) -> tuple[list[int], tuple[int, ...]]:
    """Which parts hold these lanes, and where the lanes are once those parts are equally long."""
    starts = np.cumsum([0, *counts])
    lanes = np.minimum(positions, starts[-1] - 1)
    owners = np.searchsorted(starts, lanes, side="right") - 1
    used, slots = np.unique(owners, return_inverse=True)
    width = max(counts[owner] for owner in used)
    return used.tolist(), tuple((slots * width + lanes - starts[owners]).tolist())


class Builder(ir.Instructions):
    """Writes a function whose instructions work on `Value`s, and moves their lanes."""

    def __init__(self, module: ir.Module, target: Target):
        super().__init__(module)
        self.target = target

    def spans(self, lanes: int) -> list[range]:
        """The lanes in each part, with padding. Types share them, so conversions move no lane."""
        return _spans(lanes, self.target.vector_bytes)

    def constant(self, numbers: ArrayLike, dtype: np.dtype) -> Value:
        element = element_type(dtype)
        if (
            isinstance(numbers, int)
            and element.low <= numbers <= element.high
            and dtype.kind == "i"
        ):
            return scalar(element(numbers))
        array = np.asarray(numbers, dtype)
        if dtype in halves.WIDEN:
            array = array.view(np.uint16)
        if not array.ndim:
            return scalar(element(array.item()))
        padded = array.ravel().tolist() + [0] * array.size
        parts = (
            ir.vector(element, len(span)).of(padded[span.start : span.stop])
            for span in self.spans(array.size)
        )
        return Value(tuple(parts), array.size)

    def splat(self, value: Value, lanes: int) -> Value:
        """Repeats the first lane."""
        first, lengths = value.parts[0], map(len, self.spans(lanes))
        if first.is_constant and not first.type.is_vector:
            return Value(tuple(map(first.repeated, lengths)), lanes)
        first = self.as_vector(first)
        return Value(tuple(self.shuffle_vector(first, first, (0,) * n) for n in lengths), lanes)

    def as_vector(self, part: ir.Value) -> ir.Value:
        if part.type.is_vector:
            return part
        return self.insert_element(ir.vector(part.type, 1).zero, part, I32(0))

    def take(self, parts: Sequence[ir.Value], positions: Iterable[int]) -> ir.Value:
        """One LLVM vector of these lanes of `parts`. A position past the end is the last lane."""
        used, lanes = _route(tuple(part.type.count for part in parts), tuple(positions))
        sources = [self.as_vector(parts[owner]) for owner in used]
        # A shuffle has two operands of one length, so the sources are joined into two.
        width = max(source.type.count for source in sources)
        sources = [
            self.shuffle_vector(s, s, tuple(range(s.type.count)) * (width // s.type.count))
            for s in sources
        ]
        while len(sources) > 2:
            sources += sources[-1:] * (len(sources) % 2)
            both = tuple(range(2 * sources[0].type.count))
            pairs = zip(sources[::2], sources[1::2], strict=True)
            sources = [self.shuffle_vector(low, high, both) for low, high in pairs]
        return self.shuffle_vector(sources[0], sources[-1], lanes)

    def shuffle(self, parts: Sequence[ir.Value], positions: Positions) -> Value:
        """These lanes of `parts`, as a value of the shape of `positions`."""
        lanes = positions.ravel().tolist()
        if not positions.ndim:
            return scalar(self.extract_element(self.take(parts, lanes), I32(0)))
        # Padding runs on from the last lane, which keeps a plain slice free.
        padded = [*lanes, *range(lanes[-1] + 1, lanes[-1] + 1 + len(lanes))]
        taken = (self.take(parts, padded[s.start : s.stop]) for s in self.spans(len(lanes)))
        return Value(tuple(taken), len(lanes))

    def scalars(self, value: Value) -> list[ir.Value]:
        """Each lane by itself."""
        return [self.shuffle(value.parts, np.array(lane)).only for lane in range(value.lanes)]

    def split(self, value: Value, lanes: int) -> list[ir.Value]:
        """Equal vectors that cover a value, for an instruction that takes so many lanes."""
        starts = range(0, value.lanes, lanes)
        return [self.take(value.parts, range(start, start + lanes)) for start in starts]

    def join(self, vectors: Sequence[ir.Value], lanes: int) -> Value:
        """The inverse of `split`."""
        if [vector.type.count for vector in vectors] == list(map(len, self.spans(lanes))):
            return Value(tuple(vectors), lanes)
        return self.shuffle(vectors, np.arange(lanes))

    def fill_padding(self, value: Value, number: float) -> Value:
        """The same value, with `number` in its padding."""
        span, last = self.spans(value.lanes)[-1], value.parts[-1]
        if span.stop == value.lanes:
            return value
        live = shaped_like(last, I1).of([lane < value.lanes for lane in span])
        return Value((*value.parts[:-1], self.select(live, last, last.type(number))), value.lanes)
