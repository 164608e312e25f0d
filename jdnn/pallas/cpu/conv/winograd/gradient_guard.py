"""Which strips may add to the filters' gradient through Winograd's transforms.

A tap's gradient is a sum over pairs of a pixel and a cotangent. The transforms multiply everything
in a tile by everything else, so a strip is safe only if all of that is small beside each tap's own
pairs. Other strips are summed directly, and as they are mostly sparse, pairs with a zero are left
out.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.conv.winograd.peaks import every, noise, read_with_peaks, window_peaks
from jdnn.pallas.cpu.conv.winograd.tiling import FLOAT, WinogradTiling
from jdnn.pallas.cpu.device import scratch
from jdnn.pallas.cpu.tiles.runs import ChannelTiles
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, each, fold, lanes_at, unravel, within
from jdnn.typing import Index, Lanes, Ref

# The most noise for each unit of a tap's own terms. Even data has 85 in the largest tiles.
_MOST_NOISE = 256
# No sum of transformed products overflows while both factors are below this.
_LARGEST_PEAK = 2.0**40


class GuardedStrip(NamedTuple):
    """Scratch for one row phase of a strip, in one channel tile of inputs and one of outputs."""

    pixels: Ref
    cotangents: Ref
    pixel_peaks: Ref
    # Each lies at the last pixel of its window, among zeros. A window of these then holds the
    # cotangents that one pixel meets.
    cotangent_peaks: Ref

    @classmethod
    def of(
        cls, tiling: WinogradTiling, inputs: ChannelTiles, outputs: ChannelTiles
    ) -> "GuardedStrip":
        points, columns = tiling.points, tiling.source_pixels
        return cls(
            tiling.source_buffer(inputs),
            outputs.buffer(FLOAT, points, pixels=tiling.target_pixels),
            scratch(FLOAT, points, columns),
            scratch(FLOAT, points + tiling.taps - 1, columns + tiling.window - 1),
        )

    def _own_peaks(self, tiling: WinogradTiling) -> Ref:
        """`cotangent_peaks` without the margins. Pixels are still a stride apart."""
        columns = lanes_at(tiling.window - 1, tiling.stride * (tiling.target_pixels - 1) + 1)
        return self.cotangent_peaks.at[lanes_at(tiling.taps - 1, tiling.size), columns]

    def read(
        self,
        tiling: WinogradTiling,
        channels: tuple[ChannelTiles, ChannelTiles],
        arrays: tuple[Ref, Ref],
        at: tuple[Index, Index, Index, Index],
    ) -> None:
        """Reads the source and the cotangent, for the strip, row phase and channel tiles `at`.

        Whatever meets only zeros is cleared, and so adds nothing, not even to rounding errors.
        """
        (inputs, outputs), (source, cotangent) = channels, arrays
        (strip, row_phase, of_inputs, of_outputs), own = at, self._own_peaks(tiling)

        @each(tiling.points)
        def read_pixels(row: Index) -> None:
            run = tiling.source_run(strip, row_phase, row)

            @read_with_peaks(inputs, source, run, of_inputs, self.pixels.at[row])
            def store_peaks(pixels: Lanes, peaks: Array) -> None:
                self.pixel_peaks[row, pixels] = peaks

        @each(tiling.size)
        def read_cotangents(row: Index) -> None:
            run = tiling.target_run(strip, 0, row)

            @read_with_peaks(outputs, cotangent, run, of_outputs, self.cotangents.at[row])
            def store_peaks(pixels: Lanes, peaks: Array) -> None:
                step = tiling.stride
                spread = simd.interleave([peaks, *[jnp.zeros_like(peaks)] * (step - 1)])
                length = len(spread) - step + 1
                own[row, lanes_at(step * pixels.start, length)] = spread[:length]

        _clear_unmet(tiling, self.pixels, self.pixel_peaks, self.cotangent_peaks, 1)
        _clear_unmet(tiling, self.cotangents, own, self.pixel_peaks, tiling.stride)

    def is_safe(self, tiling: WinogradTiling) -> Array:
        """Whether the strip may be transformed. Not if it is not finite, or adds only zeros."""
        own, step = self._own_peaks(tiling), tiling.stride
        length = own.shape[1]

        def add_noise(row: Index, total: Array) -> Array:
            return total + every(step, own[row]) * noise(tiling, self.pixel_peaks, row)

        total = fold(tiling.size, add_noise, jnp.zeros(tiling.target_pixels, FLOAT)).sum()

        def check_tap(tap: Index, is_safe: Array) -> Array:
            a, b = unravel(tap, (tiling.taps, tiling.window))
            under = self.pixel_peaks.at[lanes_at(a, tiling.size), lanes_at(b, length)]
            terms = fold(tiling.size, lambda k, t: t + own[k] * under[k], jnp.zeros(length, FLOAT))
            return is_safe & (total < _MOST_NOISE * terms.sum())

        peaks = (window_peaks(peaks, 1, peaks.shape[1]) for peaks in (self.pixel_peaks, own))
        are_small = jnp.logical_and(*((peak < _LARGEST_PEAK).all() for peak in peaks))
        return fold(tiling.taps * tiling.window, check_tap, are_small)

    def copy_pairs(
        self,
        tiling: WinogradTiling,
        at: tuple[Index, Index],
        tap: tuple[Index, Index, Index],
        pixels: Ref,
        cotangents: Ref,
    ) -> Array:
        """Copies the factors of a tap's terms that are not 0, and counts them.

        `at` is the strip and the row phase, and `tap` a row and a column in a column phase.
        """
        (strip, row_phase), (a, b, phase) = at, tap
        conv, own = tiling.conv, self._own_peaks(tiling)

        def copy_row(row: Index, end: Array) -> Array:
            run = tiling.source_run(strip, row_phase, row + a)

            def copy_pair(pixel: Index, end: Array) -> Array:
                column = tiling.source_column(phase, pixel + b)
                # Zero times a NaN is a term, unless that zero is padding.
                is_term = self.pixel_peaks[row + a, column] * own[row, tiling.stride * pixel] != 0
                is_term &= within(run.start + column, conv.source[1], 0)

                @pl.when(is_term)
                def copy() -> None:
                    pixels[end] = self.pixels[row + a, column, : pixels.shape[1]]
                    cotangents[end] = self.cotangents[row, pixel, : cotangents.shape[1]]

                return end + is_term.astype(jnp.int32)

            is_inside = within(run.row, conv.source[0], 0)
            return fold(jnp.where(is_inside, tiling.stored(strip, (0, 0), row), 0), copy_pair, end)

        return fold(tiling.size, copy_row, jnp.int32(0))


def _clear_unmet(tiling: WinogradTiling, rows: Ref, peaks: Ref, others: Ref, step: int) -> None:
    """Clears the finite pixels whose window of `others` is all 0. `peaks` are `step` apart."""
    length = peaks.shape[1]

    @each(peaks.shape[0])
    def clear_row(row: Index) -> None:
        met = window_peaks(others.at[lanes_at(row, tiling.taps)], tiling.window, length)
        before = peaks[row]
        after = jnp.where((met == 0) & (before < jnp.inf), 0, before)

        @pl.when((after < before).any())
        def clear() -> None:
            peaks[row] = after

            @each(cdiv(length, step))
            def clear_pixel(pixel: Index) -> None:
                @pl.when(peaks[row, step * pixel] == 0)
                def store_zeros() -> None:
                    rows[row, pixel] = jnp.zeros(rows.shape[-1], FLOAT)
