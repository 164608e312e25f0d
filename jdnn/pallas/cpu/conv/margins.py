"""Padding other than zeros, on every schedule and with no padded copy of a map.

A plain convolution reads its source as a `Padded`, and so has no padding of its own. A transposed
one adds its margins to the pixels that they stand for, which are all near an edge. So the map is
computed as with zeros, and then its edges again, from a problem that has its middle cut out.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array, lax

from jdnn.geometry.convolution import Convolution, to_blocks
from jdnn.geometry.margins import repeated_pixel
from jdnn.pallas.cpu.conv.output import Output
from jdnn.pallas.cpu.tiles.padded import Padded, margin_place
from jdnn.pallas.loops import cdiv, fold
from jdnn.typing import Index, Result

# `(conv, source, filters, output)`, for a convolution whose padding is zeros.
Convolve = Callable[[Convolution, Array, Array, Output], Array]

# Edges and their sources take about twice their own size. So if they are this share of the padded
# map, computing that whole takes no more memory, and less time.
_LARGEST_EDGES = 0.5


def with_margins(conv: Convolution, source: Array) -> tuple[Convolution, Array]:
    """A plain convolution as one with zeros or no padding, and the source that this reads."""
    if conv.padding_mode == "zeros":
        return conv, source
    padded = Padded(source, conv.padding_mode, conv.in_3d.source, conv.in_3d.margins)
    return conv.unpadded, cast(Array, padded)


def convolve(
    with_zeros: Convolve, conv: Convolution, source: Array, filters: Array, output: Output
) -> Array:
    """Computes a convolution whose padding is not zeros, by a function that takes only zeros."""
    if not conv.transposed:
        return with_zeros(*with_margins(conv, source), filters, output)
    cuts = [_Cut.along(conv, axis) for axis, pair in enumerate(conv.margins) if any(pair)]
    edges = sum(math.prod(cut.conv.unpadded.target) for cut in cuts)
    if edges >= _LARGEST_EDGES * math.prod(conv.unpadded.target):
        return _fold_whole(with_zeros, conv, source, filters, output)
    y = with_zeros(dataclasses.replace(conv, padding_mode="zeros"), source, filters, output)
    y = y.reshape(output.result.shape)
    for cut in cuts:
        ends = _fold_whole(with_zeros, cut.conv, cut.source(source), filters, cut.output(output))
        y = cut.copy_edges(ends, y)
    return y


def _fold_whole(
    with_zeros: Convolve, conv: Convolution, source: Array, filters: Array, output: Output
) -> Array:
    """Computes the map with its margins, and adds those in before the bias and the epilogue."""
    (images, blocks, *_, block), bias = output.result.shape, output.bias
    padded = Result((images, blocks, *conv.unpadded.target, block), bias.dtype)
    sums = with_zeros(conv.unpadded, source, filters, Output(padded, jnp.zeros_like(bias)))
    sums = sums.reshape(padded.shape)
    for index in range(len(conv.axes)):
        sums = _add_margins(conv, index, sums)
    inside = (slice(axis.low, axis.low + axis.output) for axis in conv.axes)
    sums = sums[:, :, *inside]
    sums += to_blocks(jnp.broadcast_to(bias, (images, *conv.target, len(bias))), sums.shape)
    return output.epilogue.apply(sums, output.operands, output.result.dtype)


def _add_margins(conv: Convolution, index: int, sums: Array) -> Array:
    """Along one axis, in place: adds each line of a margin to the line that it stands for."""
    (low, high), size, axis = conv.margins[index], conv.target[index], 2 + index

    def add_line(k: Index, sums: Array) -> Array:
        place = margin_place(k, low, size)
        home = low + repeated_pixel(conv.padding_mode, place - low, size)
        line, margin = (lax.dynamic_slice_in_dim(sums, at, 1, axis) for at in (home, place))
        return lax.dynamic_update_slice_in_dim(sums, line + margin, home, axis)

    return fold(low + high, add_line, sums)


class _Cut(NamedTuple):
    """A transposed convolution without some strides in the middle of one axis.

    Attributes:
      conv: What is left. It has the same first and last `edge` target pixels on that axis.
      axis: That axis, as arrays count it.
      kept: The source pixels before the cut.
    """

    conv: Convolution
    axis: int
    edge: int
    kept: int

    @classmethod
    def along(cls, conv: Convolution, index: int) -> "_Cut":
        """Cuts out the source pixels that reach neither a margin, nor what one stands for."""
        axis, edge = conv.axes[index], max(conv.margins[index]) + 1
        reach = max(axis.extent, axis.stride)
        first = cdiv(edge + axis.low, axis.stride)
        stop = min(cdiv(axis.output - edge + axis.low - reach + 1, axis.stride), axis.input)
        steps = max(stop - first, 0)
        left = axis._replace(input=axis.input - steps, output=axis.output - steps * axis.stride)
        axes = *conv.axes[:index], left, *conv.axes[index + 1 :]
        return cls(dataclasses.replace(conv, axes=axes), 2 + index, edge, first)

    def source(self, source: Array) -> Array:
        return self._ends(source, self.kept, self.conv.source[self.axis - 2])

    def output(self, output: Output) -> Output:
        images, blocks, *_, block = output.result.shape
        result = Result((images, blocks, *self.conv.target, block), output.result.dtype)
        operands = [
            a if a.shape[self.axis] == 1 else self._ends(a, self.edge, result.shape[self.axis])
            for a in output.operands
        ]
        return dataclasses.replace(output, result=result, operands=operands)

    def copy_edges(self, ends: Array, y: Array) -> Array:
        """In a loop XLA updates a kernel's result in place. Outside one, it copies that first."""

        def copy_edge(side: Index, y: Array) -> Array:
            old, new = (side * (a.shape[self.axis] - self.edge) for a in (ends, y))
            edge = lax.dynamic_slice_in_dim(ends, old, self.edge, self.axis)
            return lax.dynamic_update_slice_in_dim(y, edge, new, self.axis)

        return fold(2, copy_edge, y)

    def _ends(self, array: Array, head: int, total: int) -> Array:
        """The first `head` pixels, and so many of the last as make `total`."""
        size = array.shape[self.axis]
        spans = (0, head), (size - (total - head), size)
        return jnp.concatenate(
            [lax.slice_in_dim(array, *s, axis=self.axis) for s in spans], self.axis
        )
