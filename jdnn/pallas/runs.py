"""Runs: the evenly spaced samples that one bin of a box takes along one axis.

A run is (first, step, count), with step >= 0. Positions are clamped to the map: an operator
leaves out of the run any sample that its border rule rejects.

A sample is piecewise linear in its position, so three `terms` per run carry its derivatives of
every order: a scale, and the scaled displacements of `first` and of `step`, whose values are 0.

These rules take scalars or arrays, and serve the kernels and the XLA forms alike.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Tap = tuple[Array, Array]

# A row past the last of any map: it reads as zero, and is what a search finds if nothing wins.
OUTSIDE = np.uint32(2**31 - 1)


def neighbours(run: Any, terms: Sequence[Any], t: Any, size: int) -> tuple[Tap, Tap]:
    """The (pixel, weight) pairs on either side of sample `t`."""
    scale, shift, stretch = terms
    dtype = jnp.result_type(scale)
    position = run[0] + lax.convert_element_type(t, run[1].dtype) * run[1]
    sloped = (position >= 0) & (position < size - 1)
    position = jnp.where(sloped, position, (position > 0).astype(position.dtype) * (size - 1))
    floor = lax.floor(position)
    motion = jnp.where(sloped, shift + lax.convert_element_type(t, dtype) * stretch, 0)
    upper = scale * (position - floor).astype(dtype) + motion
    low = floor.astype(jnp.int32)
    return (low, scale - upper), (jnp.minimum(low + 1, size - 1), upper)


def bilinear(read: Callable[..., Array], down: Sequence[Tap], across: Sequence[Tap]) -> Array:
    """Blends `read(row, column)` over the taps of both axes."""
    parts = [read(y, x) * (weight_y * weight_x) for y, weight_y in down for x, weight_x in across]
    return sum(parts[1:], parts[0])


def outdoes(value: Array, best: Array) -> Array:
    """Whether a later sample takes over as the maximum. NaN beats all, and the first wins a tie."""
    return ~(value <= best) & (best == best)


def first_label(initial: Array, label: Array) -> Array:
    """The winner before a search starts: with nothing to beat, the first sample, even at -inf."""
    return jnp.where(initial == -jnp.inf, label, OUTSIDE)
