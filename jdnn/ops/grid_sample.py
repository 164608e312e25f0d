"""Sampling at the positions in a grid."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim
from jax.typing import ArrayLike, DTypeLike

from jdnn import checks, forms
from jdnn.dtypes import FLOATS, accumulator_type, convert, float_type
from jdnn.geometry.grid import FillRule, GridRule
from jdnn.geometry.options import GatherOptions
from jdnn.layouts import Blocked, Tensor
from jdnn.layouts.storage import as_blocks
from jdnn.ops._jit import ARRAY, IN_PLACE, Role, operator
from jdnn.primitive.derivatives import with_derivatives_of
from jdnn.primitive.rules import contract
from jdnn.typing import Implementation, Layout, Result

# Kernels share out points among threads, but not blocks. A smaller grid is copied for each image.
_MANY_POINTS = 4096


def _read_fill(name: str, value: object) -> Array | None:
    """A fill is traced, but for a plain 0: that is what the kernels give by themselves."""
    if isinstance(value, numbers.Real) and value == 0:
        return None
    is_past_int32 = isinstance(value, numbers.Integral) and 2**31 <= int(value) < 2**32
    return checks.numeric(name, np.array(value, np.uint32) if is_past_int32 else value)


@operator(x=IN_PLACE, grid=ARRAY, fill=Role(_read_fill))
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    method: Literal["nearest", "linear", "cubic", "bilinear", "trilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
    coordinates: Literal["normalized", "pixels"] = "normalized",
    fill: ArrayLike | Sequence[float] = 0.0,
    dtype: DTypeLike | None = None,
    layout: Layout = "channels_last",
    implementation: Implementation = None,
) -> Array | Blocked:
    """Interpolates x at each point of a grid, as `torch.nn.functional.grid_sample`.

    The centre of pixel i is at position i. On an axis of n pixels, the normalized grid value v
    stands for the position

        p = (v + 1)·(n - 1)/2 with align_corners, and ((v + 1)·n - 1)/2 without.

    Gradients reach x, the grid and the fill. Sums are at least float32, so interpolated integers
    are exact only up to 2^24.

    Args:
      x: `[N, H, W, C]` or `[N, D, H, W, C]`.
      grid: `[N, OH, OW, 2]` of (x, y) or `[N, OD, OH, OW, 3]` of (x, y, z), in either layout.
        A batch of 1 serves every image. A NaN makes that point's outputs NaN, or `fill` if they
        are integers.
      method: "nearest" (halves go to even), "linear", or in 2-D "cubic". PyTorch's "bilinear"
        and "bicubic" mean the same.
      padding_mode: What lies outside x: `fill` for "zeros", or else its "border" or its
        "reflection". An infinite position has no reflection, and gives `fill`.
      align_corners: Whether x ends at the centres of its end pixels, not at their outer edges.
        That is where -1 and 1 lie, and where it is reflected.
      coordinates: Whether the grid is "normalized", or holds the positions in "pixels", as the
        maps of OpenCV's `remap` do.
      fill: The value of the pixels outside x: a number, or `[C]`. It may be traced. A NaN or an
        infinity reaches only the samples that give those pixels weight, and counts as 0 in the
        grid's gradient.
      dtype: The result's type; by default x's, or float32 for integers. Integers are rounded,
        halves to even, and saturated, `fill` too. "nearest" copies integers to integers exactly.
      layout: "channels_last", or "channels_first" for PyTorch's tensors.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[N, OH, OW, C]` or `[N, OD, OH, OW, C]`.

    Example:
      >>> x, centre = jnp.arange(4.0).reshape(1, 2, 2, 1), jnp.zeros((1, 1, 1, 2))
      >>> jdnn.grid_sample(x, centre).ravel().tolist()
      [1.5]
      >>> points = jnp.array([[[[1, 0], [1.5, 0], [2, 0]]]])
      >>> jdnn.grid_sample(x, points, coordinates="pixels", fill=9).ravel().tolist()
      [1.0, 5.0, 9.0]
    """
    kind = checks.method(method, ("nearest", "linear", "cubic"))
    checks.choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    checks.flag("align_corners", align_corners)
    checks.choice("coordinates", coordinates, ("normalized", "pixels"))
    maps, storage = as_blocks("x", x, layout, (2, 3))
    maps, grid = checks.numeric("x", maps), checks.real("grid", grid)
    dtype = checks.result_type(dtype, float_type(maps))
    rule = GridRule(maps.shape[2:-1], kind, padding_mode, align_corners, coordinates != "pixels")
    _check_grid(grid, maps.shape[0], rule)

    is_smooth = kind != "nearest" and dtype in FLOATS
    points = lax.collapse(grid if is_smooth else lax.stop_gradient(grid), 1, -1)
    points = points.astype(accumulator_type(maps, grid, Result((), dtype)))
    rows = lax.collapse(maps if dtype in FLOATS else lax.stop_gradient(maps), 2, -1)
    if isinstance(fill, Array):
        fill = _as_pixel(fill, storage.channels, rows)
        y = _sample_with_fill(rows, points, fill, rule, dtype, implementation)
    else:
        y = _sample(rows, points, rule, dtype, implementation)
    return storage.restore(y.reshape(*y.shape[:2], *grid.shape[1:-1], y.shape[-1]))


def _sample(
    x: Array, points: Array, rule: GridRule, dtype: np.dtype, route: Implementation
) -> Array:
    """[N, blocks, pixels, block] at [N or 1, P, axes], with zeros outside."""
    are_integers = x.dtype.kind in "iu" and dtype.kind in "iu"
    if rule.method == "nearest" and are_integers and x.dtype.itemsize > 2:
        # A float32 holds 16 bits exactly, so wide integers travel as several such digits.
        digits = _sample(x.view(jnp.uint16), points, rule, np.dtype(np.uint16), route)
        return convert(digits.view(x.dtype), dtype)
    (images, blocks, _, block), (grids, count, rank) = x.shape, points.shape
    # Images that share a grid are further blocks of one image's channels, so they share its taps.
    is_shared = grids != images and isinstance(count, int) and count >= _MANY_POINTS
    x = lax.collapse(x, 0, 2)[None] if is_shared else x
    return contract(
        forms.SHARED_GATHER if is_shared else forms.GATHER,
        GatherOptions(rule, rule.run, rule.reach),
        route,
        {"out": Result((*x.shape[:2], count, block), dtype)},
        x=x,
        coordinates=jnp.broadcast_to(points[:, :, None, None], (x.shape[0], count, 1, 1, rank)),
    )["out"].reshape(images, blocks, count, block)


def _sample_with_fill(
    x: Array, points: Array, fill: Array, rule: GridRule, dtype: np.dtype, route: Implementation
) -> Array:
    """Adds a second gather, from the fill. XLA broadcasts far more slowly over few channels."""
    # With "nearest" one of the two terms is 0, so their sum is exact in any type.
    sums = dtype if rule.method == "nearest" else accumulator_type(x, Result((), dtype))

    def sample_fill(fill: Array, points: Array) -> Array:
        return _sample(fill, points, FillRule(**vars(rule)), sums, route)

    def sample_finite_fill(fill: Array, points: Array) -> Array:
        return sample_fill(jnp.where(jnp.isfinite(fill), fill, 0), points)

    inside = _sample(x, points, rule, sums, route)
    if dtype in FLOATS:
        outside = with_derivatives_of(sample_finite_fill, sample_fill)(fill.astype(sums), points)
    else:
        inside = jnp.where(jnp.isnan(inside), 0, inside)
        outside = sample_fill(convert(lax.stop_gradient(fill), sums), points)
    return convert(inside + outside, dtype)


def _as_pixel(fill: Array, channels: int, x: Array) -> Array:
    """The fill as a map like x, [N, blocks, pixels, block], with one pixel."""
    fits = fill.shape in ((), (1,), (channels,))
    checks.shape("fill", fill, fits, f"be a number, or ({channels},) with one per channel")
    images, blocks, _, block = x.shape
    padded = jnp.pad(jnp.broadcast_to(fill, channels), (0, blocks * block - channels))
    return jnp.broadcast_to(padded.reshape(blocks, 1, block), (images, blocks, 1, block))


def _check_grid(grid: Array, images: int, rule: GridRule) -> None:
    rank, longest = len(rule.sizes), functools.reduce(max_dim, rule.sizes)
    if rule.method == "cubic" and rank == 3:
        raise ValueError('method is "cubic", but must be "nearest" or "linear" when x is 3-D')
    fits = grid.ndim == rank + 2 and grid.shape[0] in (1, images) and grid.shape[-1] == rank
    batch = "1" if images == 1 else f"{images} or 1"
    checks.shape("grid", grid, fits, f"have batch {batch}, {rank} spatial axes, and {rank} last")
    checks.map_size("x", rule.sizes)
    # A normalized grid's sign is one more digit.
    distinct = longest // 2 + 1 if rule.normalized else longest
    checks.resolution("grid", grid, distinct, f"the {longest} pixels of an axis of x")
    checks.count("the number of points in grid", math.prod(grid.shape[1:-1]))
