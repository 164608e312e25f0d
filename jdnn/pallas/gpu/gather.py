"""`forms.GATHER`, and what deformable convolution shares with it."""

from collections.abc import Callable
from functools import partial, reduce

import jax.numpy as jnp
from jax import Array

from jdnn.geometry.options import GatherOptions
from jdnn.geometry.taps import through_listed_taps
from jdnn.pallas.gpu.device import Gpu, Span, TileIndex, Tiling, tile
from jdnn.pallas.loops import each, fold
from jdnn.typing import FUSED, Arrays, Index, Kernels, Ref, Refs, Result, Results, Shaped


class Taps:
    """The taps of one sample at each point of a tile. They are loaded once, for all channels."""

    def __init__(self, gpu: Gpu, arrays: Refs, image: Index, places: Span):
        self.gpu, self.arrays, self.image, self.places = gpu, arrays, image, places
        self.rows = [row.astype(jnp.int32) for row in self._load("rows")]
        self.weights = self._load("weight") if "weight" in arrays else []

    def _load(self, name: str) -> list[Array]:
        ref, (index, real) = self.arrays[name], self.places
        return [self.gpu.load(ref, (self.image, t, index), real) for t in range(ref.shape[1])]

    def _pixels(self, x: Ref, t: int, channels: Span, *, weighted: bool) -> tuple[TileIndex, Array]:
        live = self.places.real & (self.rows[t] < x.shape[1])
        live = live & (self.weights[t] != 0) if weighted else live
        return tile([self.image], Span(self.rows[t], live), channels)

    def interpolate(self, channels: Span) -> Array:
        x = self.arrays["x"]

        def part(t: int, weight: Array) -> Array:
            pixels = self.gpu.load(x, *self._pixels(x, t, channels, weighted=True))
            return pixels.astype(weight.dtype) * weight[:, None]

        return reduce(jnp.add, (part(*tap) for tap in enumerate(self.weights)))

    def pull_back(
        self, gradients: Refs, blocks: int, cotangent: Callable[[Index], tuple[Span, Array]]
    ) -> None:
        """Computes the `gradients` asked for. `cotangent(b)` gives block b: channels and values."""

        def one_block(block: Index, dots: list[Array]) -> list[Array]:
            channels, values = cotangent(block)
            for t, weight in enumerate(self.weights if "x" in gradients else []):
                at = self._pixels(gradients["x"], t, channels, weighted=True)
                self.gpu.add(gradients["x"], *at, values * weight[:, None])

            def dot(t: int) -> Array:
                x = self.arrays["x"]
                pixels = self.gpu.load(x, *self._pixels(x, t, channels, weighted=False))
                return (pixels.astype(values.dtype) * values).sum(1)

            return [total + dot(t) for t, total in enumerate(dots)]

        result, (index, real) = gradients.get("weight"), self.places
        zeros = [] if result is None else [jnp.zeros(real.shape, result.dtype)] * len(self.rows)
        for t, total in enumerate(fold(blocks, one_block, zeros)):
            inside = self.rows[t] < self.arrays["x"].shape[1]
            self.gpu.store(
                gradients["weight"], (self.image, t, index), real, jnp.where(inside, total, 0)
            )


def places(points: Span, groups: int, group: Index, positions: int, k: Index) -> Span:
    """Where each point's sample is in the lists of taps."""
    return Span((points.indices * groups + group) * positions + k, points.real)


def _tilings(gpu: Gpu, out: Shaped, groups: int) -> tuple[Tiling, Tiling]:
    channels = Tiling.of(out.shape[2] // groups, gpu.channels)
    # With few channels, a tile takes more points.
    points = gpu.gathered_points * min(gpu.channels // channels.length, 4)
    return Tiling.of(out.shape[1], points), channels


def _gather(
    gpu: Gpu, wanted: Results, groups: int, positions: int, **arrays: Array
) -> dict[str, Array]:
    """A program owns a tile of the output in one group. Its sums stay in registers."""
    by_points, by_channels = _tilings(gpu, wanted["out"], groups)

    def gather(
        arrays: Refs, results: Refs, image: Index, row: Index, group: Index, block: Index
    ) -> None:
        points = by_points.span(row)
        channels = by_channels.span(block).shifted(group * by_channels.size)

        def add(k: Index, total: Array) -> Array:
            taps = Taps(gpu, arrays, image, places(points, groups, group, positions, k))
            return total + taps.interpolate(channels)

        zeros = jnp.zeros((by_points.length, by_channels.length), arrays["weight"].dtype)
        gpu.store(results["out"], *tile([image], points, channels), fold(positions, add, zeros))

    grid = len(arrays["x"]), by_points.count, groups, by_channels.count
    return gpu.run(gather, wanted, grid, arrays)


def _gather_back(
    gpu: Gpu, wanted: Results, groups: int, positions: int, **arrays: Array
) -> dict[str, Array]:
    """A program owns the taps of a tile of points in one group, and adds to x atomically."""
    by_points, by_channels = _tilings(gpu, arrays["out"], groups)
    dtype = next(iter(wanted.values())).dtype

    def gather_back(arrays: Refs, gradients: Refs, image: Index, row: Index, group: Index) -> None:
        points = by_points.span(row)

        def cotangent(block: Index) -> tuple[Span, Array]:
            channels = by_channels.span(block).shifted(group * by_channels.size)
            return channels, gpu.load(arrays["out"], *tile([image], points, channels)).astype(dtype)

        @each(positions)
        def pull_back_sample(k: Index) -> None:
            taps = Taps(gpu, arrays, image, places(points, groups, group, positions, k))
            taps.pull_back(gradients, by_channels.count, cotangent)

    grid = len(arrays["out"]), by_points.count, groups
    return gpu.run(gather_back, wanted, grid, arrays, zeroed=["x"])


def _forward(
    gpu: Gpu,
    options: GatherOptions,
    result: Result,
    *,
    coordinate_tangents: list[Array],
    **arrays: Array,
) -> Array:
    gather, wanted = partial(_gather, gpu), {"out": result}
    return through_listed_taps(gather, wanted, options.rule, coordinate_tangents, arrays)["out"]


def _backward(
    gpu: Gpu,
    options: GatherOptions,
    wanted: Results,
    *,
    coordinate_tangents: list[Array],
    **arrays: Array,
) -> Arrays:
    gather_back = partial(_gather_back, gpu)
    return through_listed_taps(gather_back, wanted, options.rule, coordinate_tangents, arrays)


KERNELS: Kernels = {"out": _forward, FUSED: _backward}
