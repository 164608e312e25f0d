"""Taps: the rows of a flattened map that a sample reads, each with a weight.

A `Rule` gives the taps of samples from their coordinates, elementwise. So XLA can apply it to
whole arrays and a kernel to one vector at a time, and JAX differentiates it in either place.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# A pixel along one axis, and its weight.
Tap = tuple[Array, Array]
# A weight and a row for each tap.
Taps = tuple[list[Array], list[Array]]
# Takes a coordinate for each axis, a scale, and each sample's number among those of its point.
# Weights are linear in the scale, and that of a tap outside the map is a constant.
Rule = Callable[[list[Array], Array, Array], Taps]

# A row past the last of any map: it reads as zero, and is what a search finds if nothing wins.
OUTSIDE = np.uint32(2**31 - 1)


def apply(
    rule: Rule, position: Array, motions: Sequence[Any], coordinates: list[Array], scale: Array
) -> Taps:
    """The taps, with their weights differentiated along each of the coordinates' `motions`."""
    if not motions:
        return rule(coordinates, scale, position)
    inner = functools.partial(apply, rule, position, motions[1:], scale=scale)
    _, slopes, rows = jax.jvp(inner, (coordinates,), (motions[0],), has_aux=True)
    return slopes, rows


def through_listed_taps(
    compute: Callable[..., dict[str, Array]],
    wanted: dict[str, Any],
    rule: Rule,
    motions: Sequence[Array],
    arrays: dict[str, Array],
) -> dict[str, Array]:
    """The `wanted` factors of a gather, from a function that takes its taps as arrays.

    That is `compute(wanted, groups, positions, rows=, weight=, ...)`, in the terms of `core.taps`.
    """
    coordinates = arrays.pop("coordinates")
    images, points, groups, positions, rank = coordinates.shape
    flat = images, points * groups * positions
    position = lax.rem(lax.broadcasted_iota(jnp.uint32, flat, 1), jnp.uint32(positions))

    def by_axis(array: Array) -> list[Array]:
        return list(jnp.unstack(array.reshape(*flat, rank), axis=-1))

    def listed(coordinates: Array, scale: Array) -> tuple[Array, Array]:
        along = list(map(by_axis, motions))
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
