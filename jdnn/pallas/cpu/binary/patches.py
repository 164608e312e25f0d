"""The patches of a binary convolution: the packed bits under each point's taps, in a row."""

import jax.numpy as jnp
from jax import Array, lax

from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.loops import each_block, fold, shifted
from jdnn.typing import Index, Lanes, Ref, Refs


def copy_taps(cpu: Cpu, arrays: Refs, at: tuple[Index, ...], patches: Ref, i: Index) -> Array:
    """Lays the taps of an image, point and group in a row, and returns how many are padding."""
    (image, point, group), x = at, arrays["x"]
    length = x.shape[-1]

    def copy_tap(k: Index, padded: Array) -> Array:
        row = arrays["rows"][point, k]
        inside = row < x.shape[1]

        @each_block(length, cpu.vector_block(x.dtype, 4))
        def copy_block(lanes: Lanes) -> None:
            patches[i, shifted(lanes, k * length)] = lax.cond(
                inside, lambda: x[image, row, group, lanes], lambda: arrays["fill"][lanes]
            )

        return padded + (~inside).astype(jnp.int32)

    return fold(arrays["rows"].shape[1], copy_tap, jnp.int32(0))


def skip_padding(
    arrays: Refs, sums: Ref, at: tuple[Index, Index], padded: Array, lanes: Lanes, total: Array
) -> Array:
    """Takes back what the `padded` taps of a point and group added, when they were read as -1."""
    (point, group), rows = at, arrays["rows"]

    def take_back(k: Index, total: Array) -> Array:
        outside = rows[point, k] >= arrays["x"].shape[1]
        return total + sums[group, k, lanes] * outside.astype(jnp.int32)

    return fold(jnp.where(padded > 0, rows.shape[1], 0), take_back, total)
