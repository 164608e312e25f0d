"""Sampling at the positions in a grid."""

import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jdnn import checks, forms
from jdnn.dtypes import FLOATS, accumulator_type, convert, float_type
from jdnn.geometry import options
from jdnn.geometry.cubic import cubic_far, cubic_near
from jdnn.geometry.taps import FAR_OUTSIDE, Tap, Taps, any_nan, combine, linear_taps
from jdnn.layouts import Blocked, Tensor
from jdnn.layouts.storage import as_blocks
from jdnn.ops._jit import ARRAY, IN_PLACE, operator
from jdnn.primitive.rules import contract
from jdnn.typing import Implementation, Layout, Result

_CUBIC_A = -0.75
_TAPS_PER_AXIS = {"nearest": 1, "linear": 2, "cubic": 4}


@operator(x=IN_PLACE, grid=ARRAY)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    method: Literal["nearest", "linear", "cubic", "bilinear", "trilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
    dtype: DTypeLike | None = None,
    layout: Layout = "channels_last",
    implementation: Implementation = None,
) -> Array | Blocked:
    """Interpolates x at each point of a grid, as `torch.nn.functional.grid_sample`.

    On an axis of n pixels, the grid value v stands for the position

        p = (v + 1)·(n - 1)/2 with align_corners, and ((v + 1)·n - 1)/2 without.

    Gradients reach x and the grid. Sums are at least float32, so interpolated integers are exact
    only up to 2^24.

    Args:
      x: `[N, H, W, C]` or `[N, D, H, W, C]`.
      grid: `[N, OH, OW, 2]` of (x, y) or `[N, OD, OH, OW, 3]` of (x, y, z), in either layout.
        A NaN makes that point's outputs NaN.
      method: "nearest" (halves go to even), "linear", or in 2-D "cubic". PyTorch's "bilinear"
        and "bicubic" mean the same.
      padding_mode: What lies outside x: "zeros", its "border", or its "reflection". An infinite
        position has no reflection, and gives 0.
      align_corners: Whether -1 and 1 are the centres of the end pixels, not their outer edges.
      dtype: The result's type; by default x's, or float32 for integers. Integers are rounded,
        halves to even, and saturated. "nearest" copies integers to integers exactly.
      layout: "channels_last", or "channels_first" for PyTorch's tensors.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[N, OH, OW, C]` or `[N, OD, OH, OW, C]`.

    Example:
      >>> x, centre = jnp.arange(4.0).reshape(1, 2, 2, 1), jnp.zeros((1, 1, 1, 2))
      >>> jdnn.grid_sample(x, centre).ravel().tolist()
      [1.5]
    """
    kind = checks.method(method, ("nearest", "linear", "cubic"))
    checks.choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    checks.flag("align_corners", align_corners)
    maps, storage = as_blocks("x", x, layout, (2, 3))
    maps, grid = checks.numeric("x", maps), checks.real("grid", grid)
    dtype = checks.result_type(dtype, float_type(maps))
    (images, blocks, *sizes, _), rank = maps.shape, maps.ndim - 3
    if kind == "cubic" and rank == 3:
        raise ValueError(f'method is "{method}", but must be "nearest" or "linear" when x is 3-D')
    fits = grid.ndim == rank + 2 and (grid.shape[0], grid.shape[-1]) == (images, rank)
    checks.shape("grid", grid, fits, f"have batch {images}, {rank} spatial axes, and {rank} last")
    checks.map_size("x", sizes)
    # A grid's sign is one more digit.
    checks.resolution("grid", grid, max(sizes) // 2 + 1, f"the {max(sizes)} pixels of an axis of x")
    points = math.prod(grid.shape[1:-1])
    checks.count("the number of points in grid", points)

    def rule(values: list[Array], scale: Array, _: Array) -> Taps:
        axes = [
            _taps(value, size, kind, padding_mode, align_corners)
            for value, size in zip(reversed(values), sizes, strict=True)
        ]
        return combine(axes, sizes, scale, any_nan(values))

    is_smooth = kind != "nearest" and dtype in FLOATS
    coordinates = (grid if is_smooth else lax.stop_gradient(grid)).astype(
        accumulator_type(maps, grid, Result((), dtype))
    )
    run = _TAPS_PER_AXIS[kind]
    reach = (run - 1) * sum(math.prod(sizes[axis + 1 :]) for axis in range(rank)) + 1

    def sample(maps: Array, dtype: np.dtype) -> Array:
        y = contract(
            forms.GATHER,
            options.GatherOptions(rule, run, reach),
            implementation,
            {"out": Result((images, blocks, points, maps.shape[-1]), dtype)},
            x=lax.collapse(maps if dtype in FLOATS else lax.stop_gradient(maps), 2, -1),
            coordinates=coordinates.reshape(images, points, 1, 1, rank),
        )["out"]
        return y.reshape(images, blocks, *grid.shape[1:-1], maps.shape[-1])

    if (
        kind == "nearest"
        and maps.dtype.kind in "iu"
        and maps.dtype.itemsize > 2
        and dtype.kind in "iu"
    ):
        # A float32 holds 16 bits exactly, so wide integers travel as several such digits.
        digits = sample(maps.view(jnp.uint16), np.dtype(np.uint16))
        return storage.restore(convert(digits.view(maps.dtype), dtype))
    return storage.restore(sample(maps, dtype))


def _taps(value: Array, size: int, method: str, mode: str, aligned: bool) -> list[Tap]:
    """Nearest and linear pad the position. Cubic pads each of its four pixels instead."""
    position = (value + 1) / 2 * (size - 1) if aligned else ((value + 1) * size - 1) / 2
    if (method, mode) == ("linear", "zeros"):
        return linear_taps(position, size)  # Which takes NaN to be outside too.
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
