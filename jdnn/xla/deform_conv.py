"""`forms.DEFORM_CONV` in XLA: samples one kernel position at a time, and multiplies it."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.deformation import Operand, with_listed_taps
from jdnn.geometry.options import DeformConvOptions
from jdnn.typing import Arrays, Result, Results
from jdnn.xla.gather import by_position, interpolate, live_rows
from jdnn.xla.gemm import gemm
from jdnn.xla.transpose import for_each, solve


def _from_taps(
    options: DeformConvOptions, wanted: Results, *, rows: Array, **arrays: Array
) -> Arrays:
    ((name, result),), groups = wanted.items(), options.deformation.offset_groups
    positions, blocks, inputs, outputs = arrays.get("filters", result).shape
    operands = arrays["filters" if name == "x" else "x"].dtype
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
            part = gemm("npgi,gio->npgo", columns, filters, operands, options.precision)
            return total + part, None

        zeros = jnp.zeros_like(
            weight, accumulator_type(x, weight), shape=(images, points, blocks, outputs)
        )
        stacks = rows, by_position(weight, groups, positions), filters
        return lax.collapse(lax.scan(add_position, zeros, stacks)[0], 2)

    return {name: solve(forward, name, result, **arrays)}


def _deform_conv(
    name: str, options: DeformConvOptions, result: Result, **operands: Operand
) -> Array:
    compute, static = (
        functools.partial(_from_taps, options),
        (options.deformation, options.epilogue),
    )
    return with_listed_taps(compute, *static, {name: result}, operands)[name]


KERNELS = for_each(_deform_conv, "out", "x", "scale", "coordinates", "filters")
