"""What a deformable convolution's three kernels share: the schedule, the tiles and the arrays."""

import math
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax

from jdnn.geometry.deformation import Operand, arrays_and_lists
from jdnn.geometry.options import DeformConvOptions
from jdnn.pallas.cpu.deform_conv_planes import by_pixel, is_planar, matrix
from jdnn.pallas.cpu.deform_conv_products import Bfloat16Gemm, Block, Depthwise, Gemm, Samples
from jdnn.pallas.cpu.deform_conv_taps import Moves, Pixels, Planner, TapLists, Tile, interpolate
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.loops import cdiv, chunk
from jdnn.typing import Index, Lanes, Ref, Results, Shaped

GEMM, BFLOAT16_GEMM, DEPTHWISE = "deform_gemm", "deform_bfloat16_gemm", "deform_depthwise"
_PRODUCTS = {GEMM: Gemm, BFLOAT16_GEMM: Bfloat16Gemm, DEPTHWISE: Depthwise}
SCHEDULES = tuple(_PRODUCTS)

# Points to a tile: whole vectors and whole blocks of the GEMM, enough to repay fetching a panel of
# filters, and few enough to stay in L2.
_TILE = 96
# Blocks of x are read where they lie if a load then takes this many channels, or a whole piece.
_SHORTEST_RUN = 8


def schedule_for(cpu: Cpu, filters: Shaped, precision: lax.PrecisionLike) -> str:
    may_round = filters.dtype == jnp.bfloat16 and precision != lax.Precision.HIGHEST
    is_depthwise = filters.shape[2:] == (1, 1)
    possible = [GEMM, *[BFLOAT16_GEMM] * may_round, *[DEPTHWISE] * is_depthwise]
    if is_depthwise:
        return cpu.choose(DEPTHWISE, possible)
    # Rounding a sample costs about as much as the dot product saves on one vector of outputs.
    pays = cpu.target.gains_from_bfloat16_dot and filters.shape[3] > cpu.lanes(jnp.float32)
    return cpu.choose(BFLOAT16_GEMM if may_round and pays else GEMM, possible)


class Layer:
    """One call's sizes, and its operands as the kernels read them.

    A *slab* is the fewest offset groups that make whole blocks. A block has up to `depth` columns.
    """

    def __init__(
        self,
        cpu: Cpu,
        options: DeformConvOptions,
        wanted: Results,
        operands: Mapping[str, Operand],
        depth: int,
    ):
        self.cpu, self.deformation, self.epilogue = cpu, options.deformation, options.epilogue
        self.arrays, self.lists = arrays_and_lists(operands)
        filters: Shaped = wanted["filters"] if "filters" in wanted else self.arrays["filters"]
        offsets = self.arrays["coordinates"]
        products = _PRODUCTS[schedule_for(cpu, filters, options.precision)]
        self.products = products(cpu, self.deformation, filters.shape, depth)
        self.images, _, self.points, _ = offsets.shape
        side, self.planar = cpu.lanes(jnp.float32), is_planar(offsets)
        self.tile_size = min(_TILE, cdiv(self.points, side) * side)
        self.tiles = cdiv(self.points, self.tile_size)
        self.slabs = self.deformation.offset_groups // self.products.pieces
        self.slab_samples = self.products.pieces * self.deformation.positions

    def moves(self) -> Moves:
        offsets, mask = self.arrays["coordinates"], self.arrays.get("scale")
        return Moves(
            self.arrays["origins"],
            jnp.asarray(self.deformation.displacements),
            matrix(offsets, self.planar),
            [matrix(tangent, self.planar) for tangent in self.lists["coordinate_tangents"]],
            None if mask is None else matrix(mask, self.planar),
        )

    @property
    def post_op_operands(self) -> list[Array]:
        return self.epilogue.merge(self.lists["per_image"], self.lists["shared"])

    def _run(self, block: int) -> int:
        return math.gcd(block, self.products.length, self.cpu.vector_block(self.products.dtype, 2))

    def x(self) -> Array:
        """[N, blocks, pixels, block]: where it lies, unless a piece would be read in short runs."""
        x = self.arrays["x"]
        if self._run(x.shape[-1]) >= min(self.products.length, _SHORTEST_RUN):
            return x
        return by_pixel(self.cpu, x, x.dtype)[:, None]

    def pixels(self, x: Ref, image: Index) -> Pixels:
        return Pixels(x.at[image], self._run(x.shape[-1]))

    def cotangent(self) -> Array:
        out = self.epilogue.transpose(self.arrays["out"], self.post_op_operands)
        return by_pixel(self.cpu, out, self.deformation.sums)

    def planner(self, samples: int) -> Planner:
        return Planner(self.cpu, self.deformation, self.planar, self.tile_size, samples)

    def tile(self, image: Index, index: Index, first_sample: Index) -> Tile:
        return Tile(image, *chunk(index, self.tile_size, self.points), first_sample)

    def sampler(
        self, planner: Planner, lists: TapLists, x: Ref, image: Index, block: Block, skipped: Index
    ) -> Samples:
        """A block's samples, which come after so many `skipped` ones in the lists."""

        def sample(i: Index, piece: Index, k: Index, lanes: Lanes) -> Array:
            taps = planner.read(lists, i, skipped + piece * self.products.positions + k)
            return interpolate(
                self.pixels(x, image), taps, self.products.channels(block, piece, lanes)
            )

        return sample
