"""The last step of Winograd's forward pass: from products to outputs.

The transforms mix a tile's pixels, and so would spread a large one's rounding error over it, or a
NaN. This step replaces the outputs that `guard` does not trust, every strip that is not finite,
and everything if the filters are masked: a causal one must not see later pixels at all.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.geometry.epilogue import Epilogue
from jdnn.pallas.cpu.conv.winograd.direct import sum_directly
from jdnn.pallas.cpu.conv.winograd.guard import DIRECT, TRANSFORM, Repairs
from jdnn.pallas.cpu.conv.winograd.plan import WinogradPlan
from jdnn.pallas.cpu.conv.winograd.products import StagedFilters
from jdnn.pallas.cpu.conv.winograd.tiling import combine, each_vector
from jdnn.pallas.cpu.tiles.write import write_run
from jdnn.pallas.loops import Range, cdiv, each, each_index, fold, is_finite
from jdnn.typing import Index, Lanes, Ref


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WinogradArrays:
    """What the forward pass reads. `matrix` is G, and `biases` is [group, output]."""

    source: Ref
    filters: Ref
    matrix: Ref
    biases: Ref
    operands: Sequence[Ref]
    epilogue: Epilogue = dataclasses.field(metadata={"static": True})


def finish(
    filters: StagedFilters,
    refs: WinogradArrays,
    strips: Range,
    is_masked: Array,
    products: Ref,
    repairs: Repairs,
    out: Ref,
) -> None:
    """Writes some strips, in the row phase and the channel tile of outputs that `filters` has."""
    plan, (count, first) = filters.plan, strips
    tiling, outputs = plan.tiling, plan.outputs
    bias = refs.biases.at[filters.group, filters.outputs]
    half, sums = filters.buffers.half, filters.buffers.sums

    def transform_back(strip: Index) -> Array:
        """Fills `sums`, and says whether they are finite."""
        _transform_products(plan, plan.of_strip(products, strip), bias, half, sums)
        return is_finite(sums, tiling.target_pixels, outputs.width)

    def write_strip(strip: Index) -> None:
        needs_repair = repairs.origin(strip) != TRANSFORM
        pl.when(needs_repair)(lambda: repairs.apply(tiling, strip, bias, sums))
        top = tiling.target_run(first + strip, filters.row_phase, 0).row

        @each(jnp.minimum(cdiv(tiling.conv.target[0] - top, tiling.target_step), tiling.size))
        def write_row(row: Index) -> None:
            run = tiling.target_run(first + strip, filters.row_phase, row)
            index = filters.group * outputs.per_group + filters.channel_tile
            write_run(outputs, sums.at[row], out, run, index, refs.epilogue, refs.operands)

    def take_turn(turn: Index, any_waits: Array) -> Array:
        """Strips that need direct sums wait for the second turn, which makes them together."""
        pl.when(any_waits)(lambda: sum_directly(filters, refs.source, strips, repairs))

        def finish_strip(strip: Index, any_waits: Array) -> Array:
            @pl.when((turn == 0) | (repairs.origin(strip) == DIRECT))
            def prepare_sums() -> None:
                is_sound = lax.cond(is_masked, lambda: False, lambda: transform_back(strip))
                repairs.is_spoilt[strip] = (~is_sound).astype(jnp.int32)

            waits = repairs.origin(strip) == DIRECT
            pl.when(waits == (turn == 1))(lambda: write_strip(strip))
            return any_waits | waits

        return fold(count, finish_strip, any_waits)

    fold(2, take_turn, jnp.bool(False))


def _transform_products(plan: WinogradPlan, products: Ref, bias: Ref, half: Ref, sums: Ref) -> None:
    """Aᵀ·tile·A for a strip. `half` holds a tile between the two passes."""
    tiling = plan.tiling
    points, step, matrix = tiling.points, tiling.target_step, tiling.transforms.outputs

    @each_index(step, tiling.strip_tiles)
    def transform_tile(phase: Index, tile: Index) -> None:
        @each_vector(plan.outputs, points)
        def transform_down(column: Index, lanes: Lanes) -> None:
            vectors = [products[phase, k * points + column, tile, lanes] for k in range(points)]
            for row, vector in enumerate(combine(matrix, vectors)):
                half[row, column, lanes] = vector

        @each_vector(plan.outputs, tiling.size)
        def transform_across(row: Index, lanes: Lanes) -> None:
            vectors, start = [half[row, k, lanes] for k in range(points)], bias[lanes]
            for k, vector in enumerate(combine(matrix, vectors)):
                sums[row, (tile * tiling.size + k) * step + phase, lanes] = vector + start
