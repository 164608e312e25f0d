"""Stencils: the sparse linear maps that resampling applies along one axis, as NumPy tables."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np


class Band(NamedTuple):
    """Target j is the sum over t of weights[j, t] * source[first[j] + t], where the weight isn't 0.

    Every such pixel is inside the source.
    """

    first: np.ndarray
    weights: np.ndarray

    @property
    def width(self) -> int:
        return self.weights.shape[1]


@dataclasses.dataclass(frozen=True, eq=False)
class Stencil:
    """Target j is the sum over t < counts[j] of weights[j, t] * source[pixels[j, t]].

    A target names each pixel once, in rising order, and never with weight 0. Unused places hold
    `sources`.
    """

    sources: int
    counts: np.ndarray
    pixels: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_taps(
        cls, targets: int, sources: int, target: np.ndarray, pixel: np.ndarray, weight: np.ndarray
    ) -> "Stencil":
        """From arrays of taps, in any order. Those of weight 0 are dropped."""
        target, pixel, weight = (array[weight != 0] for array in (target, pixel, weight))
        order = np.lexsort((pixel, target))
        target, pixel, weight = target[order], pixel[order], weight[order]
        counts = np.bincount(target, minlength=targets)
        place = np.arange(len(target)) - (np.cumsum(counts) - counts)[target]
        shape = targets, max(counts.max(), 1)
        pixels, weights = np.full(shape, sources, np.uint32), np.zeros(shape)
        pixels[target, place], weights[target, place] = pixel, weight
        return cls(sources, counts.astype(np.int32), pixels, weights)

    @property
    def targets(self) -> int:
        return len(self.counts)

    @property
    def is_full(self) -> bool:
        """Whether every target has as many taps as the table is wide."""
        return bool(self.weights.all())

    @property
    def copies(self) -> bool:
        """Whether every target is one source pixel, unchanged."""
        return bool((self.counts == 1).all() and (self.weights == 1).all())

    @functools.cached_property
    def transposed(self) -> "Stencil":
        target = np.indices(self.pixels.shape)[0]
        pixel = self.pixels.astype(np.int64)
        return Stencil.from_taps(self.sources, self.targets, pixel, target, self.weights)

    @functools.cached_property
    def band(self) -> Band:
        """The same map, with the taps of each target as consecutive pixels."""
        target, place = np.nonzero(self.weights)
        pixel, first = self.pixels[target, place], self.pixels[:, 0].astype(np.int64)
        width = int((pixel - first[target]).max(initial=0)) + 1
        # A target with no taps stays beside the next that has some.
        first = np.where(self.counts > 0, first, np.minimum.accumulate(first[::-1])[::-1])
        first = np.minimum(first, self.sources - width)
        weights = np.zeros((self.targets, width))
        weights[target, pixel - first[target]] = self.weights[target, place]
        return Band(first, weights)
