"""`forms.ROI_SUM` with its gradients, and `forms.ROI_PYRAMID`."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import RoiSumOptions
from jdnn.geometry.roi_bins import (
    Triple,
    axis_names,
    bilinear,
    down_and_across,
    empty_sum,
    has_slope,
    neighbours,
    unit_terms,
)
from jdnn.geometry.roi_search import Steps
from jdnn.geometry.taps import Tap
from jdnn.pallas.gpu.channels import Channels, Split
from jdnn.pallas.gpu.device import Gpu
from jdnn.pallas.gpu.roi_bin import ThreadBin, grid_of_bins, split_for_loads
from jdnn.pallas.llvm.intrinsics import warp_sum
from jdnn.pallas.loops import Carry, fold, fold_nested
from jdnn.typing import GridPoint, Index, Ref, Refs, Result


def forward(gpu: Gpu, options: RoiSumOptions, out: Result, x: Array, **arrays: Array) -> Array:
    return pyramid(gpu, options, out, [x], **arrays)


def pyramid(gpu: Gpu, _: RoiSumOptions, out: Result, levels: list[Array], **arrays: Array) -> Array:
    """A thread owns 16 bytes of one bin's channels, and sums its samples in registers."""
    split = split_for_loads(gpu, levels[0])

    def roi_sum(ids: GridPoint, refs: Refs, levels: list[Ref], out: Ref) -> None:
        bin_ = ThreadBin(ids, refs)
        channels, terms = split.channels(bin_.stack, bin_.member), bin_.triples("terms")
        blank = jnp.full(channels.size, empty_sum(*(scale for scale, *_ in terms)))

        def sum_on(x: Ref) -> Array:
            read, sizes = functools.partial(bin_.read, x, channels, blank.dtype), x.shape[3:-1]

            def add_sample(steps: Steps, total: Array) -> Array:
                taps = list(map(neighbours, bin_.runs, terms, steps, sizes))
                return total + bilinear(read, *down_and_across(taps, sizes))

            return bin_.fold_samples(add_sample, blank)

        level = refs["level"][bin_.box] if "level" in refs else 0
        bin_.store(out, channels, lax.switch(level, [functools.partial(sum_on, x) for x in levels]))

    return gpu.run(roi_sum, out, grid_of_bins(out, split.stacks, split.chunks), (arrays, levels))


def _fold_pixels(
    run: Triple, terms: Triple, size: int, step: Callable[[Tap, Carry], Carry], carry: Carry
) -> Carry:
    """Folds over the pixels that a run reads, each with the sum of its weights.

    Samples rise along the axis, so each hands on the weights of the pixels that the next shares.
    """
    count = run[2].astype(jnp.int32)

    def one_sample(t: Index, state: tuple[tuple[Tap, Tap], Carry]) -> tuple[tuple[Tap, Tap], Carry]:
        ((low, lower), (high, upper)), carry = state
        (next_low, next_lower), (next_high, next_upper) = neighbours(run, terms, t + 1, size)
        finished = jnp.where(t + 1 < count, jnp.minimum(next_low - low, 2), 2)

        def one_pixel(k: Index, carry: Carry) -> Carry:
            return step((jnp.where(k == 0, low, high), jnp.where(k == 0, lower, upper)), carry)

        next_lower += jnp.where(finished == 0, lower, jnp.where(finished == 1, upper, 0))
        next_upper += jnp.where(finished == 0, upper, 0)
        return ((next_low, next_lower), (next_high, next_upper)), fold(finished, one_pixel, carry)

    return fold(count, one_sample, (neighbours(run, terms, 0, size), carry))[1]


def input_gradient(gpu: Gpu, _: RoiSumOptions, x: Result, **arrays: Array) -> Array:
    """Up to a warp owns a bin.

    Atomics set the pace, so a pixel gets one however many of the bin's samples read it.
    """
    sizes, dtype = x.shape[3:-1], accumulator_type(x)
    split = Split.for_atomics(gpu, x.shape[2], x.shape[-1], dtype)
    team = min(split.chunks, gpu.spread_team)

    def roi_spread(ids: GridPoint, refs: Refs, x: Ref) -> None:
        bin_ = ThreadBin(ids, refs)

        def add_to_pixel(taps: list[Tap], _: None) -> None:
            ((row, down),), ((column, across),) = down_and_across([[tap] for tap in taps], sizes)

            def add_share(channels: Channels, _: None) -> None:
                cotangent = bin_.load("out", channels).astype(x.dtype)
                bin_.add(x, channels, row, column, cotangent * (down * across))

            split.fold_stack(bin_.stack, bin_.member, team, add_share, None)

        axes = zip(bin_.runs, bin_.triples("terms"), sizes, strict=True)
        fold_nested([functools.partial(_fold_pixels, *axis) for axis in axes], add_to_pixel, None)

    grid = grid_of_bins(arrays["out"], split.stacks, team)
    return gpu.run(roi_spread, jnp.zeros(x.shape, dtype), grid, (arrays,))


def terms_gradient(axis: str, gpu: Gpu, _: RoiSumOptions, terms: Result, **arrays: Array) -> Array:
    """A team owns a bin with all of its channels. XLA adds up the bins along the other axes."""
    x, out = arrays["x"], arrays["out"]
    sizes, dtype, split = x.shape[3:-1], accumulator_type(x), split_for_loads(gpu, x)
    own, team = axis_names(len(sizes)).index(axis), gpu.team_for(split.chunks)

    def roi_slopes(ids: GridPoint, refs: Refs, parts: Ref) -> None:
        bin_, one = ThreadBin(ids, refs), jnp.ones((), dtype)
        units = unit_terms(one)
        terms = [units[0] if name == axis else bin_.triple("terms", name) for name in bin_.axes]

        def add_sample(steps: Steps, sums: Array) -> Array:
            taps = list(map(neighbours, bin_.runs, terms, steps, sizes))

            def add_dots(channels: Channels, dots: list[Array]) -> list[Array]:
                """The cotangent, times what the sample reads at its two pixels along this axis."""
                read = functools.partial(bin_.read, refs["x"], channels, dtype)
                cotangent = bin_.load("out", channels).astype(dtype)
                pinned = ([*taps[:own], [(pixel, one)], *taps[own + 1 :]] for pixel, _ in taps[own])
                values = (bilinear(read, *down_and_across(axes, sizes)) for axes in pinned)
                return [dot + (v * cotangent).sum() for dot, v in zip(dots, values, strict=True)]

            below, above = split.fold(bin_.member, team, add_dots, [jnp.zeros((), dtype)] * 2)
            by_term = (neighbours(bin_.runs[own], unit, steps[own], sizes[own]) for unit in units)
            return sums + jnp.stack(
                [jnp.where(has_slope(t), t[0][1] * below + t[1][1] * above, 0) for t in by_term]
            )

        sums = warp_sum(bin_.fold_samples(add_sample, jnp.zeros(3, dtype)))

        @pl.when(bin_.member == team - 1)
        def store_sums() -> None:
            parts[*bin_.box, *bin_.place] = sums

    like = Result((*out.shape[:2], *out.shape[3:-1], 3), dtype)
    parts = gpu.run(roi_slopes, like, grid_of_bins(out, 1, team), (arrays,))
    return parts.sum([2 + k for k in range(len(sizes)) if k != own])
