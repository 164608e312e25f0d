"""Sampling at the positions in a grid."""

import math
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from jdnn import checks
from jdnn.core.contract import contract
from jdnn.core.form import Implementation
from jdnn.core.taps import GATHER
from jdnn.dtypes import sum_type
from jdnn.layouts import Layout
from jdnn.ops.axes import channels_last, in_layout
from jdnn.ops.cubic import cubic_far, cubic_near
from jdnn.ops.operator import Tensor, operator
from jdnn.ops.sampling import FAR_OUTSIDE, any_nan, combine, linear_taps
from jdnn.pallas.taps import Tap, Taps

_CUBIC_A = -0.75


@operator("x", "grid")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    method: Literal["nearest", "linear", "cubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
    layout: Layout = "channels_last",
    implementation: Implementation = None,
) -> Array:
    """Interpolates x at each point of a grid, as `torch.nn.functional.grid_sample`.

    On an axis of n pixels, the grid value v stands for the position

        p = (v + 1)·(n - 1)/2 with align_corners, and ((v + 1)·n - 1)/2 without.

    Gradients reach x and the grid. Sums are at least float32.

    Args:
      x: `[N, H, W, C]` or `[N, D, H, W, C]`.
      grid: `[N, OH, OW, 2]` of (x, y) or `[N, OD, OH, OW, 3]` of (x, y, z), in either layout.
        A NaN makes that point's outputs NaN.
      method: "nearest" (halves go to even), "linear", or in 2-D "cubic".
      padding_mode: What lies outside x: "zeros", its "border", or its "reflection". An infinite
        position has no reflection, and gives 0.
      align_corners: Whether -1 and 1 are the centres of the end pixels, not their outer edges.
      layout: "channels_last", or "channels_first" for PyTorch's tensors.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[N, OH, OW, C]` or `[N, OD, OH, OW, C]`, of x's type.

    Example:
      >>> x, centre = jnp.arange(4.0).reshape(1, 2, 2, 1), jnp.zeros((1, 1, 1, 2))
      >>> jdnn.grid_sample(x, centre).ravel().tolist()
      [1.5]
    """
    checks.choice("method", method, ("nearest", "linear", "cubic"))
    checks.choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    checks.flag("align_corners", align_corners)
    maps = channels_last("x", checks.real("x", x), layout, (2, 3))
    (images, *sizes, channels), rank, grid = maps.shape, x.ndim - 2, checks.real("grid", grid)
    if method == "cubic" and rank == 3:
        raise ValueError('method is "cubic", but must be "nearest" or "linear" when x is 3-D')
    fits = grid.ndim == x.ndim and (grid.shape[0], grid.shape[-1]) == (images, rank)
    checks.shape("grid", grid, fits, f"have batch {images}, {rank} spatial axes, and {rank} last")
    checks.map_size("x", sizes)
    points = math.prod(grid.shape[1:-1])
    checks.count("the number of points in grid", points)

    def rule(values: list[Array], scale: Array, _: Array) -> Taps:
        axes = [
            _taps(value, size, method, padding_mode, align_corners)
            for value, size in zip(reversed(values), sizes, strict=True)
        ]
        return combine(axes, sizes, scale, any_nan(values))

    grid = lax.stop_gradient(grid) if method == "nearest" else grid
    samples = images, points, 1, 1
    arrays = {
        "x": lax.collapse(maps, 1, -1),
        "coordinates": grid.astype(sum_type(x, grid)).reshape(*samples, rank),
        "scale": jnp.ones(samples, sum_type(x)),
    }
    y = contract(GATHER, (images, points, channels), maps.dtype, implementation, arrays, rule=rule)
    return in_layout(y.reshape(*grid.shape[:-1], channels), layout)


def _taps(value: Array, size: int, method: str, mode: str, aligned: bool) -> list[Tap]:
    """Nearest and linear pad the position. Cubic pads each of its four pixels instead."""
    position = (value + 1) / 2 * (size - 1) if aligned else ((value + 1) * size - 1) / 2
    usable = jnp.isfinite(position) if mode == "reflection" else ~jnp.isnan(position)
    position = jnp.where(usable, position, 0)
    origin, span = (0.0, size - 1) if aligned else (-0.5, size)

    def pad(p: Array) -> Array:
        if mode == "reflection":
            turn = jnp.where(p < origin, origin - p, p - origin) % max(2 * span, 1)
            p = origin + jnp.where(turn < span, turn, 2 * span - turn)
        if mode != "zeros":
            p = jnp.where(p <= 0, 0, jnp.where(p >= size - 1, size - 1, p))
        return jnp.where(usable & (p > FAR_OUTSIDE) & (p < size), p, FAR_OUTSIDE)

    if method == "nearest":
        return [(jnp.round(pad(position)).astype(jnp.int32), jnp.ones_like(position))]
    if method == "linear":
        return linear_taps(pad(position), size)
    if mode == "reflection":
        position = lax.rem(position, jnp.full_like(position, max(2 * span, 1)))
    else:
        position = jnp.clip(position, -3, size + 2)
    floor = jnp.floor(position)
    t = position - floor
    pieces = (cubic_far, 1 + t), (cubic_near, t), (cubic_near, 1 - t), (cubic_far, 2 - t)
    weights = [piece(distance, _CUBIC_A) for piece, distance in pieces]
    return [(pad(floor + k).astype(jnp.int32), weight) for k, weight in enumerate(weights, -1)]
