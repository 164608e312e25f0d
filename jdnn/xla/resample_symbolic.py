"""Resampling when `jax.export` leaves a size symbolic, so that no table can be built for it.

The program works out all of an axis's taps at once, and JAX differentiates it.
"""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.resize import (
    LONE_TARGET_AT_0,
    Coordinates,
    Filter,
    Mass,
    Position,
    Scaling,
    line_for,
)


@dataclasses.dataclass(frozen=True)
class _TracedScaling(Scaling):
    """Its sizes are arrays, and so it has only `mass` and `tap`. The squeeze is up / down."""

    up: Array
    down: Array

    def _squeezed(self, distance: Any, dtype: np.dtype) -> Any:
        unit = self.down * self.denominator
        whole, rest = divmod(distance * self.up, unit)
        return whole.astype(dtype) + rest.astype(dtype) / unit.astype(dtype)


def _steps(up: int, down: int, filter_: Filter) -> tuple[int, int]:
    """The first and the last of `Scaling.steps`, or a few more."""
    if filter_.method == "nearest":
        return 0, 0
    if filter_.method == "area":
        return 0, down // up + 1
    stretched = (filter_.radius * down - 1) // up + 1 if filter_.antialias else 0
    reach = jax.core.max_dim(filter_.radius, stretched)
    return 1 - reach, reach


@jax.enable_x64(True)
def _taps(
    size: int,
    output: int,
    ratio: Fraction | None,
    coordinates: Coordinates,
    filter_: Filter,
    sums: np.dtype,
) -> tuple[Array, Array]:
    """Pixels and weights, both [steps, targets]."""
    up, down = ratio.as_integer_ratio() if ratio else (output, size)
    first, last = _steps(up, down, filter_)
    steps = lax.broadcasted_iota(np.int32, (last - first + 1, 1), 0) + jnp.int32(first)
    target = lax.broadcasted_iota(np.int64, (1, output), 1)

    # As arrays, since a symbolic size's own arithmetic has only 32 bits.
    sources, targets, above, below = (
        jnp.asarray(n).astype(np.int64) for n in (size, output, up, down)
    )
    slope, offset, denominator = line_for(sources, targets, above, below, coordinates)
    if coordinates in LONE_TARGET_AT_0:
        offset, denominator = jnp.where(targets == 1, 0, offset), jnp.maximum(denominator, 1)
    squeezes = (above < below) & filter_.antialias
    above, below = (jnp.where(squeezes, n, 1) for n in (above, below))
    line = slope, offset, denominator
    fields: list[Any] = [jnp.int32(size), targets, *line, None, filter_, above, below]
    scaling = _TracedScaling(*fields)

    floor, rest = divmod(target * slope + offset, denominator)
    if filter_.method == "nearest":
        floor += (rest >= scaling.rounds_up_from).astype(np.int64)
    at = Position(
        jnp.clip(floor.astype(np.int32), -steps.max(), scaling.sources - 1 - steps.min()), rest
    )
    mass = Mass(*(part.sum(0, keepdims=True) for part in scaling.mass(at, steps, sums)))
    return scaling.tap(at, steps, mass)


def resample_symbolic(
    x: Array,
    lengths: Sequence[tuple[int, int, Fraction | None]],
    coordinates: Coordinates,
    filter_: Filter,
) -> Array:
    """For x [N, blocks, spatial..., block] in the type of its sums, and each axis's I, O and r."""
    for axis, length in enumerate(lengths, 2):
        pixels, weights = _taps(*length, coordinates, filter_, accumulator_type(x))
        x = jnp.take(x, pixels, axis, mode="clip")
        if filter_.method == "nearest":
            x = x.squeeze(axis)
        else:
            weights = jnp.expand_dims(weights, [*range(axis), *range(axis + 2, x.ndim)])
            x = jnp.where(weights == 0, 0, x * weights).sum(axis)
    return x
