"""Sizes that a kernel reads when it runs, so that one compiled kernel serves them all."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jdnn.pallas.llvm import ir
from jdnn.pallas.llvm.builder import Buffer, Builder
from jdnn.pallas.llvm.ir import I32, I64
from jdnn.typing import Ref, Shape, Shaped


@dataclasses.dataclass(frozen=True)
class Resizable:
    """A kernel whose code depends neither on its grid nor on the length of one axis of some refs.

    It takes `sizes` as a first argument, which the backend reads and the kernel does not see.
    Such an axis can be indexed, but not sliced, loaded whole or reshaped.
    """

    kernel: Callable[..., None]
    # For each of the kernel's refs, the axis that varies, if any.
    axes: tuple[int | None, ...]

    def __call__(self, sizes: Ref, *refs: Ref) -> None:
        self.kernel(*refs)

    def sizes(self, grid: Shape, likes: Sequence[Shaped]) -> np.ndarray:
        pairs = zip(likes, self.axes, strict=True)
        return np.array(
            [*grid, *(like.shape[axis] for like, axis in pairs if axis is not None)], np.int32
        )


class Sizes(NamedTuple):
    """A kernel's grid and buffers in one function of its module. Lengths are i64."""

    grid: list[ir.Value]
    buffers: list[Buffer]

    @classmethod
    def read(
        cls,
        builder: Builder,
        kernel: Callable[..., None],
        grid: Shape,
        arguments: Sequence[ir.Value],
        results: Sequence[ir.Value],
    ) -> "Sizes":
        """The last two are the buffers' addresses. Only a `Resizable`'s sizes are not constants."""
        buffers = [Buffer((address,), is_fixed=True) for address in arguments]
        buffers += [Buffer((address,)) for address in results]
        if not isinstance(kernel, Resizable):
            return cls(list(map(I64, grid)), buffers)

        def size(number: int) -> ir.Value:
            loaded = builder.load(builder.gep(arguments[0], I64(number), I32), I32, 4)
            loaded.low = 1
            return builder.zext(loaded, I64)

        varying = [(n, axis) for n, axis in enumerate(kernel.axes, 1) if axis is not None]
        for number, (n, axis) in enumerate(varying, len(grid)):
            parts = buffers[n].only, size(number)
            buffers[n] = dataclasses.replace(buffers[n], parts=parts, axis=axis)
        return cls(list(map(size, range(len(grid)))), buffers)

    def points(self, builder: Builder) -> ir.Value:
        return functools.reduce(builder.mul, self.grid, I64(1))


def bytes_of(builder: Builder, buffer: Buffer, like: Shaped) -> ir.Value:
    size = math.prod(like.shape) * like.dtype.itemsize
    if buffer.axis is None:
        return I64(size)
    return builder.mul(buffer.parts[1], I64(size // like.shape[buffer.axis]))
