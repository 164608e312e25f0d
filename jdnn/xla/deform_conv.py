"""`forms.DEFORM_CONV` in XLA: samples one kernel position at a time, and multiplies it."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import DeformConvOptions
from jdnn.typing import Result
from jdnn.xla.gather import by_position, interpolate, live_rows
from jdnn.xla.gemm import gemm
from jdnn.xla.transpose import for_each, solve


def _deform_conv(
    name: str, options: DeformConvOptions, result: Result, *, rows: Array, **arrays: Array
) -> Array:
    like_filters, groups = arrays.get("filters", result), options.offset_groups
    positions, blocks, inputs, outputs = like_filters.shape
    rows = by_position(live_rows(rows, arrays), groups, positions)
    _, images, _, points, _ = rows.shape

    def forward(x: Array, weight: Array, filters: Array) -> Array:
        # One kernel position at a time, resampled for the gradient: no whole column buffer.
        @jax.checkpoint
        def add_position(total: Array, position: tuple[Array, ...]) -> tuple[Array, None]:
            rows, weight, filters = position
            columns = interpolate(x, rows, weight).reshape(images, points, blocks, inputs)
            if inputs == 1:
                return total + columns * filters[None, None, :, 0].astype(total.dtype), None
            part = gemm("npgi,gio->npgo", columns, filters, like_filters.dtype, options.precision)
            return total + part, None

        zeros = jnp.zeros_like(
            weight, accumulator_type(x, weight), shape=(images, points, blocks, outputs)
        )
        stacks = rows, by_position(weight, groups, positions), filters
        return lax.collapse(lax.scan(add_position, zeros, stacks)[0], 2)

    return solve(forward, name, result, **arrays)


KERNELS = for_each(_deform_conv, "out", "x", "weight", "filters")
