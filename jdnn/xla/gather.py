"""`forms.GATHER` in XLA: the rule lists all taps, and a gather reads each.

A CPU loops over the taps, or it would hold a buffer for each. The others take `gather_fused`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import GatherOptions
from jdnn.geometry.taps import OUTSIDE, through_listed_taps
from jdnn.typing import Arrays, Kernels, Result, Results
from jdnn.xla.gather_fused import FusedSamples
from jdnn.xla.transpose import for_each, solve


def live_rows(rows: Array, arrays: Arrays) -> Array:
    """Moves taps of weight 0 outside, so that they add 0 even from a NaN."""
    if "weight" not in arrays:
        return rows
    return jnp.where(arrays["weight"] == 0, OUTSIDE, rows)


def interpolate(x: Array, rows: Array, weight: Array) -> Array:
    """One sample for every point: [N, S, C] and [N, T, P, G] to [N, P, C]."""

    def one_group(image: Array, rows: Array) -> Array:
        return image.at[rows].get(mode="fill", fill_value=0)

    grouped = x.reshape(*x.shape[:2], rows.shape[-1], -1)
    read = jax.vmap(jax.vmap(one_group, in_axes=(1, 1), out_axes=1))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_tap(total: Array, tap: tuple[Array, Array]) -> tuple[Array, None]:
        return total + read(grouped, tap[0]).astype(weight.dtype) * tap[1][..., None], None

    zeros = jnp.zeros_like(weight, shape=(weight.shape[0], *weight.shape[2:], grouped.shape[-1]))
    total, _ = lax.scan(add_tap, zeros, (rows.swapaxes(0, 1), weight.swapaxes(0, 1)))
    return lax.collapse(total, 2)


def by_position(taps: Array, groups: int, positions: int) -> Array:
    """[N, T, (P, G, K)] to [K, N, T, P, G]."""
    points = taps.shape[2] // (groups * positions)
    return jnp.moveaxis(taps.reshape(*taps.shape[:2], points, groups, positions), -1, 0)


def _in_loops(
    wanted: Results, groups: int, positions: int, *, rows: Array, **arrays: Array
) -> Arrays:
    rows = by_position(live_rows(rows, arrays), groups, positions)

    def forward(x: Array, weight: Array) -> Array:
        @jax.checkpoint
        def add_position(total: Array, position: tuple[Array, Array]) -> tuple[Array, None]:
            return total + interpolate(x, *position), None

        zeros = jnp.zeros_like(weight, shape=(rows.shape[1], rows.shape[3], x.shape[-1]))
        return lax.scan(add_position, zeros, (rows, by_position(weight, groups, positions)))[0]

    return {name: solve(forward, name, like, **arrays) for name, like in wanted.items()}


def _fused(wanted: Results, groups: int, positions: int, *, rows: Array, **arrays: Array) -> Arrays:
    ((name, result),) = wanted.items()
    samples = FusedSamples.listed(rows, arrays.get("weight"), groups, positions)
    if name == "out":
        return {name: lax.collapse(samples.interpolate(arrays["x"]).sum(3), 2)}
    out = arrays["out"].astype(accumulator_type(result))
    cotangent = out.reshape(*out.shape[:2], groups, 1, out.shape[2] // groups)
    if name == "x":
        return {name: samples.scatter(jnp.zeros_like(out, shape=result.shape), cotangent)}
    return {name: lax.collapse(samples.dots(arrays["x"], cotangent), 2)}


def _gather(
    from_taps: Callable[..., Arrays],
    name: str,
    options: GatherOptions,
    result: Result,
    *,
    coordinate_tangents: list[Array],
    **arrays: Array,
) -> Array:
    wanted = {name: result}
    return through_listed_taps(from_taps, wanted, options.rule, coordinate_tangents, arrays)[name]


def _kernels(from_taps: Callable[..., Arrays]) -> Kernels:
    return for_each(functools.partial(_gather, from_taps), "out", "x", "scale", "coordinates")


KERNELS, ACCELERATOR_KERNELS = _kernels(_in_loops), _kernels(_fused)
