"""The taps of `forms.RESIZE_IMAGE` as tables, which one kernel lists and another applies."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.geometry.image_filters import finished, readers, weighted
from jdnn.pallas.loops import fold, unsigned
from jdnn.typing import Index, Ref

Table = TypeVar("Table", Array, Ref)


class Taps(NamedTuple, Generic[Table]):
    """For each crop, target j reads the sources from `first[j]` up to `stop[j]`.

    The weight between the canvas's pixel i and the resized pixel o is `weights[offsets[o] + i]`,
    whichever of them is the source.
    """

    first: Table
    stop: Table
    offsets: Table
    weights: Table

    def of_image(self: "Taps[Ref]", image: Index) -> "Taps[Ref]":
        """In a kernel. A single crop serves every image."""
        return Taps(*(table.at[image if table.shape[0] > 1 else 0] for table in self))


def transpose_taps(taps: Taps[Array], sources: int) -> Taps[Array]:
    """The gradient's taps, on a canvas of so many pixels."""
    return Taps(*readers(taps.first, taps.stop, sources), taps.offsets, taps.weights)


def apply_taps(
    taps: Taps[Ref],
    target: Index,
    read: Callable[[Index], Array],
    size: int,
    dtype: np.dtype,
    transposed: bool,
) -> Array:
    """One target, from `size` lanes of each source of an image of this type.

    The sums stay in registers.
    """
    first, sums = taps.first[target], taps.weights.dtype

    def add(k: Index, total: Array) -> Array:
        source = first + k
        resized, pixel = (source, target) if transposed else (target, source)
        weight = taps.weights[unsigned(taps.offsets[unsigned(resized)] + pixel)]

        def added() -> Array:
            return total + weighted(read(source), weight, dtype)

        # A weight of 0 hides a NaN.
        return added() if dtype.kind in "iu" else lax.cond(weight == 0, lambda: total, added)

    return finished(fold(taps.stop[target] - first, add, jnp.zeros(size, sums)), dtype)
