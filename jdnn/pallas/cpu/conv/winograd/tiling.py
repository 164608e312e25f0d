"""How Winograd's schedule cuts a 2-D convolution into tiles, and transforms them.

A stride splits each axis into phases, and each phase is a convolution of stride 1 with `taps` 2
or 3. A strided convolution sums its phases, and a transposed one interleaves them.

In a 3x3 of stride 2 the second phase is short: its last tap counts as 0. So does the last point of
its transformed filters, whose GEMMs are left out.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jdnn.geometry import winograd
from jdnn.geometry.convolution import Convolution
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.matmul.microkernel import Microkernel, microkernel
from jdnn.pallas.cpu.tiles.runs import ChannelTiles, Run
from jdnn.pallas.cpu.tuning import winograd as tuning
from jdnn.pallas.loops import cdiv, each, each_index, even_chunk, lanes_at, round_up, unravel
from jdnn.typing import Index, Lanes, Ref, Shape, Shaped

FLOAT = np.dtype(np.float32)
# Taps, stride and dilation.
_KERNELS = {(3, 1, 1), (4, 2, 1), (6, 2, 1)}
_SHORT_KERNEL = 3, 2, 1


def fits(conv: Convolution, source: Shaped, *, takes_short_phase: bool = False) -> bool:
    """Whether there are transforms for a kernel. Float64 asks for accuracy, and never fits."""
    kinds = {(axis.taps, axis.stride, axis.dilation) for axis in conv.axes}
    known = _KERNELS | ({_SHORT_KERNEL} if takes_short_phase and not conv.transposed else set())
    is_square = len(conv.axes) == 2 and len(kinds) == 1 and kinds <= known
    return is_square and source.dtype != np.float64 and math.prod(conv.filter_shape) < 2**31


@dataclasses.dataclass(frozen=True)
class WinogradTiling:
    """A tile is `size` by `size` target pixels of one phase. A strip is some tiles of one row."""

    cpu: Cpu
    conv: Convolution
    images: int
    size: int

    @classmethod
    def cheapest(
        cls, cpu: Cpu, conv: Convolution, images: int, filter_cost: int, points: float = math.inf
    ) -> "WinogradTiling":
        """Large tiles save the most products, but overhang small maps and enlarge the filters."""
        of_size = functools.partial(cls, cpu, conv, images)
        sizes = range(2, int(min(points, winograd.MOST_PRODUCTS)) - of_size(2).taps + 2)
        return min(map(of_size, sizes), key=lambda tiling: tiling.cost(filter_cost))

    @property
    def tile_cost(self) -> int:
        """The cost of one number of a transformed tile."""
        return tuning.TILE_COST if self.cpu.target.vector_bytes > 32 else tuning.NARROW_TILE_COST

    def cost(self, filter_cost: int) -> float:
        """The time for one pair of an input and an output, in multiply-adds of a GEMM.

        `filter_cost` is that of one number of the transformed filters.
        """
        conv, tiles = self.conv, self.strips * self.strip_tiles
        of_source = (self.stride * self.points) ** 2 / conv.outputs
        of_products = (self.target_step * self.points) ** 2 / conv.inputs
        transforms = self.tile_cost * tiles * (of_source + of_products)
        return self.gemms * (tiles + filter_cost) + transforms

    def beats_direct(self, cost: float) -> bool:
        """Whether a `cost` is below that of the sums as they are defined."""
        conv, pixels = self.conv, self.images * math.prod(axis.input for axis in self.conv.axes)
        fills_vectors = min(conv.inputs, conv.outputs) >= self.cpu.lanes(FLOAT)
        return fills_vectors and cost < pixels * conv.taps

    @property
    def stride(self) -> int:
        return self.conv.axes[0].stride

    @property
    def source_step(self) -> int:
        return 1 if self.conv.transposed else self.stride

    @property
    def target_step(self) -> int:
        return self.stride if self.conv.transposed else 1

    @property
    def taps(self) -> int:
        return cdiv(self.conv.axes[0].taps, self.stride)

    @property
    def has_short_phase(self) -> bool:
        return self.conv.axes[0].taps % self.stride > 0

    @property
    def gemms(self) -> int:
        """How many GEMMs there are: one for each point of each phase."""
        return (self.stride * self.points - self.has_short_phase) ** 2

    def used(self, count: int, phase: Index) -> Index:
        """How many of a phase's `count` taps or points are not always 0. Those come first."""
        return count - phase if self.has_short_phase else count

    @property
    def points(self) -> int:
        """The side of a transformed tile."""
        return self.size + self.taps - 1

    @functools.cached_property
    def transforms(self) -> winograd.Transforms:
        return winograd.transforms(self.size, self.taps)

    @property
    def strip_tiles(self) -> int:
        across = cdiv(self.conv.target[1], self.size * self.target_step)
        return even_chunk(across, tuning.STRIP_PIXELS // self.size)

    @property
    def strip_grid(self) -> tuple[int, int, int]:
        (height, width), side = self.conv.target, self.size * self.target_step
        return self.images, cdiv(height, side), cdiv(width, side * self.strip_tiles)

    @property
    def strips(self) -> int:
        return math.prod(self.strip_grid)

    @property
    def phase_pixels(self) -> int:
        """The target pixels across a strip, in one phase."""
        return self.size * self.strip_tiles

    @property
    def source_pixels(self) -> int:
        """The source pixels across a strip, in all phases."""
        one_phase = self.phase_pixels + self.taps - 1
        return self.source_step * one_phase + self.target_step - 1

    @property
    def target_pixels(self) -> int:
        return self.target_step * self.phase_pixels

    @property
    def window(self) -> int:
        """The side of the square of source pixels that one target pixel reads."""
        return self.taps if self.conv.transposed else self.conv.axes[0].taps

    def shift(self, axis: int, phase: Index) -> Index:
        """The source pixel under a phase's first tap, at its first target pixel."""
        low = self.conv.axes[axis].low
        return (phase + low) // self.stride - self.taps + 1 if self.conv.transposed else phase - low

    def tap(self, phases: Sequence[Index], taps: Sequence[Index]) -> Index:
        """The flat index in the kernel of one of a phase's taps."""
        row, column = (
            (phase + axis.low) % self.stride + self.stride * (self.taps - 1 - tap)
            if self.conv.transposed
            else phase + self.stride * tap
            for axis, phase, tap in zip(self.conv.axes, phases, taps, strict=True)
        )
        return row * self.conv.axes[1].taps + column

    def source_run(self, strip: Index, row_phase: Index, row: Index) -> Run:
        image, down, across = unravel(strip, self.strip_grid)
        top = self.source_step * (down * self.size + row) + self.shift(0, row_phase)
        left = self.source_step * across * self.phase_pixels + self.shift(1, 0)
        return Run(image, 0, top, left, self.source_pixels)

    def target_run(self, strip: Index, row_phase: Index, row: Index) -> Run:
        image, down, across = unravel(strip, self.strip_grid)
        top = self.target_step * (down * self.size + row) + row_phase
        return Run(image, 0, top, across * self.target_pixels, self.target_pixels)

    def stored(self, strip: Index, phases: Sequence[Index], row: Index) -> Array:
        """How many of the pixels that a row of a strip has in one phase lie in the target."""
        (height, width), run = self.conv.target, self.target_run(strip, phases[0], row)
        count = cdiv(width - run.start - phases[1], self.target_step)
        return jnp.where(run.row < height, jnp.minimum(count, self.phase_pixels), 0)

    def source_column(self, phase: Index, pixel: Index) -> Index:
        """Where a pixel of one phase is in a source run."""
        return self.source_step * pixel + self.shift(1, phase) - self.shift(1, 0)

    def source_buffer(self, channels: ChannelTiles) -> Ref:
        """Scratch for a strip's source runs in one row phase."""
        return channels.buffer(FLOAT, self.points, pixels=self.source_pixels)

    def transform_source(
        self,
        channels: ChannelTiles,
        rows: Ref,
        store: Callable[[Index, Index, int, Index, Lanes, Array], None],
    ) -> None:
        """Bᵀ·tile·B for a strip's source runs, which it overwrites.

        Calls `store(column phase, row, column, tile, lanes, vector)`. Tiles overlap, so the
        vertical pass is made first, and once for each pixel.
        """
        points = range(self.points)

        @each_vector(channels, self.source_pixels)
        def transform_down(pixel: Index, lanes: Lanes) -> None:
            column = [rows[row, pixel, lanes] for row in points]
            for row, vector in enumerate(combine(self.transforms.pixels, column)):
                rows[row, pixel, lanes] = vector

        @each_vector(channels, self.stride, self.points, self.strip_tiles)
        def transform_across(phase: Index, row: Index, tile: Index, lanes: Lanes) -> None:
            span = self.source_step * (self.points - 1) + 1
            window = rows.at[row, lanes_at(self.source_column(phase, tile * self.size), span)]
            pixels = [window[self.source_step * k, lanes] for k in points]
            for column, vector in enumerate(combine(self.transforms.pixels, pixels)):
                store(phase, row, column, tile, lanes, vector)


def cut_outputs(cpu: Cpu, conv: Convolution) -> tuple[ChannelTiles, Microkernel]:
    """Channel tiles of outputs that are whole panels, and the microkernel for those."""
    kernel = microkernel(cpu, FLOAT)
    panel = round_up(even_chunk(conv.outputs, kernel.width), kernel.lanes)
    panels = even_chunk(cdiv(conv.outputs, panel), tuning.CHANNEL_TILE // panel)
    return ChannelTiles(cpu, conv.groups, conv.outputs, panels * panel), kernel.with_width(panel)


def tiles_shape(tiling: WinogradTiling, tiles: int, width: int) -> Shape:
    """[point, tile, channel]. An odd number of tiles spreads points over the cache's sets."""
    return tiling.points**2, tiles | 1, width


def each_vector(channels: ChannelTiles, *counts: Index) -> Callable[[Callable[..., None]], None]:
    """`each_index`, with an innermost loop over the vectors of a channel tile."""
    lanes = channels.cpu.lanes(FLOAT)
    vectors = each(cdiv(channels.width, lanes))

    def decorate(body: Callable[..., None]) -> None:
        each_index(*counts)(lambda *at: vectors(lambda k: body(*at, lanes_at(k * lanes, lanes))))

    return decorate


def combine(matrix: np.ndarray, vectors: Sequence[Array]) -> list[Array]:
    """`matrix @ vectors`. A term with the factor 1 goes first, so that the others are FMAs."""

    def dot(row: np.ndarray) -> Array:
        order = sorted(np.flatnonzero(row).tolist(), key=lambda k: row[k] != 1)
        terms = (vectors[k] if row[k] == 1 else float(row[k]) * vectors[k] for k in order)
        return functools.reduce(jnp.add, terms)

    return list(map(dot, matrix))
