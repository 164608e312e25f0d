"""Runs an `Epilogue` on vectors in registers, and stores them in a line of the result.

A line is the result's last two axes, pixels and channels, laid flat. A vector may start anywhere in
it and span several pixels, so each operand is read in a way that follows how it is broadcast.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.epilogue import Epilogue
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.tiles.streams import prefetch_ahead, streamed
from jdnn.pallas.llvm import intrinsics
from jdnn.pallas.loops import cdiv, lanes_at, unravel
from jdnn.typing import Index, Lanes, Ref, Result, Shape

Store = Callable[[Lanes, Array], None]


@dataclasses.dataclass(frozen=True)
class LineWriter:
    """Pass `arrays` to the kernel, let it return `lines`, and write each line through `store`."""

    cpu: Cpu
    epilogue: Epilogue
    operands: Sequence[Array]
    result: Result

    @property
    def lines(self) -> Result:
        *outer, pixels, channels = self.result.shape
        return Result((math.prod(outer), pixels * channels), self.result.dtype)

    @property
    def widest(self) -> int:
        """The most lanes that may be stored at once."""
        return self.cpu.vector_block(accumulator_type(self.result))

    @property
    def arrays(self) -> list[Array]:
        """The operands by line. Channels are repeated, so that a vector may start at any."""
        *_, pixels, channels = self.result.shape
        repeats = min(cdiv(self.widest, max(channels, 1)) + 1, pixels)
        tiled = [
            jnp.repeat(a, repeats, -2) if a.shape[-2] == 1 < a.shape[-1] else a
            for a in self.operands
        ]
        return [a.reshape(-1, a.shape[-2] * a.shape[-1]) for a in tiled]

    def store(self, refs: Sequence[Ref], out: Ref, line: Index) -> Store:
        """A function that finishes the sums for some lanes of this line, and stores them."""
        pairs = zip(refs, self.operands, strict=True)
        readers = [self._reader(ref, operand.shape, line) for ref, operand in pairs]

        def store(lanes: Lanes, sums: Array) -> None:
            prefetch_ahead(out.at[line], lanes)
            out[line, lanes] = self.epilogue.apply(sums, [r(lanes) for r in readers], out.dtype)

        return store

    def _reader(self, ref: Ref, shape: Shape, line: Index) -> Callable[[Lanes], Array]:
        row, channels = self._row(shape, line), self.result.shape[-1]

        def divided(start: Index) -> tuple[Array, Array]:
            return divmod(jnp.asarray(start).astype(jnp.uint32), channels)

        def per_channel(lanes: Lanes) -> Array:
            return ref[row, lanes_at(divided(lanes.start)[1], lanes.size)]

        def per_pixel(lanes: Lanes) -> Array:
            wide, parts = accumulator_type(ref, self.result), []
            size = self.cpu.lanes(wide)
            for skipped in range(0, lanes.size, size):
                pixel, channel = divided(lanes.start + skipped)
                near = intrinsics.load(ref.at[row], pixel, size).astype(wide)
                places = channel + lax.iota(jnp.uint32, min(size, lanes.size - skipped))
                parts.append(intrinsics.permute(near, places // channels))
            return jnp.concatenate(parts)

        if shape[-2:] == (1, 1):
            scalar = ref[row, 0]
            return lambda _: scalar
        if shape[-2:] == self.result.shape[-2:]:
            return lambda lanes: streamed(ref.at[row], lanes)
        return per_channel if shape[-2] == 1 else per_pixel

    def _row(self, shape: Shape, line: Index) -> Index:
        """The operand's line that is broadcast to this one."""
        own, whole = shape[:-2], self.result.shape[:-2]
        if own == whole:
            return line
        digits = zip(unravel(line, whole), own, pl.strides_from_shape(own), strict=True)
        return sum(digit * stride for digit, size, stride in digits if size > 1)
