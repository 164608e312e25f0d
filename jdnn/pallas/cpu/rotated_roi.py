"""`forms.ROTATED_ROI_SUM` on the CPU, where each bin loops over its own samples and no further.

The taps of a vector of a bin's samples are listed in L1, and then read with lanes along the
channels. Other layouts are copied to channels-last and back.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry import taps
from jdnn.geometry.options import RotatedRoiOptions
from jdnn.geometry.rotated_roi import sample_positions
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.tiles.bands import Bands
from jdnn.pallas.cpu.tiles.layouts import with_block
from jdnn.pallas.cpu.tiles.sampling import add_up
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, clear, dot, each, each_block, each_index, fold, shifted, unravel
from jdnn.typing import GridPoint, Index, Kernels, Lanes, Ref, Refs, Result

_TAPS = 4
_LATTICE = range(6)
# A set, a box and a bin.
Bin = tuple[Index, Index, Index]


class _Samples(NamedTuple):
    """What says where bins sample, by the operands' names, and scratch for a vector's taps."""

    options: RotatedRoiOptions
    refs: Refs
    rows: Ref
    weights: Ref

    @staticmethod
    def buffers(cpu: Cpu, options: RotatedRoiOptions, share: Array) -> list[Ref]:
        lanes = min(cpu.lanes(share.dtype), options.most_samples or cpu.lanes(share.dtype))
        return [scratch(dtype, _TAPS, lanes) for dtype in (jnp.uint32, share.dtype)]

    @property
    def lanes(self) -> int:
        return self.rows.shape[1]

    def vectors(self, at: Bin) -> Index:
        """At least one, so that a bin with no samples is visited too."""
        if self.options.most_samples == self.lanes:
            return 1
        return jnp.maximum(cdiv(self.refs["samples"][at], self.lanes), 1)

    def live(self, at: Bin, vector: Index) -> Array:
        return jnp.minimum(self.refs["samples"][at] - vector * self.lanes, self.lanes)

    def lattice(self, ref: Ref, at: Bin) -> list[Array]:
        return [jnp.full(self.lanes, ref[*at[:2], k, at[2]]) for k in _LATTICE]

    def taps_of(self, at: Bin, vector: Index, lattice: list[Array]) -> taps.Taps:
        number = vector * self.lanes + lax.iota(jnp.int32, self.lanes)
        own = (jnp.full(self.lanes, self.refs[key][at[:2]]) for key in ("share", "image", "level"))
        share, *place = own

        def rule(lattice: list[Array], scale: Array, number: Array) -> taps.Taps:
            position = sample_positions(lattice, number, self.refs["columns"][at])
            return self.options.rule([*position, *place], scale, number)

        tangents = [
            self.lattice(ref, at) for ref in jax.tree.leaves(self.refs["coordinate_tangents"])
        ]
        share = jnp.where(number < self.refs["samples"][at], share, 0)
        return taps.apply(rule, number, tangents, lattice, share)

    def each_vector(self, at: Bin) -> Callable[[Callable[[Index, Array], None]], None]:
        """Lists each vector's taps, and runs the decorated function on its index and its length."""

        def one_vector(body: Callable[[Index, Array], None], vector: Index) -> None:
            listed = self.taps_of(at, vector, self.lattice(self.refs["coordinates"], at))
            for t, (weight, row) in enumerate(zip(*listed, strict=True)):
                self.weights[t], self.rows[t] = weight, row
            body(vector, self.live(at, vector))

        return lambda body: each(self.vectors(at))(functools.partial(one_vector, body))


def _channels_last(cpu: Cpu, maps: Array) -> Array:
    """From [B, N, blocks, pixels, block] to [B, (N, pixels), channels]."""
    channels = maps.shape[2] * maps.shape[4]
    return with_block(cpu, lax.collapse(maps, 0, 2), channels).reshape(len(maps), -1, channels)


def _run_channels_last(cpu: Cpu, result: Result, launch: Callable[[Result], Array]) -> Array:
    """The reverse of `_channels_last`, for what a kernel gives."""
    sets, items, blocks, pixels, block = result.shape
    flat = launch(Result((sets, items * pixels, blocks * block), result.dtype))
    return with_block(cpu, flat.reshape(sets * items, 1, pixels, blocks * block), block)


def _over_bins(
    cpu: Cpu,
    options: RotatedRoiOptions,
    visit: Callable[..., None],
    result: Result,
    maps: list[Array],
    arrays: dict[str, Array],
    *buffers: Ref,
) -> Array:
    """Calls `visit(samples, bin, *maps, result, *buffers)`. A grid point owns a run of boxes."""
    sets, boxes, bins = arrays["samples"].shape
    bands = Bands.for_threads(cpu, sets * boxes, among=1, per_thread=8)

    def kernel(ids: GridPoint, refs: Refs, maps: list[Ref], out: Ref, *own: Ref) -> None:
        @each(*bands.rows(ids[0]))
        def one_box(number: Index) -> None:
            samples, box = _Samples(options, refs, *own[:2]), unravel(number, (sets, boxes))
            each(bins)(lambda bin_: visit(samples, (*box, bin_), *maps, out, *own[2:]))

    kernel.__name__ = visit.__name__
    own = *_Samples.buffers(cpu, options, arrays["share"]), *buffers
    return cpu.run(
        kernel, result, (bands.count,), (arrays, [_channels_last(cpu, m) for m in maps]), own
    )


def _forward(
    cpu: Cpu, options: RotatedRoiOptions, result: Result, x: Array, **arrays: Array
) -> Array:
    """Up to 8 registers of channels add up a vector of samples. Between those, sums lie in L1."""
    (_, _, blocks, bins, block), dtype = result.shape, accumulator_type(x)

    def sum_lattices(samples: _Samples, at: Bin, x: Ref, out: Ref, sums: Ref) -> None:
        def tap(k: Index, t: Index) -> taps.Tap:
            return samples.rows[t, k], samples.weights[t, k]

        @samples.each_vector(at)
        def add_vector(vector: Index, live: Array) -> None:
            @each_block(blocks * block, cpu.vector_block(dtype))
            def add_lanes(lanes: Lanes) -> None:
                def pixel(row: Array) -> Array:
                    return x[at[0], simd.clamped(row), lanes]

                total = add_up(pixel, x.shape[1], jnp.zeros(lanes.size, dtype), (live, _TAPS), tap)
                if options.most_samples != samples.lanes:
                    total = lax.cond(vector > 0, lambda: total + sums[lanes], lambda: total)
                    sums[lanes] = total
                out[at[0], at[1] * bins + at[2], lanes] = total.astype(out.dtype)

    def launch(flat: Result) -> Array:
        sums = scratch(dtype, blocks * block)
        return _over_bins(cpu, options, sum_lattices, flat, [x], arrays, sums)

    return _run_channels_last(cpu, result, launch)


def _lattice_gradient(
    cpu: Cpu, options: RotatedRoiOptions, result: Result, x: Array, out: Array, **arrays: Array
) -> Array:
    """Each tap's dot product with the cotangent is the gradient of its weight."""
    (_, _, blocks, bins, block), dtype = out.shape, accumulator_type(x)

    def slope_lattices(samples: _Samples, at: Bin, x: Ref, out: Ref, gradient: Ref) -> None:
        lattice, dots = samples.lattice(samples.refs["coordinates"], at), samples.weights

        def add_vector(vector: Index, totals: list[Array]) -> list[Array]:
            listed = functools.partial(samples.taps_of, at, vector)
            _, pull_back, rows = jax.vjp(listed, lattice, has_aux=True)
            for t, row in enumerate(rows):
                samples.rows[t], dots[t] = row, jnp.zeros(samples.lanes, dtype)

            @each_index(samples.live(at, vector), _TAPS)
            def multiply(k: Index, t: Index) -> None:
                pixel = x.at[at[0], simd.clamped(samples.rows[t, k])]
                cotangent = out.at[at[0], at[1] * bins + at[2]]

                def product(lanes: Lanes) -> Array:
                    return pixel[lanes].astype(dtype) * cotangent[lanes].astype(dtype)

                dots[t, k] = dot(blocks * block, cpu.vector_block(dtype, 3), product)

            return list(map(jnp.add, totals, *pull_back([dots[t] for t in range(_TAPS)])))

        totals = fold(samples.vectors(at), add_vector, list(map(jnp.zeros_like, lattice)))
        for k, total in enumerate(totals):
            gradient[*at[:2], k, at[2]] = total.sum()

    return _over_bins(cpu, options, slope_lattices, result, [x, out], arrays)


def _input_gradient(
    cpu: Cpu, options: RotatedRoiOptions, result: Result, out: Array, **arrays: Array
) -> Array:
    """A grid point owns some channels of all the images, and adds every tap to them in order."""
    (sets, boxes, blocks, bins, block), dtype = out.shape, accumulator_type(result)
    channels, step = blocks * block, cpu.vector_block(dtype, accumulators=2)
    width = Bands.for_threads(cpu, channels, among=sets, per_thread=1, multiple=step).height

    def spread_lattices(ids: GridPoint, refs: Refs, out: Ref, x: Ref, *buffers: Ref) -> None:
        samples, (b, part) = _Samples(options, refs, *buffers), ids

        def spread(size: int) -> None:
            each(x.shape[1])(lambda row: clear(x, (b, row), size, part * width))

            @each_index(boxes, bins)
            def one_bin(box: Index, bin_: Index) -> None:
                @samples.each_vector((b, box, bin_))
                def add_vector(_: Index, live: Array) -> None:
                    @each_block(size, cpu.vector_block(dtype))
                    def add_lanes(lanes: Lanes) -> None:
                        lanes = shifted(lanes, part * width)
                        cotangent = out[b, box * bins + bin_, lanes].astype(dtype)

                        @each_index(live, _TAPS)
                        def add_tap(k: Index, t: Index) -> None:
                            row, weight = samples.rows[t, k], samples.weights[t, k]

                            @pl.when((row < x.shape[1]) & (weight != 0))
                            def add() -> None:
                                x[b, row, lanes] += weight * cotangent

        for size, is_own in (
            (width, part < channels // width),
            (channels % width, part == channels // width),
        ):
            if 0 < size <= channels:
                pl.when(is_own)(functools.partial(spread, size))

    def launch(flat: Result) -> Array:
        grid, buffers = (
            (sets, cdiv(channels, width)),
            _Samples.buffers(cpu, options, arrays["share"]),
        )
        return cpu.run(spread_lattices, flat, grid, (arrays, _channels_last(cpu, out)), buffers)

    return _run_channels_last(cpu, Result(result.shape, dtype), launch)


KERNELS: Kernels = {"out": _forward, "x": _input_gradient, "coordinates": _lattice_gradient}
