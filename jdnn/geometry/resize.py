"""Stencils: the fixed, sparse linear maps that resampling applies along one axis."""

import dataclasses
import functools
import math
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from jdnn.geometry.cubic import cubic_far, cubic_near

Coordinates = Literal[
    "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"
]
Rounding = Literal["half_up", "half_down", "floor", "ceil"]


class Filter(NamedTuple):
    """The options of `resample` that decide a pixel's weight, given its distance."""

    method: str
    rounding: Rounding
    antialias: bool
    cubic_a: float
    exclude_outside: bool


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


def _positions(size: int, output: int, ratio: Fraction, coordinates: str) -> tuple[np.ndarray, int]:
    """Each output pixel's position in the input, as numerators over one denominator."""
    o, up, down = np.arange(output, dtype=np.int64), ratio.numerator, ratio.denominator
    match coordinates:
        case "align_corners" | "pytorch_half_pixel" if output == 1:
            return o, 1
        case "align_corners":
            return o * (size - 1), output - 1
        case "asymmetric":
            return o * down, up
        case "half_pixel_symmetric":
            return (2 * o + 1 - output) * down + (size - 1) * up, 2 * up
    return (2 * o + 1) * down - up, 2 * up


@functools.lru_cache(maxsize=256)
def stencil_for(
    size: int, output: int, ratio: Fraction, coordinates: Coordinates, filter_: Filter
) -> Stencil:
    method, rounding, antialias, cubic_a, exclude_outside = filter_
    numerators, denominator = _positions(size, output, ratio, coordinates)
    floor, rest = np.divmod(numerators[:, None], denominator)
    if method == "nearest":
        rounds_up = {
            "half_up": 2 * rest >= denominator,
            "half_down": 2 * rest > denominator,
            "floor": 0,
            "ceil": rest > 0,
        }
        pixels, weights = floor + rounds_up[rounding], np.ones(floor.shape)
    else:
        squeeze = ratio if antialias and ratio < 1 else Fraction(1)
        reach = math.ceil((2 if method == "cubic" else 1) / squeeze)
        steps = np.arange(1 - reach, reach + 1)
        distance = np.abs(steps * denominator - rest).astype(float) * squeeze.numerator
        u = distance / float(denominator * squeeze.denominator)
        if method == "cubic":
            weights = np.select([u < 1, u < 2], [cubic_near(u, cubic_a), cubic_far(u, cubic_a)])
        else:
            weights = np.maximum(1 - u, 0)
        pixels = floor + steps
        kept = weights * ((pixels >= 0) & (pixels < size))
        # A position far enough out to have no tap inside still takes the edge.
        weights = np.where(exclude_outside & (kept.sum(1, keepdims=True) != 0), kept, weights)
        weights /= weights.sum(1, keepdims=True)
    targets = np.repeat(np.arange(output), pixels.shape[1])
    return Stencil.from_taps(
        output, size, targets, pixels.clip(0, size - 1).ravel(), weights.ravel()
    )
