"""Where ROI Align takes its samples."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jdnn.geometry.division import divide
from jdnn.geometry.roi_bins import Boxes, SampleRun, longest_run
from jdnn.typing import Index, Shape


def aligned_runs(
    boxes: Boxes, bins: Shape, sizes: Sequence[Index], max_samples: int | None, aligned: bool
) -> tuple[list[SampleRun], list[Array]]:
    """For each axis, the runs, and each box's samples to a bin, rejected ones included.

    An axis of the map has one size, or one for each box, [R, 1].
    """
    runs, per_bin = [], []
    for (start, end), count, size in zip(boxes.ends, bins, sizes, strict=True):
        start, end = (start - 0.5, end - 0.5) if aligned else (start, end)
        extent = end - start if aligned else jnp.where(end - start < 1, 1, end - start)
        edge = jnp.asarray(size, start.dtype)
        longest = longest_run(edge, max_samples)
        run, samples = axis_runs(start, extent, count, max_samples, (-1.0, edge), longest)
        runs.append(run)
        per_bin.append(samples)
    return runs, per_bin


def axis_runs(
    start: Array,
    extent: Array,
    bins: int,
    max_samples: int | None,
    edges: tuple[Array | float, Array],
    longest: Index,
) -> tuple[SampleRun, Array]:
    """The samples of each bin that are within the `edges`, from the lowest up, and its divisor.

    Number a box's samples m = k·g + t. They are evenly spaced, so those kept are a range of m.
    """
    if max_samples is None:
        samples = jnp.ceil(divide(lax.stop_gradient(extent), bins))
    else:
        samples = jnp.full_like(extent, max_samples)
    total = bins * jnp.maximum(samples, 1)
    origin, span = lax.stop_gradient((start, extent))
    at_low, at_high = (divide((edge - origin) * total, span) - 0.5 for edge in edges)
    # A box of no extent has all of its samples in one place.
    all_or_none = jnp.where((origin >= edges[0]) & (origin <= edges[1]), total, 0)
    begin = jnp.where(span == 0, 0, jnp.ceil(jnp.minimum(at_low, at_high)))
    stop = jnp.where(span == 0, all_or_none, jnp.floor(jnp.maximum(at_low, at_high)) + 1)

    k = jnp.arange(bins, dtype=start.dtype)[None]
    begin = jnp.clip(begin, k * samples, (k + 1) * samples)
    count = jnp.clip(jnp.minimum(stop, (k + 1) * samples) - begin, 0, longest)
    count = jnp.where(samples > 0, count, 0)
    step = divide(extent, total)
    lowest = jnp.where(count == 0, 0, jnp.where(span < 0, begin + count - 1, begin))
    run = SampleRun(start + (lowest + 0.5) * step, jnp.where(span < 0, -step, step), count)
    return run, jnp.maximum(samples, 1)
