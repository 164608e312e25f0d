"""Packs a whole matrix into panels before a kernel runs, so that each is read in order."""

import jax.numpy as jnp
from jax import Array

from jdnn.pallas.cpu.matmul.microkernel import Microkernel


def to_panels(matrices: Array, width: int) -> Array:
    """[..., depth, columns] to [..., panels, depth, width]. Zeros fill the last panel."""
    columns = matrices.shape[-1]
    padded = jnp.pad(matrices, [(0, 0)] * (matrices.ndim - 1) + [(0, -columns % width)])
    return padded.reshape(*matrices.shape[:-1], -1, width).swapaxes(-2, -3)


def pack(kernel: Microkernel, matrices: Array) -> Array:
    """[..., depth, columns] to a microkernel's [..., panels, rows, width · steps].

    Zeros fill the last row, if the depth is no multiple of the kernel's steps.
    """
    panels, steps = to_panels(matrices.astype(kernel.right), kernel.width), kernel.steps
    *outer, depth, width = panels.shape
    padded = jnp.pad(panels, [(0, 0)] * len(outer) + [(0, -depth % steps), (0, 0)])
    return kernel.packer(jnp.unstack(padded.reshape(*outer, -1, steps, width), axis=-2))
