"""`forms.CONV_TRANSPOSE` in XLA: a GEMM, then an overlap-add."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jdnn.geometry.options import ConvOptions
from jdnn.geometry.polyphase import Axis
from jdnn.typing import Result
from jdnn.xla.gemm import gemm
from jdnn.xla.transpose import for_each, solve


def _overlap_add(columns: Array, at: int, axis: Axis) -> Array:
    """Merges the axes of pixels and taps, at `at` and after it, into one of output pixels.

    Taps that fit in one stride never collide, so they are laid down together by a reshape.
    """

    def pad(array: Array, where: int, low: int, high: int, interior: int = 0) -> Array:
        config = [(low, high, interior) if k == where else (0, 0, 0) for k in range(array.ndim)]
        return lax.pad(array, jnp.zeros((), array.dtype), config)

    together, slabs = (axis.stride - 1) // axis.dilation + 1, []
    for first in range(0, axis.taps, together):
        count = min(together, axis.taps - first)
        slab = lax.slice_in_dim(columns, first, first + count, axis=at + 1)
        spare = axis.stride - (count - 1) * axis.dilation - 1
        slab = lax.collapse(pad(slab, at + 1, 0, spare, axis.dilation - 1), at, at + 2)
        start = first * axis.dilation - axis.low
        slabs.append(pad(slab, at, start, axis.output - start - slab.shape[at]))
    return functools.reduce(jnp.add, slabs)


def _conv_transpose(
    name: str, options: ConvOptions, result: Result, *, initial: Array, **arrays: Array
) -> Array:
    """One matrix product gives each pixel's contribution through each tap, and these are added.

    Its transposes are slices and matrix products too, so no gradient is a dilated convolution.
    """
    axes, precision = options.axes, options.precision
    like_filters, rank, sums = arrays.get("filters", result), len(axes), initial.dtype
    _, groups, inputs, outputs = like_filters.shape
    kernel = [axis.taps for axis in axes]

    def forward(x: Array, filters: Array) -> Array:
        # Pixels share one axis: on a CPU, jaxlib 0.10.2 can crash summing an array of 7 axes.
        flat = lax.collapse(x, 1, -1)
        flat = flat.reshape(*flat.shape[:2], groups, inputs)
        if inputs == 1:
            columns = flat[:, :, None].astype(sums) * filters[None, None, :, :, 0].astype(sums)
        else:
            columns = gemm("npgc,kgco->npkgo", flat, filters, like_filters.dtype, precision)
        columns = columns.reshape(*x.shape[:-1], *kernel, groups * outputs)
        for k, axis in enumerate(axes):
            columns = _overlap_add(jnp.moveaxis(columns, 1 + rank, 2 + k), 1 + k, axis)
        return columns + jnp.expand_dims(initial, range(1 + rank))

    return solve(forward, name, result, **arrays)


KERNELS = for_each(_conv_transpose, "out", "x", "filters")
