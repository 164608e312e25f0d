"""Taps: the rows of a flattened map that a sample reads, each with a weight.

A `Rule` gives the taps of samples from their coordinates, elementwise. So XLA can apply it to
whole arrays and a kernel to one vector at a time, and JAX differentiates it in either place. It has
an array for each axis and each tap, because XLA's CPU backend vectorises poorly over a short axis.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.typing import Arrays, Index, Results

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


def through_listed_taps(
    compute: Callable[..., Arrays],
    wanted: Results,
    rule: Rule,
    tangents: Sequence[Array],
    arrays: Arrays,
) -> Arrays:
    """The `wanted` results or gradients of a gather, from a function that takes its taps as arrays.

    That is `compute(wanted, groups, positions, rows=, weight=, ...)`, as in `forms.DEFORM_CONV`.
    """
    coordinates = arrays.pop("coordinates")
    images, points, groups, positions, rank = coordinates.shape
    flat = images, points * groups * positions
    position = lax.rem(lax.broadcasted_iota(jnp.uint32, flat, 1), jnp.uint32(positions))

    def by_axis(array: Array) -> list[Array]:
        return list(jnp.unstack(array.reshape(*flat, rank), axis=-1))

    def listed(coordinates: Array, scale: Array) -> tuple[Array, Array]:
        along = list(map(by_axis, tangents))
        weights, rows = apply(rule, position, along, by_axis(coordinates), scale.reshape(flat))
        return jnp.stack(weights, axis=1), jnp.stack(rows, axis=1)

    scale = arrays.pop("scale", None)
    if scale is None:
        scale = jnp.ones(coordinates.shape[:-1], wanted["scale"].dtype)
    weight, pull_back, rows = jax.vjp(listed, coordinates, scale, has_aux=True)
    direct = {name: like for name, like in wanted.items() if name in ("out", "x")}
    if direct:
        arrays["weight"] = weight
    if len(direct) < len(wanted):
        direct["weight"] = jax.ShapeDtypeStruct(weight.shape, weight.dtype)
    results = compute(direct, groups, positions, rows=rows, **arrays)
    if "weight" in results:
        results["coordinates"], results["scale"] = pull_back(results["weight"])
    return results
