"""Multi-scale deformable attention."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn import checks
from jdnn.core.contract import contract
from jdnn.core.form import Implementation
from jdnn.core.taps import GATHER
from jdnn.dtypes import sum_type
from jdnn.ops.operator import Tensor, operator
from jdnn.ops.sampling import combine, linear_taps
from jdnn.ops.window import flat_indices


@operator("value", "locations", "weights", batch_like="value")
def deform_attention(
    value: Tensor,
    spatial_shapes: Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    *,
    implementation: Implementation = None,
) -> Array:
    """The attention of Deformable DETR: a weighted sum of bilinear samples from several levels.

        y[n, q, (h, d)] = sum weights[n, q, h, l, k] · level_l(n, y·H_l - 0.5, x·W_l - 0.5, h, d)

    over levels l and points k, where (x, y) = locations[n, q, h, l, k]. A level is 0 outside its
    map. The samples are never stored. Sums are at least float32.

    Args:
      value: `[N, S, heads, D]`: the levels, each flattened row by row, one after another.
      spatial_shapes: Each level's (height, width). It is static.
      locations: `[N, Q, heads, levels, points, 2]`: (x, y), with the map's outer edges at 0 and 1.
        A NaN makes that head's output NaN for that query.
      weights: `[N, Q, heads, levels, points]`, used as they are, with no softmax.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[N, Q, heads·D]`, of value's type.

    Example:
      >>> value = jnp.array([0.0, 2.0, 10.0]).reshape(1, 3, 1, 1)
      >>> centres, weights = jnp.full((1, 1, 1, 2, 1, 2), 0.5), jnp.ones((1, 1, 1, 2, 1))
      >>> jdnn.deform_attention(value, [(1, 2), (1, 1)], centres, weights).tolist()
      [[[11.0]]]
    """
    value, locations = checks.real("value", value), checks.real("locations", locations)
    shapes = _read_shapes(spatial_shapes)
    pixels = [math.prod(shape) for shape in shapes]
    fits = value.ndim == 4 and value.shape[1] == sum(pixels)
    checks.shape("value", value, fits, f"be [N, {sum(pixels)}, heads, D] for levels of {shapes}")
    images, size, heads, depth = value.shape
    checks.at_most("the number of pixels in value", size, checks.INDEX_LIMIT)
    found = locations.shape
    fits = len(found) == 6 and (found[0], *found[2:4], found[5]) == (images, heads, len(shapes), 2)
    checks.shape(
        "locations", locations, fits, f"be [{images}, Q, {heads}, {len(shapes)}, points, 2]"
    )
    checks.shape("weights", weights, weights.shape == found[:-1], f"be {found[:-1]}")
    _, queries, _, levels, points, _ = found
    flat = images, math.prod(found[1:-1])
    checks.at_most("the number of locations for one image", flat[1], checks.INDEX_LIMIT)

    level = flat_indices((queries * heads, levels, points))[1][None]

    def of_level(table: Sequence[int]) -> Array:
        return lax.select_n(level, *(jnp.full_like(level, entry) for entry in table))

    sizes = [of_level(column) for column in zip(*shapes, strict=True)]
    x, y = jnp.unstack(locations.astype(sum_type(value, locations)).reshape(*flat, 2), axis=-1)
    lengths = [size.astype(x.dtype) for size in sizes]
    axes = [linear_taps(v * n - 0.5, n) for v, n in zip((y, x), lengths, strict=True)]
    scale = checks.real("weights", weights).astype(sum_type(value)).reshape(flat)
    first_row = of_level(np.cumsum([0, *pixels[:-1]]).tolist())
    rows, tap_weights = combine(axes, sizes, scale, jnp.isnan(x) | jnp.isnan(y), first_row)

    arrays = {"x": lax.collapse(value, 2), "rows": rows, "weight": tap_weights}
    shape, options = (
        (images, queries, heads * depth),
        {"groups": heads, "positions": levels * points},
    )
    return contract(GATHER, shape, value.dtype, implementation, arrays, **options)


def _read_shapes(shapes: Any) -> list[tuple[int, ...]]:
    if not (isinstance(shapes, tuple) and shapes and all(isinstance(s, tuple) for s in shapes)):
        raise ValueError(
            f"spatial_shapes is {shapes!r}, but must list each level's (height, width)"
        )
    pairs = [checks.integers("a level in spatial_shapes", shape, 2) for shape in shapes]
    for pair in pairs:
        checks.map_size("a level in spatial_shapes", pair)
    return pairs
