"""The gradients of a deformable convolution's x, offsets and mask, in one pass.

A grid point owns a band of x's rows in one slab, so it needs no atomics. It also owns the offsets
and the mask of that slab in its *home* tiles, which are those that lie over the band. It visits
other tiles as *guests* if their offsets reach the band, and multiplies only for the points that do.
"""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.geometry.deformation import Operand
from jdnn.geometry.options import DeformConvOptions
from jdnn.geometry.taps import Tap
from jdnn.pallas.cpu.deform_conv.layer import Layer
from jdnn.pallas.cpu.deform_conv.planes import stored_like
from jdnn.pallas.cpu.deform_conv.products import Task
from jdnn.pallas.cpu.deform_conv.taps import Moves, Pixels, Planner, TapLists
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.matmul.gemm import Rows
from jdnn.pallas.cpu.tiles.rows import each_index
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, chunk, clear, each, each_block, fold, lanes_at, quotient, within
from jdnn.typing import Arrays, GridPoint, Index, Lanes, Ref, Refs, Result, Results

# A count and a start.
Chunk = tuple[Index, Index]

# Columns to a block: enough to fill the GEMM's panels, and few enough to leave many slabs.
_DEPTH = 160
# Lines of x to a band. Points near its edge are multiplied twice, and more of them are if a block
# has several samples.
_THINNEST_BAND, _THINNEST_FOR_SEVERAL = 8, 24
# Every band reads all of its slab's offsets.
_MOST_BANDS = 32


def _band_count(layer: Layer, scatters: bool) -> int:
    threads, others = layer.cpu.threads, layer.images * layer.slabs
    if not scatters:
        return cdiv(layer.tiles, layer.cpu.chunk_size(layer.tiles, among=others))
    samples = layer.products.pieces * layer.products.positions
    thinnest = _THINNEST_BAND if samples == 1 else _THINNEST_FOR_SEVERAL
    to_balance = threads // math.gcd(threads, others) if others < 4 * threads else 1
    return min(to_balance, max(layer.deformation.sizes[0] // thinnest, 2), _MOST_BANDS)


def pull_back(cpu: Cpu, options: DeformConvOptions, wanted: Results, **operands: Operand) -> Arrays:
    layer = Layer(cpu, options, wanted, operands, _DEPTH)
    products, planner = layer.products, layer.planner(layer.slab_samples)
    sizes, scatters, has_slopes = options.deformation.sizes, "x" in wanted, set(wanted) != {"x"}
    bands, pixels = _band_count(layer, scatters), math.prod(sizes)
    height = cdiv(pixels, bands)
    bands = cdiv(pixels, height) if scatters else bands
    homes, has_guests = cdiv(layer.tiles, bands), scatters and bands > 1
    channels = products.pieces * products.pieces_per_group * products.length

    def deform_conv_back(
        ids: GridPoint,
        arrays: Refs,
        moves: Moves,
        gradients: Refs,
        lists: TapLists,
        slopes: Ref,
        listed: Ref,
        columns: Ref,
    ) -> None:
        image, slab, band = ids[0], ids[1], chunk(ids[2], height, pixels)
        if scatters:
            each(*band)(lambda row: clear(gradients["x"], (image, row), channels, slab * channels))

        def visit(index: Index) -> None:
            tile = layer.tile(image, index, slab * layer.slab_samples)
            is_home = jnp.asarray(quotient(index, homes) == ids[2])

            def point(n: Index) -> Index:
                return listed[n] if has_guests else n

            def pull_back_block(piece: Index, run: Index) -> None:
                block, count = (slab * products.pieces_per_group + piece, run), tile.points
                samples = products.pieces * products.positions, run * products.positions
                if has_guests:
                    count = _list_points(planner, lists, listed, count, samples, band, is_home)
                out = Rows(arrays["out"], layer.tile_size, lambda n: (image, tile.first + point(n)))
                cotangents = products.backward(Task(block, count, out, columns), arrays["filters"])

                def pull_back_sample(j: Index, n: Index, k: Index) -> None:
                    sample = point(n), samples[1] + j * products.positions + k
                    taps, (line, place) = planner.read(lists, *sample), planner.place(*sample)

                    @each_block(products.length, cpu.vector_block(products.dtype, 2))
                    def pull_back_lanes(lanes: Lanes) -> None:
                        given, at = cotangents(n, j, k, lanes), products.channels(block, j, lanes)
                        if has_slopes:
                            dots = _dots(cpu, layer.pixels(arrays["x"], image), taps, at, given)
                            slopes[line, lanes_at(place * len(taps), len(taps))] += dots
                        if scatters:
                            _scatter(gradients["x"], image, band, taps, at, given)

                each_index(products.pieces, count, products.positions)(pull_back_sample)

            def pull_back_tile() -> None:
                planner.plan(moves, tile, lists, to_sample=False)
                if has_slopes:
                    each(slopes.shape[0])(lambda line: clear(slopes, (line,), slopes.shape[1]))
                each_index(products.pieces_per_group, products.blocks[1])(pull_back_block)
                if has_slopes:
                    pl.when(is_home)(lambda: planner.pull_back(moves, tile, slopes, gradients))

            is_guest = has_guests and _reaches(planner.extent(moves, tile), band, sizes)
            pl.when(is_home | is_guest)(pull_back_tile)

        each(*((layer.tiles, 0) if has_guests else chunk(ids[2], homes, layer.tiles)))(visit)

    def stored(name: str, like: Result) -> Result:
        if name == "x":
            return Result((layer.images, pixels, layer.slabs * channels), products.dtype)
        return Result(
            like.shape[:3] if layer.planar else (like.shape[0], *like.shape[2:]), like.dtype
        )

    arrays = {"out": layer.cotangent(), **({"x": layer.x()} if has_slopes else {})}
    arrays["filters"] = products.pack(layer.arrays["filters"], transposed=True)
    gradients = cpu.run(
        deform_conv_back,
        {name: stored(name, like) for name, like in wanted.items()},
        (layer.images, layer.slabs, bands),
        (arrays, layer.moves()),
        (
            planner.lists(),
            planner.slopes(),
            scratch(jnp.int32, layer.tile_size),
            products.columns(layer.tile_size),
        ),
    )
    if scatters:
        gradients["x"] = stored_like(cpu, gradients["x"], wanted["x"])
    return gradients


def _reaches(extent: tuple[Array, Array], band: Chunk, sizes: Sequence[int]) -> Array:
    """Whether a sample within these bounds along the first axis can have a tap in the band."""
    (count, start), (low, high), line = band, extent, math.prod(sizes[1:])
    first, last = (
        jnp.asarray(quotient(row, line), low.dtype) for row in (start, start + count - 1)
    )
    return (high >= first - 1) & (low < last + 1)


def _list_points(
    planner: Planner,
    lists: TapLists,
    listed: Ref,
    points: Index,
    samples: Chunk,
    band: Chunk,
    everyone: Array,
) -> Array:
    """Lists and counts the points that have a tap in the band, among those of some samples."""

    def consider(i: Index, count: Array) -> Array:
        def or_sample(k: Index, hit: Array) -> Array:
            hits = (within(row, *band) for row, _ in planner.read(lists, i, samples[1] + k))
            return functools.reduce(jnp.logical_or, hits, hit)

        listed[count] = jnp.asarray(i).astype(listed.dtype)
        hit = lax.cond(everyone, lambda: everyone, lambda: fold(samples[0], or_sample, everyone))
        return count + hit.astype(jnp.int32)

    return fold(points, consider, jnp.int32(0))


def _dots(cpu: Cpu, x: Pixels, taps: Sequence[Tap], channels: Lanes, given: Array) -> Array:
    """Each tap's pixel times a cotangent. They are summed together, which takes fewer shuffles.

    The gradient of a tap that is outside is never used, so the row's clamp is enough.
    """
    width = min(cpu.lanes(given.dtype), pl.next_power_of_2(channels.size))
    zeros = [jnp.zeros(spare, given.dtype) for spare in [-channels.size % width] if spare]

    def one_vector(row: Array) -> Array:
        products = jnp.concatenate([x.read(row, channels).astype(given.dtype) * given, *zeros])
        return functools.reduce(jnp.add, jnp.split(products, len(products) // width))

    sums = jnp.concatenate([one_vector(simd.clamped(row)) for row, _ in taps])
    while len(sums) > len(taps):
        sums = jnp.add(*simd.deinterleave(sums, 2))
    return sums


def _scatter(
    gradient: Ref, image: Index, band: Chunk, taps: Sequence[Tap], channels: Lanes, given: Array
) -> None:
    def add(row: Array, weight: Array) -> None:
        gradient[image, row, channels] += weight * given

    for row, weight in taps:
        pl.when(within(row, *band) & (weight != 0))(functools.partial(add, row, weight))
