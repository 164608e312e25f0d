"""`forms.DEFORM_CONV` in XLA: samples some kernel positions into columns, and multiplies them.

The columns of all positions would be many times the size of x. So a CPU loops over single
positions, and a GPU or TPU takes a few slabs of them.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.deformation import Operand, with_listed_taps
from jdnn.geometry.gemm import gemm
from jdnn.geometry.options import DeformConvOptions
from jdnn.typing import FUSED, Arrays, Kernels, Result, Results
from jdnn.xla.deform_conv_slabs import by_slab
from jdnn.xla.gather import by_position, interpolate, live_rows
from jdnn.xla.transpose import for_each, solve


def _by_position(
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


def _several(
    from_taps: Callable[..., Arrays],
    options: DeformConvOptions,
    wanted: Results,
    **operands: Operand,
) -> Arrays:
    compute = functools.partial(from_taps, options)
    return with_listed_taps(compute, options.deformation, options.epilogue, wanted, operands)


def _kernels(from_taps: Callable[..., Arrays], *names: str) -> Kernels:
    def one(name: str, options: DeformConvOptions, result: Result, **operands: Operand) -> Array:
        return _several(from_taps, options, {name: result}, **operands)[name]

    return for_each(one, *names)


KERNELS = _kernels(_by_position, "out", "x", "scale", "coordinates", "filters")
ACCELERATOR_KERNELS: Kernels = {
    **_kernels(by_slab, "out", "filters"),
    FUSED: functools.partial(_several, by_slab),
}
