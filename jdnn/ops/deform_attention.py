"""Multi-scale deformable attention."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from jdnn import checks, forms
from jdnn.dtypes import accumulator_type, float_type
from jdnn.geometry import options
from jdnn.geometry.taps import FAR_OUTSIDE, Tap, Taps, any_nan, combine, linear_taps
from jdnn.layouts import Tensor
from jdnn.ops._jit import ARRAY, operator
from jdnn.primitive.rules import contract
from jdnn.typing import Implementation, Result, Shape, Shaped


@operator(value=ARRAY, locations=ARRAY, weights=ARRAY, batch_like="value")
def deform_attention(
    value: Tensor,
    spatial_shapes: Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    *,
    method: Literal["linear", "nearest", "bilinear"] = "linear",
    implementation: Implementation = None,
) -> Array:
    """The attention of Deformable DETR: a weighted sum of bilinear samples from several levels.

        y[n, q, (h, d)] = sum weights[n, q, h, l, k] · level_l(n, y·H_l - 0.5, x·W_l - 0.5, h, d)

    over levels l and points k, where (x, y) = locations[n, q, h, l, k]. A level is 0 outside its
    map. The samples are never stored. Sums are at least float32, so integers are exact only up to
    2^24.

    Args:
      value: `[N, S, heads, D]`: the levels, each flattened row by row, one after another.
      spatial_shapes: Each level's (height, width), as a list or any library's array. It is static.
      locations: `[N, Q, heads, levels, points, 2]`: (x, y), with the map's outer edges at 0 and 1.
        A NaN makes that head's output NaN for that query.
      weights: `[N, Q, heads, levels, points]`, used as they are, with no softmax.
      method: "linear", or "nearest" for the one pixel that holds the location, which is
        (floor(y·H_l), floor(x·W_l)). The gradient of the locations is then 0.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[N, Q, heads·D]`, of value's type.

    Example:
      >>> value = jnp.array([0.0, 2.0, 10.0]).reshape(1, 3, 1, 1)
      >>> centres, weights = jnp.full((1, 1, 1, 2, 1, 2), 0.5), jnp.ones((1, 1, 1, 2, 1))
      >>> jdnn.deform_attention(value, [(1, 2), (1, 1)], centres, weights).tolist()
      [[[11.0]]]
    """
    is_linear = checks.method(method, ("linear", "nearest")) == "linear"
    value, locations = checks.numeric("value", value), checks.real("locations", locations)
    shapes = _read_shapes(spatial_shapes)
    pixels = [math.prod(shape) for shape in shapes]
    _check_arrays(value, locations, weights, shapes)
    images, queries, heads, levels, points, _ = locations.shape
    locations = locations if is_linear else lax.stop_gradient(locations)
    axis_taps = _two_neighbours if is_linear else _holding_pixel
    run, reach = (2, max(width for _, width in shapes) + 2) if is_linear else (1, 1)

    def rule(location: list[Array], weight: Array, position: Array) -> Taps:
        def of_level(table: Sequence[int]) -> Array:
            entry = jnp.full(position.shape, table[0], jnp.int32)
            for level in range(1, levels):
                entry = jnp.where(position >= level * points, table[level], entry)
            return entry

        sizes = [of_level(column) for column in zip(*shapes, strict=True)]
        lengths = [size.astype(location[0].dtype) for size in sizes]
        axes = list(map(axis_taps, reversed(location), lengths))
        first_row = of_level([0, *itertools.accumulate(pixels)])
        return combine(axes, sizes, weight, any_nan(location), first_row)

    return contract(
        forms.GATHER,
        options.GatherOptions(rule, run, reach, tuple(pixels)),
        implementation,
        {"out": Result((images, 1, queries, heads * value.shape[-1]), float_type(value))},
        x=lax.collapse(value, 2)[:, None],
        coordinates=lax.collapse(locations, 3, 5).astype(accumulator_type(value, locations)),
        scale=lax.collapse(checks.real("weights", weights), 3).astype(accumulator_type(value)),
    )["out"].squeeze(1)


def _two_neighbours(location: Array, size: Array) -> list[Tap]:
    return linear_taps(location * size - 0.5, size)


def _holding_pixel(location: Array, size: Array) -> list[Tap]:
    position = jnp.where((location >= 0) & (location < 1), location * size, FAR_OUTSIDE)
    return [(position.astype(jnp.int32), jnp.ones_like(position))]


def _read_shapes(shapes: object) -> list[tuple[int, ...]]:
    if not (isinstance(shapes, tuple) and shapes and all(isinstance(s, tuple) for s in shapes)):
        raise ValueError(
            f"spatial_shapes is {shapes!r}, but must list each level's (height, width)"
        )
    pairs = [checks.integers("a level in spatial_shapes", shape, 2) for shape in shapes]
    for pair in pairs:
        checks.map_size("a level in spatial_shapes", pair)
    return pairs


def _check_arrays(value: Array, locations: Array, weights: Shaped, shapes: list[Shape]) -> None:
    size = sum(map(math.prod, shapes))
    fits = value.ndim == 4 and value.shape[1] == size
    checks.shape("value", value, fits, f"be [N, {size}, heads, D] for levels of {shapes}")
    checks.count("the number of pixels in value", size)
    (images, _, heads, _), found, levels = value.shape, locations.shape, len(shapes)
    fits = len(found) == 6 and (found[0], *found[2:4], found[5]) == (images, heads, levels, 2)
    checks.shape("locations", locations, fits, f"be [{images}, Q, {heads}, {levels}, points, 2]")
    checks.shape("weights", weights, weights.shape == found[:-1], f"be {found[:-1]}")
    checks.count("the number of locations for one image", math.prod(found[1:-1]))
    longest = max(map(max, shapes))
    checks.resolution("locations", locations, longest, f"the {longest} pixels of a level")
