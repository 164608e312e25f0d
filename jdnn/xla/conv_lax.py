"""A convolution for XLA on a GPU or TPU: one of `lax`'s, which on a GPU is a call of cuDNN.

Both gradients are transposes of the strided convolution, which XLA knows as cuDNN's two backward
passes. `lax.conv_transpose` would take its filters' gradient through a dilated input, which in 3-D
is far slower. `xla.conv` describes the arrays.
"""

from collections.abc import Sequence

import jax
from jax import Array, lax

from jdnn.geometry.polyphase import Axis
from jdnn.typing import Result


def _padding(axis: Axis) -> tuple[int, int]:
    """cuDNN pads both ends alike. Pixels past the last window are free to help with that."""
    return axis.low, min(max(axis.low, axis.high), axis.high + axis.stride - 1)


def convolve(
    fine: Array, filters: Array, axes: Sequence[Axis], precision: lax.PrecisionLike
) -> Array:
    """The convolution, summed in at least float32 and rounded to the filters' type."""
    (_, groups, _, inputs), spatial = filters.shape, "DHW"[-len(axes) :]
    return lax.conv_general_dilated(
        fine.astype(filters.dtype),
        filters.reshape(*(axis.taps for axis in axes), -1, inputs),
        window_strides=[axis.stride for axis in axes],
        padding=list(map(_padding, axes)),
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=(f"N{spatial}C", f"{spatial}OI", f"N{spatial}C"),
        feature_group_count=groups,
        precision=precision,
    )


def convolve_transposed(
    coarse: Array, filters: Array, axes: Sequence[Axis], precision: lax.PrecisionLike
) -> Array:
    """The transposed convolution, likewise."""
    _, groups, _, outputs = filters.shape
    fine = Result((coarse.shape[0], *(a.output for a in axes), groups * outputs), filters.dtype)
    transpose = jax.linear_transpose(lambda fine: convolve(fine, filters, axes, precision), fine)
    return transpose(coarse.astype(filters.dtype))[0]


def correlate(
    coarse: Array, fine: Array, like: Result, axes: Sequence[Axis], precision: lax.PrecisionLike
) -> Array:
    """The gradient of filters of the shape and type `like`."""
    transpose = jax.linear_transpose(lambda filters: convolve(fine, filters, axes, precision), like)
    return transpose(coarse.astype(like.dtype))[0]
