"""Taps: the rows of a flattened map that a sample reads, each with a weight.

A `Rule` gives the taps of samples from their coordinates, elementwise. So XLA can apply it to
whole arrays and a kernel to one vector at a time, and JAX differentiates it in either place. It has
an array for each axis and each tap, because XLA's CPU backend vectorises poorly over a short axis.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.dtypes import FLOATS, accumulator_type, convert
from jdnn.typing import Arrays, Index, Result, Results, Shaped

# A pixel along one axis, and its weight.
Tap = tuple[Array, Array]
# A weight and a row for each tap.
Taps = tuple[list[Array], list[Array]]
# Takes a coordinate for each axis, a scale, and each sample's number among those of its point.
# Weights are linear in the scale, and that of a tap outside the map is a constant.
Rule = Callable[[list[Array], Array, Array], Taps]

# A row past the last of any map: it reads as zero, and is what a search finds if nothing wins.
OUTSIDE = np.uint32(2**31 - 1)
# Any coordinate this far out has no neighbour in the map.
FAR_OUTSIDE = -4.0


def linear_taps(position: Array, size: Index) -> list[Tap]:
    """The two neighbours. The floor is held constant, so a whole pixel has its right-hand slope."""
    position = jnp.where((position >= -1) & (position < size), position, FAR_OUTSIDE)
    floor = jnp.floor(position)
    low, fraction = floor.astype(jnp.int32), position - floor
    return [(low, 1 - fraction), (low + 1, fraction)]


def any_nan(coordinates: Sequence[Array]) -> Array:
    return functools.reduce(jnp.logical_or, map(jnp.isnan, coordinates))


def combine(
    axes: Sequence[Sequence[Tap]],
    sizes: Sequence[Index],
    scale: Array,
    undefined: Array,
    first_row: Index = 0,
) -> Taps:
    """The weight, and the row in the flattened map, of every choice of one tap per axis.

    A tap outside the map has weight 0. An `undefined` sample reads nothing, and gives NaN.
    """
    taps = [(jnp.zeros(scale.shape, jnp.int32), scale, ~undefined)]
    for axis, size in zip(axes, sizes, strict=True):
        along = [(at, share.astype(scale.dtype), (at >= 0) & (at < size)) for at, share in axis]
        taps = [
            (row * size + at, weight * share, inside & also)
            for row, weight, inside in taps
            for at, share, also in along
        ]
    blank = jnp.where(undefined, jnp.nan, 0).astype(scale.dtype)
    outside = jnp.full(scale.shape, OUTSIDE)
    weights = [lax.select(inside, weight, blank) for _, weight, inside in taps]
    rows = [
        lax.select(inside, (first_row + row).astype(jnp.uint32), outside) for row, _, inside in taps
    ]
    return weights, rows


def apply(
    rule: Rule,
    position: Array,
    tangents: Sequence[list[Array]],
    coordinates: list[Array],
    scale: Array,
) -> Taps:
    """The taps, with their weights differentiated along each coordinate tangent."""
    if not tangents:
        return rule(coordinates, scale, position)
    inner = functools.partial(apply, rule, position, tangents[1:], scale=scale)
    _, slopes, rows = jax.jvp(inner, (coordinates,), (tangents[0],), has_aux=True)
    return slopes, rows


def weight_type(likes: Mapping[str, Shaped]) -> np.dtype:
    """The type of a gather's weights and sums, given its operands and results."""
    return accumulator_type(likes["x"], likes["out"])


def through_listed_taps(
    compute: Callable[..., Arrays],
    wanted: Results,
    rule: Rule,
    tangents: Sequence[Array],
    arrays: Arrays,
) -> Arrays:
    """The `wanted` results or gradients of a gather, from a function that takes its taps as arrays.

    That is `compute(wanted, groups, positions, rows=, weight=, ...)`, both as [N, taps, samples].
    It sees x and out channels-last, and is asked only for floats.
    """
    coordinates, dtype = arrays.pop("coordinates"), weight_type({**wanted, **arrays})
    images, points, groups, positions, rank = coordinates.shape
    flat = images, points * groups * positions
    position = lax.rem(lax.broadcasted_iota(jnp.uint32, flat, 1), jnp.uint32(positions))

    def by_axis(array: Array) -> list[Array]:
        return list(jnp.unstack(array.reshape(*flat, rank), axis=-1))

    def listed(coordinates: Array, scale: Array) -> tuple[Array, Array]:
        along = list(map(by_axis, tangents))
        weights, rows = apply(rule, position, along, by_axis(coordinates), scale.reshape(flat))
        return jnp.stack(weights, axis=1), jnp.stack(rows, axis=1)

    scale = arrays.pop("scale", jnp.ones(coordinates.shape[:-1], dtype))
    weight, pull_back, rows = jax.vjp(listed, coordinates, scale, has_aux=True)
    arrays = {name: _join_blocks(array, groups) for name, array in arrays.items()}
    maps = {name: like for name, like in wanted.items() if name in ("out", "x")}
    direct = {}
    for name, like in maps.items():
        _, blocks, size, block = like.shape
        is_stored = name == "out" and like.dtype in FLOATS
        direct[name] = Result((images, size, blocks * block), like.dtype if is_stored else dtype)
    if maps:
        arrays["weight"] = weight
    if len(maps) < len(wanted):
        direct["weight"] = Result(weight.shape, dtype)
    results = compute(direct, groups, positions, rows=rows, **arrays)
    for name, like in maps.items():
        results[name] = _split_blocks(convert(results[name], like.dtype), groups, like.shape[1])
    if "weight" in results:
        results["coordinates"], results["scale"] = pull_back(results["weight"])
    return results


def _join_blocks(array: Array, groups: int) -> Array:
    """[N, B, S, (G, C)] to [N, S, (G, B, C)]."""
    return lax.collapse(jnp.moveaxis(array.reshape(*array.shape[:3], groups, -1), 1, 3), 2)


def _split_blocks(array: Array, groups: int, blocks: int) -> Array:
    """The reverse of `_join_blocks`."""
    return lax.collapse(jnp.moveaxis(array.reshape(*array.shape[:2], groups, blocks, -1), 3, 1), 3)
