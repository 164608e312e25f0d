"""Says which part of an array is moved: a run of pixels, and a tile of their channels."""

import dataclasses
import math
from typing import NamedTuple

from jax.typing import DTypeLike

from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.loops import cdiv, chunk, round_up, unravel
from jdnn.typing import Index, Ref, Shape


def row_shape(shape: Shape) -> Shape:
    """[N, blocks, spatial..., block] as runs index it: three spatial axes, and no block of 1."""
    images, blocks, *sizes, block = shape
    return images, blocks, *[1] * (3 - len(sizes)), *sizes, *[block] * (block > 1)


def has_planes(array: Ref) -> bool:
    """Whether an array in its `row_shape` is channels-first."""
    return len(array.shape) == 5


class Run(NamedTuple):
    """Some pixels of one row. Any of them may be outside the array."""

    image: Index
    depth: Index
    row: Index
    start: Index
    length: int


@dataclasses.dataclass(frozen=True)
class ChannelTiles:
    """Cuts each group's `channels` into tiles of `width`. The last of a group may be short."""

    cpu: Cpu
    groups: int
    channels: int
    width: int

    @property
    def per_group(self) -> int:
        return cdiv(self.channels, self.width)

    @property
    def is_ragged(self) -> bool:
        return self.channels % self.width > 0

    def span(self, tile: Index) -> tuple[Index, Index]:
        """A tile's first channel, and how many it has. Tiles are numbered through all groups."""
        group, index = unravel(tile, (self.groups, self.per_group))
        count, start = chunk(index, self.width, self.channels)
        return group * self.channels + start, count

    def piece(self, array: Ref) -> int:
        """The most channels of a tile that are always next to each other in the array."""
        if array.shape[1] == 1:
            return self.width
        return math.gcd(array.shape[-1], self.width, self.channels if self.groups > 1 else 0)

    def buffer(self, dtype: DTypeLike, *rows: int, pixels: int) -> Ref:
        """Scratch for runs of pixels, with room for whole squares, and a vector at any channel.

        A pixel is an odd number of vectors, which spreads a channel over the cache's sets.
        """
        lanes = self.cpu.lanes(dtype)
        vectors = cdiv(self.width, lanes) + 1 | 1
        return scratch(dtype, *rows, round_up(pixels, lanes), vectors * lanes)
