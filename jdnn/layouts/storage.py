"""Lets a kernel read and write an activation where it lies, in any layout.

Without moving anything, every layout is [N, blocks, spatial..., block]. Channels-last has one
block of all the channels, channels-first a block for each, and "nChw8c" blocks of 8.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn import checks
from jdnn.layouts import tags
from jdnn.layouts.axes import check_rank
from jdnn.layouts.blocked import Blocked, Tensor, from_blocked, to_blocked
from jdnn.primitive.derivatives import unless_differentiated
from jdnn.typing import Layout, Shape


class Storage(NamedTuple):
    """Where an activation came from, and so where its result goes."""

    layout: Layout
    channels: int
    tag: str | None = None

    def shape(self, images: int, sizes: Shape) -> Shape:
        """That of the blocks that hold so many images of these spatial sizes."""
        if self.tag and _blocks_only_channels(self.tag):
            block = tags.parse(self.tag).block("c")
            return images, -(-self.channels // block), *sizes, block
        if self.tag or self.layout == "channels_last":
            return images, 1, *sizes, self.channels
        return images, self.channels, *sizes, 1

    def restore(self, blocks: Array) -> Array | Blocked:
        """The reverse of `as_blocks`, for a result with the same channels."""
        if self.tag is None:
            return blocks.squeeze(1 if self.layout == "channels_last" else -1)
        if not _blocks_only_channels(self.tag):
            return to_blocked(blocks.squeeze(1), self.tag)
        images, _, *sizes, _ = blocks.shape
        shape = images, self.channels, *sizes
        return Blocked(_zero_padding(blocks, self.channels), self.tag, shape)


def as_blocks(
    name: str, x: Tensor, layout: Layout, ranks: tuple[int, ...]
) -> tuple[Array, Storage]:
    """An activation with so many spatial axes, as [N, blocks, spatial..., block]."""
    check_rank(name, x if isinstance(x, Blocked) else checks.array(name, x), ranks)
    if not isinstance(x, Blocked):
        new_axis, channel_axis = (1, -1) if layout == "channels_last" else (-1, 1)
        blocks = jnp.expand_dims(x, new_axis)
        return blocks, Storage(layout, blocks.shape[channel_axis])
    storage = Storage("channels_first", x.channels, x.tag)
    if not _blocks_only_channels(x.tag):
        return from_blocked(x)[:, None], storage
    x._check_unmapped()
    # Padding lanes may hold anything. They reach only the result's own, until a gradient sums
    # over the channels.
    clean = unless_differentiated(lambda data: data, lambda data: _zero_padding(data, x.channels))
    return clean(x.data), storage


def _blocks_only_channels(tag: str) -> bool:
    """Whether a tag is like "nChw8c"."""
    parsed = tags.parse(tag)
    return parsed.outer == parsed.axes and [axis for axis, _ in parsed.inner] == ["c"]


def _zero_padding(blocks: Array, channels: int) -> Array:
    """Of three or more blocks, writes only the last, which XLA does in place."""
    count, block = blocks.shape[1], blocks.shape[-1]
    if not channels % block:
        return blocks
    # Of two blocks, write both. Where the second holds one channel, JAX 0.10 can miscompile an
    # update of it that is fused with a change of layout, and read the neighbouring pixel.
    first = count - 1 if count > 2 else 0
    channel = np.arange(first * block, count * block).reshape(-1, block)
    is_used = np.expand_dims(channel < channels, (0, *range(2, blocks.ndim - 1)))
    cleared = jnp.where(is_used, blocks[:, first:], jnp.zeros((), blocks.dtype))
    return lax.dynamic_update_slice_in_dim(blocks, cleared, first, axis=1)
