"""Which of Winograd's outputs are accurate, and what replaces the others.

An output's error may be 1e-5 times its window's peak times the sum of its filter's magnitudes. So
a window of zeros gives the bias, and one that is much quieter than its tile is summed directly.
Only those outputs pay: sparse data, whose windows are empty or as loud as any, keeps its speed.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.geometry.convolution import Convolution
from jdnn.pallas.cpu.conv.winograd.peaks import noise, window_peaks
from jdnn.pallas.cpu.conv.winograd.plan import WinogradPlan
from jdnn.pallas.cpu.conv.winograd.tiling import FLOAT, WinogradTiling
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, each_index, fold, lanes_at, unravel, unsigned
from jdnn.typing import Index, Ref

# Where an output comes from, in order of cost.
TRANSFORM, BIAS, DIRECT = map(np.int32, range(3))
# How far an output's noise may exceed that of a tile that is everywhere as loud as its window, in
# units of the window's peak. With equal channels, whose rounding errors add up, a 3x3 then uses 0.8
# of its bound in `benchmarks.accuracy`, and with 64 it would use 1.6. A trained ResNet-50 has 0.05%
# of its outputs over this, and 0.3% of its gradients of x.
_SPARE_NOISE = 32


def has_zero_tap(cpu: Cpu, conv: Convolution, filters: Ref, group: Index) -> Array:
    """Whether a group's filters are masked. The first look at a tap mostly finds a weight."""
    outer, last = conv.order[:-1], conv.order[-1]
    lanes = 1 if last in "gk" else cpu.lanes(FLOAT)
    sizes = dict(zip(conv.order, conv.filter_shape, strict=True))
    sizes[last] = cdiv(sizes[last], lanes)
    looks = {letter: size for letter, size in sizes.items() if letter not in "gk"}

    def look(at: tuple[Array, Array]) -> tuple[Array, Array]:
        tap, n = at
        index = dict(zip(looks, unravel(n, [*looks.values()]), strict=True), g=group, k=tap)
        row = filters.reshape(*conv.filter_shape).at[*(index[letter] for letter in outer)]
        is_zero = (simd.load(row, index[last] * lanes, lanes).astype(FLOAT) == 0).all()
        return jnp.where(is_zero, tap, tap + 1), jnp.where(is_zero, n + 1, 0)

    count, start = math.prod(looks.values()), (jnp.int32(0), jnp.int32(0))
    tap, _ = lax.while_loop(lambda at: (at[0] < conv.taps) & (at[1] < count), look, start)
    return tap < conv.taps


class Repairs(NamedTuple):
    """Scratch for the outputs of a grid point's strips that do not come from the transforms."""

    origins: Ref  # [strip, column phase, row, pixel], from `judge`.
    costliest: Ref  # [strip], likewise.
    is_spoilt: Ref  # [strip]: whether all of this channel tile's outputs are summed directly.
    sums: Ref  # [strip, column phase, row, pixel, output], without the bias.

    @classmethod
    def of(cls, plan: WinogradPlan, strips: int) -> "Repairs":
        tiling = plan.tiling
        outputs = strips, tiling.target_step, tiling.size, tiling.phase_pixels
        return cls(
            scratch(np.int32, *outputs),
            scratch(np.int32, strips),
            scratch(np.int32, strips),
            scratch(FLOAT, *outputs, plan.outputs.width),
        )

    def judge(self, tiling: WinogradTiling, at: tuple[Index, Index, Index], peaks: Ref) -> None:
        """Fills a strip's origins. `at` is the first strip, one from there, and the row phase."""
        (first, strip, row_phase), gains = at, tiling.transforms.leaks.sum(1)
        count, step = tiling.phase_pixels, tiling.source_step
        down, across = (
            simd.constant(g, FLOAT) for g in (gains, np.tile(gains, tiling.strip_tiles))
        )

        def judge_row(index: Index, costliest: Array) -> Array:
            phase, row = unravel(index, (tiling.target_step, tiling.size))
            columns = lanes_at(tiling.source_column(phase, 0), step * (count + tiling.taps - 1))
            windows = peaks.at[lanes_at(step * row, tiling.window), columns]
            own = window_peaks(windows, tiling.window, count, step)
            allowed = (down[unsigned(row)] * across + _SPARE_NOISE) * own
            is_quiet = noise(tiling, peaks.at[:, columns], row) <= allowed
            origin = jnp.where(own == 0, BIAS, jnp.where(is_quiet, TRANSFORM, DIRECT))
            stored = tiling.stored(first + strip, (row_phase, phase), row)
            origin = jnp.where(lax.iota(jnp.int32, count) < stored, origin, TRANSFORM)
            self.origins[strip, phase, row] = origin
            return jnp.maximum(costliest, origin)

        rows = tiling.target_step * tiling.size
        self.costliest[strip] = fold(rows, judge_row, jnp.full(count, TRANSFORM)).max()

    def origin(self, strip: Index, *output: Index) -> Array:
        """Where an output comes from. With no output, the costliest origin in the strip."""
        judged = self.origins[strip, *output] if output else self.costliest[strip]
        return jnp.where(self.is_spoilt[strip] > 0, DIRECT, judged)

    def apply(self, tiling: WinogradTiling, strip: Index, bias: Ref, sums: Ref) -> None:
        """Overwrites a strip's `sums` [row, pixel, output] where they are not to be trusted."""
        width, step = bias.shape[0], tiling.target_step

        @each_index(step, tiling.size, tiling.phase_pixels)
        def repair_output(phase: Index, row: Index, pixel: Index) -> None:
            origin, into = self.origin(strip, phase, row, pixel), sums.at[row, pixel * step + phase]

            @pl.when(origin == BIAS)
            def take_bias() -> None:
                into[:width] = bias[:]

            @pl.when(origin == DIRECT)
            def take_direct_sum() -> None:
                into[:width] = bias[:] + self.sums[strip, phase, row, pixel]
