"""A weighted gather and its two gradients, for XLA on a GPU or TPU.

Each tap is a gather or a scatter of its own, with no loop. XLA fuses the rule and the products into
those, so the taps' pixels are never written to memory.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jdnn.geometry.taps import OUTSIDE


class FusedSamples(NamedTuple):
    """Each tap's rows and weights, as [N, P, G, K]. Maps are [N, S, (G, C)].

    Samples keep that order. XLA would take a transpose of them back to the gathers, and write out
    every tap's pixels.
    """

    rows: list[Array]
    weights: list[Array]

    @classmethod
    def listed(
        cls, rows: Array, weight: Array | None, groups: int, positions: int
    ) -> "FusedSamples":
        """From [N, T, (P, G, K)]. Only `dots` can do without the weights."""

        def by_tap(taps: Array) -> list[Array]:
            shape = taps.shape[0], taps.shape[2] // (groups * positions), groups, positions
            return [taps[:, t].reshape(shape) for t in range(taps.shape[1])]

        return cls(by_tap(rows), [] if weight is None else by_tap(weight))

    def at(self, positions: slice) -> "FusedSamples":
        return FusedSamples(*([a[..., positions] for a in taps] for taps in self))

    def interpolate(self, x: Array) -> Array:
        """The samples, as [N, P, G, K, C]."""
        terms = (_read(x, rows).astype(weight.dtype) * weight for rows, weight in self._live())
        return functools.reduce(jnp.add, terms)

    def scatter(self, total: Array, cotangent: Array) -> Array:
        """Adds the gradient of x to `total`. The cotangent broadcasts to the samples' shape."""
        for rows, weight in self._live():
            total = _add(total, rows, cotangent.astype(total.dtype) * weight)
        return total

    def dots(self, x: Array, cotangent: Array) -> Array:
        """The gradient of the weights, as [N, T, P, G, K]."""
        dots = [(_read(x, rows).astype(cotangent.dtype) * cotangent).sum(-1) for rows in self.rows]
        return jnp.stack(dots, axis=1)

    def _live(self) -> list[tuple[Array, Array]]:
        """Taps of weight 0 move outside, so that they add 0 even from a NaN."""
        pairs = zip(self.rows, self.weights, strict=True)
        return [
            (jnp.where(weight == 0, OUTSIDE, rows), weight[..., None]) for rows, weight in pairs
        ]


def _by_group(image: Array, rows: Array) -> tuple[Array, tuple[Array, np.ndarray]]:
    """One map as [S, G, C], and the index of these rows in it."""
    groups = rows.shape[1]
    grouped = image.reshape(image.shape[0], groups, image.shape[1] // groups)
    return grouped, (rows, np.arange(groups, dtype=rows.dtype)[None, :, None])


@jax.vmap
def _read(image: Array, rows: Array) -> Array:
    grouped, index = _by_group(image, rows)
    # XLA would not fuse the reduction with which mode="fill" checks an index of two parts.
    inside = rows < image.shape[0]
    return jnp.where(inside[..., None], grouped.at[index].get(mode="clip"), 0)


@jax.vmap
def _add(image: Array, rows: Array, values: Array) -> Array:
    grouped, index = _by_group(image, rows)
    return grouped.at[index].add(values, mode="drop").reshape(image.shape)
