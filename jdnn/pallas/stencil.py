"""Stencils: the fixed, sparse linear maps that resampling applies along one axis."""

import dataclasses
import functools

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Stencil:
    """Target j is the sum over t < counts[j] of weights[j, t] * source[pixels[j, t]].

    A target names each pixel once, and never with weight 0. Unused places hold `sources`.
    """

    sources: int
    counts: np.ndarray
    pixels: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_taps(
        cls, targets: int, sources: int, target: np.ndarray, pixel: np.ndarray, weight: np.ndarray
    ) -> "Stencil":
        """From flat lists of taps, in any order and with any repeats."""
        pairs, repeats = np.unique(target.astype(np.int64) * sources + pixel, return_inverse=True)
        weight = np.bincount(repeats, weight)
        (target, pixel), weight = np.divmod(pairs[weight != 0], sources), weight[weight != 0]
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
        target, place = np.nonzero(self.weights)
        taps = self.pixels[target, place], target, self.weights[target, place]
        return Stencil.from_taps(self.sources, self.targets, *taps)
