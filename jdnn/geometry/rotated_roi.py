"""Where ROI Align samples a rotated box.

Along the box's own axes a bin's samples are two runs, as in an upright box. On the map they are a
*lattice*: a first sample, a step down and a step across, each as y and x. Sample k is in row
k // columns of it. Positions are linear in those six numbers, which carry the boxes' derivatives.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jdnn.geometry.roi_align import axis_runs
from jdnn.geometry.roi_bins import Boxes, longest_run
from jdnn.geometry.rotation import direction
from jdnn.geometry.taps import FAR_OUTSIDE, Tap, Taps, any_nan, combine, linear_taps
from jdnn.typing import Index, Shape


class Lattices(NamedTuple):
    """Those of each box's bins."""

    coordinates: Array  # [R, 6, bins]
    samples: Array  # [R, bins]: leaving out rows and columns that miss the map.
    columns: Array  # [R, bins]: at least 1.
    share: Array  # [R]: the weight of one sample in its bin's mean.


def longest_side(sizes: Sequence[Index], max_samples: int | None) -> Index:
    """The most rows or columns in a lattice."""
    return longest_run(sizes[0] + sizes[1] + 4, max_samples)


def lattices(
    boxes: Boxes,
    degrees: Array,
    bins: Shape,
    sizes: Sequence[Array],
    max_samples: int | None,
    aligned: bool,
) -> Lattices:
    """The `ends` of these boxes are a centre and a size.

    `degrees` and the map's `sizes` are [R, 1]. An undefined box has one sample in each bin, at NaN.
    """
    centre, extents = boxes.ends[:, 0] - 0.5 * aligned, boxes.ends[:, 1]
    extents = extents if aligned else jnp.where(extents < 1, 1, extents)
    cos, minus_sin = (part.value for part in direction(jnp.where(boxes.live, degrees, 0)))
    axes, longest = ((cos, -minus_sin), (minus_sin, cos)), longest_side(sizes, max_samples)

    firsts, steps, lengths, share = [], [], [], jnp.ones_like(degrees)
    for k, (axis, extent, count) in enumerate(zip(axes, extents, bins, strict=True)):
        edges = _shadow(sizes, *lax.stop_gradient((centre, axis)))
        run, per_bin = axis_runs(-extent / 2, extent, count, max_samples, edges, longest)
        firsts.append([jnp.expand_dims(run.first * part, 2 - k) for part in axis])
        steps += [(run.step * part)[..., None] for part in axis]
        length = jnp.where(boxes.live, run.length, boxes.undefined.astype(extent.dtype))
        lengths.append(jnp.expand_dims(length.astype(jnp.int32), 2 - k))
        share /= per_bin

    centre = jnp.where(boxes.undefined[None], jnp.nan, centre)[..., None]
    first = (middle + (down + across) for middle, down, across in zip(centre, *firsts, strict=True))
    parts = jnp.broadcast_arrays(
        *first, *steps, lengths[0] * lengths[1], jnp.maximum(lengths[1], 1)
    )
    *coordinates, samples, columns = (lax.collapse(part, 1) for part in parts)
    return Lattices(jnp.stack(coordinates, axis=1), samples, columns, share[:, 0])


def _shadow(sizes: Sequence[Array], origin: Array, axis: Sequence[Array]) -> tuple[Array, Array]:
    """The stretch of a box's axis beside which the map lies, with a pixel to spare at each end."""
    terms = list(zip(sizes, origin, axis, strict=True))
    middle = jnp.add(*(((size - 1) / 2 - start) * part for size, start, part in terms))
    half = jnp.add(*((size + 1) / 2 * abs(part) for size, _, part in terms)) + 1
    return middle - half, middle + half


def sample_positions(lattice: Sequence[Array], number: Array, columns: Array) -> list[Array]:
    """The y and x of a lattice's samples."""
    row = lax.div(*jnp.broadcast_arrays(number, columns))
    i, j = (index.astype(lattice[0].dtype) for index in (row, number - row * columns))
    return [lattice[k] + i * lattice[2 + k] + j * lattice[4 + k] for k in range(2)]


@dataclasses.dataclass(frozen=True)
class AlignRule:
    """ROI Align's taps at a y, an x and an image, in maps of these `sizes` that lie end to end."""

    sizes: Shape

    def __call__(self, coordinates: list[Array], scale: Array, _: Array) -> Taps:
        *position, image = coordinates
        first_row = image.astype(jnp.int32) * math.prod(self.sizes)
        axes = list(map(_clamped_taps, position, self.sizes))
        return combine(axes, self.sizes, scale, any_nan(position), first_row)


def _clamped_taps(position: Array, pixels: int) -> list[Tap]:
    """A sample within a pixel of the map moves onto it, and has no slope. Any other is outside."""
    size = jnp.asarray(pixels, position.dtype)
    clamped = jnp.where(position < 0, 0, jnp.where(position < size - 1, position, size - 1))
    return linear_taps(jnp.where((position >= -1) & (position <= size), clamped, FAR_OUTSIDE), size)
