"""What a deformable convolution's three kernels share: the tiles, the stages and the arrays."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jdnn.geometry.options import DeformConvOptions
from jdnn.pallas.cpu.deform_conv.products import MatrixProducts, Sampler, Stage
from jdnn.pallas.cpu.deform_conv.taps import Moves, PixelReader, PointTile, TapLists, TapPlanner
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.tiles.layouts import with_block
from jdnn.pallas.cpu.tuning import deform_conv as tuning
from jdnn.pallas.loops import cdiv, chunk
from jdnn.typing import Arrays, Index, Lanes, Ref


@dataclasses.dataclass(frozen=True)
class DeformLayer:
    """One call, cut into stages of up to `depth` columns and tiles of up to `longest_tile` points.

    Arrays are [N, blocks, pixels, block]. A *cohort* is the fewest offset groups that make whole
    stages.
    """

    cpu: Cpu
    options: DeformConvOptions
    arrays: Arrays
    lists: dict[str, list[Array]]
    products_of_depth: Callable[[int], MatrixProducts]
    depth: int
    longest_tile: int

    @functools.cached_property
    def products(self) -> MatrixProducts:
        return self.products_of_depth(self.depth)

    @property
    def images(self) -> int:
        return len(self.arrays["coordinates"])

    @property
    def points(self) -> int:
        return self.arrays["coordinates"].shape[2]

    @property
    def tile_size(self) -> int:
        return min(self.longest_tile, self.points)

    @property
    def tiles(self) -> int:
        return cdiv(self.points, self.tile_size)

    @property
    def cohort_samples(self) -> int:
        return self.products.pieces * self.options.deformation.positions

    @property
    def has_planar_offsets(self) -> bool:
        _, blocks, _, block = self.arrays["coordinates"].shape
        return blocks > 1 == block

    @property
    def threads(self) -> int:
        """The threads that may decide tiles and stages. With tangents a tap's weight is a sum of
        products, and which of those LLVM fuses depends on the loops around it."""
        return tuning.GRID_POINTS if self.lists["coordinate_tangents"] else self.cpu.threads

    def cut_into(self, enough: int, grid_points: Callable[["DeformLayer"], int]) -> "DeformLayer":
        """With the deepest stages that give `enough` grid points, or else the most."""
        depths = (self.depth >> k for k in range((self.depth // tuning.LEAST_DEPTH).bit_length()))
        layers = [dataclasses.replace(self, depth=depth) for depth in depths]
        return max(layers, key=lambda layer: min(grid_points(layer), enough))

    def moves(self) -> Moves:
        matrix = functools.partial(jnp.squeeze, axis=-1 if self.has_planar_offsets else 1)
        return Moves(
            self.arrays["origins"],
            jnp.asarray(self.options.deformation.displacements),
            matrix(self.arrays["coordinates"]),
            list(map(matrix, self.lists["coordinate_tangents"])),
            matrix(self.arrays["scale"]) if "scale" in self.arrays else None,
        )

    @property
    def post_op_operands(self) -> list[Array]:
        return self.options.epilogue.merge(self.lists["per_image"], self.lists["shared"])

    def _load_size(self, block: int) -> int:
        return math.gcd(block, self.products.length, self.cpu.vector_block(self.products.dtype, 2))

    def x(self) -> Array:
        """Where it lies, unless a piece would take many short loads, as it would from planes.

        Copying it to channels-last takes less time than gathering for one position of the kernel.
        """
        x = self.arrays["x"]
        if self._load_size(x.shape[-1]) >= min(self.products.length, tuning.SHORTEST_LOAD):
            return x
        return with_block(self.cpu, x, x.shape[1] * x.shape[3])

    def pixels(self, x: Ref, image: Index) -> PixelReader:
        return PixelReader(x.at[image], self._load_size(x.shape[-1]))

    def cotangent(self) -> Array:
        """[N, points, channels], in the type of the sums."""
        out = self.options.epilogue.transpose(self.arrays["out"], self.post_op_operands)
        pixels = with_block(self.cpu, out, out.shape[1] * out.shape[3])
        return pixels[:, 0].astype(self.products.dtype)

    def planner(self, samples: int) -> TapPlanner:
        deformation = self.options.deformation
        return TapPlanner(self.cpu, deformation, self.has_planar_offsets, self.tile_size, samples)

    def tile(self, image: Index, index: Index, first_sample: Index) -> PointTile:
        return PointTile(image, *chunk(index, self.tile_size, self.points), first_sample)

    def sampler(
        self, planner: TapPlanner, lists: TapLists, x: PixelReader, stage: Stage, skipped: Index
    ) -> Sampler:
        """A stage's samples, which come after so many `skipped` ones in the lists."""

        def sample(i: Index, piece: Index, k: Index, lanes: Lanes) -> Array:
            taps = planner.read(lists, i, skipped + piece * self.products.positions + k)
            return x.interpolate(taps, self.products.channels(stage, piece, lanes))

        return sample
