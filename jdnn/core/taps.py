"""Forms that sample through taps: rows of a flattened image, each with a weight.

    sample[n, p, k, c] = sum_t weight[n, t, (p, g, k)] * x[n, rows[n, t, (p, g, k)], c]

for point p, position k and a channel c in group g. A tap of weight 0 adds exactly 0, even from
a NaN. `rows` is unsigned, and a tap outside the map has a row past the last and a constant
weight: 0, or NaN to make its sample NaN.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdnn.core.form import Form, solve
from jdnn.core.product import product
from jdnn.dtypes import sum_type
from jdnn.pallas.cpu import deform as cpu_deform
from jdnn.pallas.cpu import gather as cpu_gather
from jdnn.pallas.gpu import deform as gpu_deform
from jdnn.pallas.gpu import taps as gpu_taps
from jdnn.pallas.taps import OUTSIDE, Rule, through_listed_taps


def _live_rows(rows: Array, arrays: dict[str, Array]) -> Array:
    if "weight" not in arrays:
        return rows
    return jnp.where(arrays["weight"] == 0, OUTSIDE, rows)


def _interpolate(x: Array, rows: Array, weight: Array) -> Array:
    """One sample for every point: [N, S, C] and [N, T, P, G] to [N, P, C]."""

    def one_group(image: Array, rows: Array) -> Array:
        return image.at[rows].get(mode="fill", fill_value=0)

    grouped = x.reshape(*x.shape[:2], rows.shape[-1], -1)
    read = jax.vmap(jax.vmap(one_group, in_axes=(1, 1), out_axes=1))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_tap(total: Array, tap: tuple[Array, Array]) -> tuple[Array, None]:
        return total + read(grouped, tap[0]).astype(weight.dtype) * tap[1][..., None], None

    def add_taps(unroll: bool) -> Array:
        zeros = jnp.zeros_like(
            weight, shape=(weight.shape[0], *weight.shape[2:], grouped.shape[-1])
        )
        return lax.scan(
            add_tap, zeros, (rows.swapaxes(0, 1), weight.swapaxes(0, 1)), unroll=unroll
        )[0]

    # A GPU fuses unrolled taps into one pass. A CPU would hold a buffer for each.
    total = lax.platform_dependent(cpu=lambda: add_taps(False), default=lambda: add_taps(True))
    return lax.collapse(total, 2)


def _by_position(taps: Array, groups: int, positions: int) -> Array:
    """[N, T, (P, G, K)] to [K, N, T, P, G]."""
    points = taps.shape[2] // (groups * positions)
    return jnp.moveaxis(taps.reshape(*taps.shape[:2], points, groups, positions), -1, 0)


def _gather_listed(
    wanted: dict[str, Any], groups: int, positions: int, *, rows: Array, **arrays: Array
) -> dict[str, Array]:
    rows = _by_position(_live_rows(rows, arrays), groups, positions)

    def forward(x: Array, weight: Array) -> Array:
        @jax.checkpoint
        def add_position(total: Array, position: tuple[Array, Array]) -> tuple[Array, None]:
            return total + _interpolate(x, *position), None

        zeros = jnp.zeros_like(weight, shape=(rows.shape[1], rows.shape[3], x.shape[-1]))
        return lax.scan(add_position, zeros, (rows, _by_position(weight, groups, positions)))[0]

    return {name: solve(forward, name, like, **arrays) for name, like in wanted.items()}


def _gather_xla(
    missing: str, result: Any, *, rule: Rule, motions: list[Array], **arrays: Array
) -> Array:
    return through_listed_taps(_gather_listed, {missing: result}, rule, motions, arrays)[missing]


def _deform_xla(
    missing: str, result: Any, *, rows: Array, groups: int, precision: Any, **arrays: Array
) -> Array:
    like_filters = arrays.get("filters", result)
    positions, blocks, inputs, outputs = like_filters.shape
    rows = _by_position(_live_rows(rows, arrays), groups, positions)
    _, images, _, points, _ = rows.shape

    def forward(x: Array, weight: Array, filters: Array) -> Array:
        # One kernel position at a time, resampled for the gradient: no whole column buffer.
        @jax.checkpoint
        def add_position(total: Array, position: tuple[Array, ...]) -> tuple[Array, None]:
            rows, weight, filters = position
            columns = _interpolate(x, rows, weight).reshape(images, points, blocks, inputs)
            if inputs == 1:
                return total + columns * filters[None, None, :, 0].astype(total.dtype), None
            part = product("npgi,gio->npgo", columns, filters, like_filters.dtype, precision)
            return total + part, None

        zeros = jnp.zeros_like(weight, sum_type(x, weight), shape=(images, points, blocks, outputs))
        stacks = rows, _by_position(weight, groups, positions), filters
        return lax.collapse(lax.scan(add_position, zeros, stacks)[0], 2)

    return solve(forward, missing, result, **arrays)


# out[n, p, c] = sum_k sample[n, p, k, c]. The option `rule` gives the taps, from `coordinates`
# [N, P, G, K, axes] and `scale` [N, P, G, K]; listed, they would be several times that size.
GATHER = Form(
    "weighted gather",
    factors={"x": "n", "scale": "np", "out": "np"},
    plan={"coordinates": "np"},
    xla=_gather_xla,
    cpu=cpu_gather.KERNELS,
    gpu=gpu_taps.KERNELS,
    shared=("x", "scale", "coordinates"),
)

# out[n, p, (h, o)] = sum_{k, i} sample[n, p, k, (h, i)] * filters[k, h, i, o], with listed taps in
# as many groups as the option `groups` says.
DEFORM = Form(
    "deformable convolution",
    factors={"x": "n", "weight": "n.p", "filters": "", "out": "np"},
    plan={"rows": "n.p"},
    xla=_deform_xla,
    cpu=cpu_deform.KERNELS,
    gpu=gpu_deform.KERNELS,
    shared=("x", "weight"),
)
