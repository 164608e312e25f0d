"""`forms.ROI_SUM`, `forms.ROI_MAX` and `forms.ROI_PICK`.

A program owns a tile of consecutive bins x channels. It loads their runs once, and steps through
their samples together; bins of one box have the same number of them.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import RoiMaxOptions, RoiSumOptions
from jdnn.geometry.roi_bins import bilinear, empty_sum, has_slope, neighbours, unit_terms
from jdnn.geometry.roi_blocks import on_channels_last
from jdnn.geometry.roi_search import Search, with_terms_gradients
from jdnn.geometry.taps import Tap
from jdnn.pallas.gpu.device import Gpu, Span, TileIndex, Tiling, tile
from jdnn.pallas.loops import Carry, fold, quotient
from jdnn.typing import FUSED, Arrays, Index, Ref, Refs, Result, Results, Shape


class _Bins:
    """A tile of bins. Per-bin values are columns, which broadcast against channels."""

    def __init__(self, gpu: Gpu, arrays: Refs, set_: Index, bins: Span, x_shape: Shape):
        self.gpu, self.arrays, self.set, self.bins = gpu, arrays, set_, bins
        self.sizes = x_shape[2:4]
        height, width = arrays["runs_y"].shape[2], arrays["runs_x"].shape[2]
        line = quotient(bins.indices, width)
        self.box = quotient(line, height)
        self.place = {"y": line - self.box * height, "x": bins.indices - line * width}
        self.image = gpu.load(arrays["image"], (set_, self.box), bins.real)[:, None]
        self.runs = [self.triple("runs", axis) for axis in "yx"]
        self.counts = [run[2].astype(jnp.int32) for run in self.runs]

    def triple(self, name: str, axis: str) -> list[Array]:
        ref, at = self.arrays[f"{name}_{axis}"], (self.set, self.box, self.place[axis])
        return [self.gpu.load(ref, (*at, k), self.bins.real)[:, None] for k in range(3)]

    def taps(self, terms: Sequence[Sequence[Array]], *sample: Index) -> list[tuple[Tap, Tap]]:
        return [
            neighbours(*axis) for axis in zip(self.runs, terms, sample, self.sizes, strict=True)
        ]

    def pixel(
        self, live: Array, channels: Span, row: Array, column: Array
    ) -> tuple[TileIndex, Array]:
        index = self.set, self.image, row, column, channels.indices[None, :]
        return index, live & channels.real[None, :]

    def reader(self, live: Array, channels: Span) -> Callable[[Array, Array], Array]:
        x = self.arrays["x"]
        return lambda *at: self.gpu.load(x, *self.pixel(live, channels, *at)).astype(
            accumulator_type(x)
        )

    def cotangent(self, channels: Span) -> Array:
        out = self.arrays["out"]
        return self.gpu.load(out, *tile([self.set], self.bins, channels)).astype(
            accumulator_type(out)
        )

    def fold(self, step: Callable[[Index, Index, Array, Carry], Carry], carry: Carry) -> Carry:
        """Folds `step(t, s, live, carry)` over the samples, in row-major order."""
        count_y, count_x = self.counts
        most_y, most_x = (jnp.where(count_y * count_x > 0, count, 0).max() for count in self.counts)

        def one_row(t: Index, carry: Carry) -> Carry:
            return fold(most_x, lambda s, c: step(t, s, (t < count_y) & (s < count_x), c), carry)

        return fold(most_y, one_row, carry)


def _run(
    gpu: Gpu,
    body: Callable[..., None],
    wanted: Results,
    out_shape: Shape,
    arrays: Arrays,
) -> Arrays:
    """Runs `body(bins, channels, **refs)` on every tile, with bins flattened: [B, bins, C]."""
    sets, boxes, height, width, channels = out_shape
    by_bins = Tiling.of(boxes * height * width, gpu.gathered_points)
    by_channels, x_shape = Tiling.of(channels, gpu.channels), (wanted | arrays)["x"].shape
    arrays |= {
        k: lax.collapse(arrays[k], 1, 4) for k in ("out", "argmax", "initial") if k in arrays
    }

    def kernel(arrays: Refs, results: Refs, set_: Index, row: Index, block: Index) -> None:
        bins = _Bins(gpu, arrays, set_, by_bins.span(row), x_shape)
        body(bins, by_channels.span(block), **results)

    kernel.__name__, grid = body.__name__, (sets, by_bins.count, by_channels.count)
    likes = {
        name: Result((sets, by_bins.size, channels), like.dtype)
        if name in ("out", "argmax")
        else Result(like.shape, accumulator_type(like))
        for name, like in wanted.items()
    }
    return gpu.run(kernel, likes, grid, arrays, zeroed=["x", "terms"])


def _sum(gpu: Gpu, options: RoiSumOptions, result: Result, **arrays: Array) -> Array:
    def roi_sum(bins: _Bins, channels: Span, out: Ref) -> None:
        terms = [bins.triple("terms", axis) for axis in "yx"]
        index, mask = tile([bins.set], bins.bins, channels)

        def add(t: Index, s: Index, live: Array, total: Array) -> Array:
            return total + bilinear(bins.reader(live, channels), *bins.taps(terms, t, s))

        blank = jnp.broadcast_to(empty_sum(terms[0][0], terms[1][0]), mask.shape)
        gpu.store(out, index, mask, bins.fold(add, blank))

    return _run(gpu, roi_sum, {"out": result}, result.shape, arrays)["out"]


def _input_gradient(gpu: Gpu, options: RoiSumOptions, result: Result, **arrays: Array) -> Array:
    def roi_sum_dx(bins: _Bins, channels: Span, x: Ref) -> None:
        terms, cotangent = [bins.triple("terms", axis) for axis in "yx"], bins.cotangent(channels)

        def scatter(t: Index, s: Index, live: Array, _: None) -> None:
            for (row, down), (column, across) in itertools.product(*bins.taps(terms, t, s)):
                gpu.add(x, *bins.pixel(live, channels, row, column), cotangent * (down * across))

        bins.fold(scatter, None)

    return _run(gpu, roi_sum_dx, {"x": result}, arrays["out"].shape, arrays)["x"]


def _terms_gradient(
    axis: str, gpu: Gpu, options: RoiSumOptions, result: Result, **arrays: Array
) -> Array:
    def roi_sum_dterms(bins: _Bins, channels: Span, terms: Ref) -> None:
        other = bins.triple("terms", "x" if axis == "y" else "y")
        cotangent = bins.cotangent(channels)
        one = jnp.ones_like(other[0])
        units = unit_terms(one)

        def add(t: Index, s: Index, live: Array, sums: list[Array]) -> list[Array]:
            read = bins.reader(live, channels)

            def dot(row: Array, column: Array) -> Array:
                return (read(row, column) * cotangent).sum(1)[:, None]

            def part(unit: list[Array]) -> Array:
                taps = bins.taps((unit, other) if axis == "y" else (other, unit), t, s)
                return jnp.where(live & has_slope(taps["yx".index(axis)]), bilinear(dot, *taps), 0)

            return [total + part(unit) for total, unit in zip(sums, units, strict=True)]

        for k, total in enumerate(bins.fold(add, [0 * one] * 3)):
            gpu.add(terms, (bins.set, bins.box, bins.place[axis], k), bins.bins.real, total.sum(1))

    return _run(gpu, roi_sum_dterms, {"terms": result}, arrays["out"].shape, arrays)["terms"]


def _search(gpu: Gpu, options: RoiMaxOptions, wanted: Results, **arrays: Array) -> Arrays:
    def roi_max(bins: _Bins, channels: Span, **results: Ref) -> None:
        index, mask = tile([bins.set], bins.bins, channels)
        initial = gpu.load(bins.arrays["initial"], (bins.set, bins.bins.indices), bins.bins.real)
        search = Search(bins.runs, bins.sizes, options, initial.dtype)

        def compare(t: Index, s: Index, live: Array, state: list[Array]) -> list[Array]:
            value = search.value(bins.reader(live, channels), t, s)
            return search.advance(state, jnp.where(live, value, -jnp.inf), t, s)

        start = [jnp.broadcast_to(part, mask.shape) for part in search.start(initial[:, None])]
        found = dict(zip(("out", "argmax"), bins.fold(compare, start), strict=True))
        for name, ref in results.items():
            gpu.store(ref, index, mask, found[name])

    return _run(gpu, roi_max, wanted, wanted["out"].shape, arrays)


def _pick(name: str, gpu: Gpu, options: RoiMaxOptions, result: Result, **arrays: Array) -> Array:
    dtype = accumulator_type(result)

    def roi_pick(bins: _Bins, channels: Span, **results: Ref) -> None:
        index, mask = tile([bins.set], bins.bins, channels)
        search = Search(bins.runs, bins.sizes, options, dtype)
        t, s, found = search.locate(gpu.load(bins.arrays["argmax"], index, mask))
        terms = [bins.triple("terms", axis) for axis in "yx"] if options.interpolated else None
        taps = search.taps(t, s, terms)
        found &= has_slope(taps[0]) & has_slope(taps[1])
        if name == "out":
            value = bilinear(bins.reader(found, channels), *taps)
            return gpu.store(results["out"], index, mask, jnp.where(found, value, 0))
        cotangent = bins.cotangent(channels)
        for (row, down), (column, across) in itertools.product(*taps):
            pixel = bins.pixel(found, channels, row, column)
            gpu.add(results["x"], *pixel, cotangent * (down * across))

    return _run(gpu, roi_pick, {name: result}, arrays["argmax"].shape, arrays)[name]


SUM_KERNELS = on_channels_last(
    {
        "out": _sum,
        "x": _input_gradient,
        "terms_y": functools.partial(_terms_gradient, "y"),
        "terms_x": functools.partial(_terms_gradient, "x"),
    }
)
MAX_KERNELS = on_channels_last({FUSED: _search})
PICK_KERNELS = with_terms_gradients(
    *on_channels_last({name: functools.partial(_pick, name) for name in ("out", "x")}).values()
)
