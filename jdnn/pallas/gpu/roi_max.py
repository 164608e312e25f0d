"""`forms.ROI_MAX`, and `forms.ROI_PICK` with its gradient."""

import functools
import itertools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import RoiMaxOptions
from jdnn.geometry.roi_bins import bilinear, has_slope
from jdnn.geometry.roi_search import Search, Steps
from jdnn.geometry.taps import Tap
from jdnn.pallas.gpu.channels import Channels, Split
from jdnn.pallas.gpu.device import Gpu
from jdnn.pallas.gpu.roi_bin import ThreadBin, grid_of_bins, split_for_loads
from jdnn.typing import Arrays, GridPoint, Ref, Refs, Result, Results


def _search(bin_: ThreadBin, x: Ref, options: RoiMaxOptions) -> Search:
    return Search(bin_.runs, x.shape[3:-1], options, accumulator_type(x))


def maximum(gpu: Gpu, options: RoiMaxOptions, wanted: Results, **arrays: Array) -> Arrays:
    """A thread owns 16 bytes of one bin's channels. The best so far stay in registers."""
    split, names = split_for_loads(gpu, arrays["x"]), ["out", "argmax"][: 1 + ("argmax" in wanted)]

    def roi_max(ids: GridPoint, refs: Refs, results: Refs) -> None:
        bin_ = ThreadBin(ids, refs)
        channels, search = (
            split.channels(bin_.stack, bin_.member),
            _search(bin_, refs["x"], options),
        )
        read = functools.partial(bin_.read, refs["x"], channels, search.dtype)

        def compare(steps: Steps, state: list[Array]) -> list[Array]:
            return search.advance(state, search.value(read, steps), steps)

        start = search.start(refs["initial"][*bin_.box, *bin_.place])[: len(names)]
        found = bin_.fold_samples(compare, [jnp.full(channels.size, value) for value in start])
        for name, value in zip(names, found, strict=True):
            bin_.store(results[name], channels, value)

    grid = grid_of_bins(wanted["out"], split.stacks, split.chunks)
    return gpu.run(roi_max, wanted, grid, (arrays,))


def _winner(
    bin_: ThreadBin, x: Ref, options: RoiMaxOptions
) -> tuple[Channels, list[Sequence[Tap]], Array]:
    """A thread's one channel, the taps that its argmax names, and whether they count."""
    channel = Split(x.shape[2], x.shape[-1]).channels(bin_.stack, bin_.member)
    search = _search(bin_, x, options)
    steps, found = search.locate(bin_.load("argmax", channel)[0])
    taps = search.taps(steps, bin_.triples("terms") if options.interpolated else None)
    return channel, taps, found & has_slope(taps[0]) & has_slope(taps[1])


def pick(gpu: Gpu, options: RoiMaxOptions, out: Result, **arrays: Array) -> Array:
    """Each channel has pixels of its own, so a thread owns one number of the result."""

    def roi_pick(ids: GridPoint, refs: Refs, out: Ref) -> None:
        bin_, x = ThreadBin(ids, refs), refs["x"]
        channel, taps, counts = _winner(bin_, x, options)
        # An empty bin names no pixel.
        taps = [[(jnp.where(counts, at, 0), weight) for at, weight in axis] for axis in taps]
        value = bilinear(functools.partial(bin_.read, x, channel, accumulator_type(x)), *taps)
        bin_.store(out, channel, jnp.where(counts, value, 0))

    return gpu.run(roi_pick, out, out.shape, (arrays,))


def pick_gradient(gpu: Gpu, options: RoiMaxOptions, x: Result, **arrays: Array) -> Array:
    """A thread owns one number of the cotangent."""

    def roi_unpick(ids: GridPoint, refs: Refs, x: Ref) -> None:
        bin_ = ThreadBin(ids, refs)
        channel, taps, counts = _winner(bin_, x, options)
        cotangent = bin_.load("out", channel).astype(x.dtype)

        @pl.when(counts)
        def add_to_taps() -> None:
            for (row, down), (column, across) in itertools.product(*taps):
                bin_.add(x, channel, row, column, cotangent * (down * across))

    zeros = jnp.zeros(x.shape, accumulator_type(x))
    return gpu.run(roi_unpick, zeros, arrays["out"].shape, (arrays,))
