"""`forms.GATHER` and its gradients.

Taps never reach memory: each thread applies the operator's rule (see `geometry.taps`) to its own
sample. The row of a tap outside the map is clamped like any index, and what it loads is dropped.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jdnn.dtypes import convert
from jdnn.geometry import taps
from jdnn.geometry.options import GatherOptions
from jdnn.pallas.gpu.channels import Channels, Split
from jdnn.pallas.gpu.device import Gpu
from jdnn.pallas.llvm.intrinsics import clamped, warp_sum
from jdnn.pallas.loops import fold
from jdnn.typing import FUSED, Arrays, GridPoint, Index, Kernels, Ref, Refs, Result, Results, Shaped


class _Samples(NamedTuple):
    """What the rule reads: arrays outside a kernel, and refs inside."""

    coordinates: Ref | Array
    tangents: Sequence[Ref | Array]
    scale: Ref | Array | None


class GpuGather:
    """One call of the form, whichever of its results or gradients are `wanted`."""

    def __init__(
        self,
        gpu: Gpu,
        rule: taps.Rule,
        wanted: Mapping[str, Shaped],
        arrays: Arrays,
        tangents: Sequence[Array],
    ):
        likes: dict[str, Shaped] = {**wanted, **arrays}
        self.gpu, self.rule, self.arrays = gpu, rule, arrays
        self.dtype: np.dtype = taps.weight_type(likes)
        self.samples = _Samples(arrays["coordinates"], tangents, arrays.get("scale"))
        # Images, points, groups and positions.
        self.sample_grid = arrays["coordinates"].shape[:-1]
        _, blocks, self.pixels, block = likes["x"].shape
        self.split = Split.for_loads(gpu, blocks, block // self.sample_grid[2], likes["x"].dtype)

    def _read(
        self, samples: _Samples, *sample: Index
    ) -> tuple[Callable[[list[Array], Array], taps.Taps], list[Array], Array]:
        """The rule as a function of a sample's coordinates and scale, and those two."""
        coordinates, *tangents = (
            list(jnp.unstack(ref[sample])) for ref in (samples.coordinates, *samples.tangents)
        )
        scale = jnp.ones((), self.dtype) if samples.scale is None else samples.scale[sample]
        position = jnp.asarray(sample[-1]).astype(jnp.uint32)
        return functools.partial(taps.apply, self.rule, position, tangents), coordinates, scale

    def _taps(self, samples: _Samples, *sample: Index) -> list[tuple[Array, Array, Array]]:
        """Each tap's weight and row, and whether it counts."""
        rule, coordinates, scale = self._read(samples, *sample)
        pairs = zip(*rule(coordinates, scale), strict=True)
        return [(weight, row, (weight != 0) & (row < self.pixels)) for weight, row in pairs]

    def forward(self, result: Result) -> Array:
        """A thread owns 16 bytes of one point's channels, and sums its samples in registers."""
        (images, points, groups, positions), split = self.sample_grid, self.split

        def gather(ids: GridPoint, samples: _Samples, x: Ref, out: Ref) -> None:
            image, stack, point, group, chunk = ids
            channels = split.channels(stack, chunk, group)

            def add_sample(position: Index, total: Array) -> Array:
                for weight, row, counts in self._taps(samples, image, point, group, position):
                    pixel = channels.load(x.at[image], clamped(row)).astype(self.dtype)
                    total += jnp.where(counts, pixel, 0) * weight
                return total

            total = fold(positions, add_sample, jnp.zeros(channels.size, self.dtype))
            channels.store(out.at[image], point, value=convert(total, out.dtype))

        grid = images, split.stacks, points, groups, split.chunks
        return self.gpu.run(gather, result, grid, (self.samples, self.arrays["x"]))

    def scatter(self, total: Array) -> Array:
        """Adds the gradient of x to `total`. A team owns a sample."""
        split = Split.for_atomics(self.gpu, self.split.blocks, self.split.depth, total.dtype)
        team = self.gpu.team_for(split.chunks)

        def scatter(ids: GridPoint, samples: _Samples, out: Ref, x: Ref) -> None:
            image, point, group, position, member = ids
            found = self._taps(samples, image, point, group, position)

            def add_to_taps(channels: Channels, _: None) -> None:
                cotangent = channels.load(out.at[image], point).astype(self.dtype)
                for weight, row, counts in found:
                    share = (cotangent * weight).astype(x.dtype)
                    pl.when(counts)(functools.partial(channels.add, x.at[image], row, value=share))

            split.fold(member, team, add_to_taps, None, group)

        grid = *self.sample_grid, team
        return self.gpu.run(scatter, total, grid, (self.samples, self.arrays["out"]))

    def correlate(self, wanted: Results) -> Arrays:
        """The gradients of coordinates and scale. A team owns a sample.

        Each thread takes its share of every tap's dot product with the cotangent. The rule's
        pull-back is linear in those, so it comes first, and leaves fewer numbers to sum.
        """
        split = dataclasses.replace(self.split, height=1)  # Its loop covers the blocks.
        team = self.gpu.team_for(split.chunks)

        def correlate(ids: GridPoint, samples: _Samples, x: Ref, out: Ref, gradients: Refs) -> None:
            image, point, group, _, member = ids
            weights, pull_back, rows = jax.vjp(*self._read(samples, *ids[:-1]), has_aux=True)

            def add_dots(channels: Channels, dots: list[Array]) -> list[Array]:
                cotangent = channels.load(out.at[image], point).astype(self.dtype)
                pixels = (channels.load(x.at[image], clamped(r)).astype(self.dtype) for r in rows)
                return [dot + (p * cotangent).sum() for dot, p in zip(dots, pixels, strict=True)]

            dots = split.fold(member, team, add_dots, list(map(jnp.zeros_like, weights)), group)
            pairs = zip(dots, rows, strict=True)
            by_axis, of_scale = pull_back([jnp.where(row < self.pixels, d, 0) for d, row in pairs])
            shares = {"coordinates": jnp.stack(by_axis), "scale": of_scale}
            totals = {name: warp_sum(shares[name]) for name in gradients}

            @pl.when(member == team - 1)
            def store_totals() -> None:
                for name, total in totals.items():
                    gradients[name][ids[:-1]] = total

        arrays = self.samples, self.arrays["x"], self.arrays["out"]
        return self.gpu.run(correlate, wanted, (*self.sample_grid, team), arrays)


def _forward(
    gpu: Gpu,
    options: GatherOptions,
    result: Result,
    *,
    coordinate_tangents: list[Array],
    **arrays: Array,
) -> Array:
    return GpuGather(gpu, options.rule, {"out": result}, arrays, coordinate_tangents).forward(
        result
    )


def _backward(
    gpu: Gpu,
    options: GatherOptions,
    wanted: Results,
    *,
    coordinate_tangents: list[Array],
    **arrays: Array,
) -> Arrays:
    call, gradients = GpuGather(gpu, options.rule, wanted, arrays, coordinate_tangents), {}
    if of_samples := {name: like for name, like in wanted.items() if name != "x"}:
        gradients = call.correlate(of_samples)
    if "x" in wanted:
        gradients["x"] = call.scatter(jnp.zeros(wanted["x"].shape, call.dtype))
    return gradients


KERNELS: Kernels = {"out": _forward, FUSED: _backward}
