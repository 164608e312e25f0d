"""`forms.CORRELATION` in XLA.

A CPU loops over the displacements, with a product of shifted maps for each. The others gather all
of a pixel's neighbours, which XLA fuses into their sum.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.correlation import Displacements
from jdnn.typing import Result, Shape
from jdnn.xla.transpose import for_each, solve


def _displaced(sizes: Shape, steps: Array) -> tuple[Array, Array]:
    """[H, W, D] for steps [2, D]: each neighbour's number in the map, and whether it exists."""
    shape = *sizes, steps.shape[1]
    y, x = (lax.broadcasted_iota(jnp.int32, shape, k) + steps[k][None, None] for k in range(2))
    return y * sizes[1] + x, (y >= 0) & (y < sizes[0]) & (x >= 0) & (x < sizes[1])


def _in_a_loop(name: str, options: Displacements, result: Result, **linear: Array) -> Array:
    images, blocks, height, width, block = linear.get("out", result).shape
    listed = options.listed((height, width))
    margins = listed.max(axis=1).tolist()

    def forward(a: Array, b: Array) -> Array:
        a, b = (x.astype(accumulator_type(x)) for x in (a, b))
        padded = jnp.pad(b, [(0, 0), (0, 0), *((margin, margin) for margin in margins), (0, 0)])

        @jax.checkpoint
        def one_plane(step: Array) -> Array:
            rows = lax.dynamic_slice_in_dim(padded, margins[0] + step[0], height, axis=2)
            shifted = lax.dynamic_slice_in_dim(rows, margins[1] + step[1], width, axis=3)
            _, inside = _displaced((height, width), step[:, None])
            return jnp.where(inside[None, ..., 0], (a * shifted).mean((1, 4)), 0)

        planes = lax.map(one_plane, listed.T).reshape(blocks, block, images, height, width)
        return planes.transpose(2, 0, 3, 4, 1)

    return solve(forward, name, result, **linear)


def _fused(name: str, options: Displacements, result: Result, **linear: Array) -> Array:
    """The gradients gather too. That of b takes each neighbour's cotangent for the step back."""
    images, blocks, height, width, block = result.shape
    neighbour, inside = _displaced((height, width), jnp.asarray(options.listed((height, width))))
    maps = {k: lax.collapse(jnp.moveaxis(x, 1, 3), 3) for k, x in linear.items()}
    maps = {k: x.astype(accumulator_type(x)) for k, x in maps.items()}

    def at_neighbours(x: Array, *channel: Array) -> Array:
        return lax.collapse(x, 1, 3).at[:, neighbour, *channel].get(mode="clip")

    others = at_neighbours(maps["a" if name == "b" else "b"])  # [N, H, W, D, C]
    if name == "out":
        factors = maps["a"][:, :, :, None]
    elif name == "a":
        factors = maps["out"][..., None]
    else:
        back = inside.shape[2] - 1 - lax.broadcasted_iota(jnp.int32, inside.shape, 2)
        factors = at_neighbours(maps["out"], back)[..., None]
    terms = jnp.where(inside[None, ..., None], factors * others, 0)
    means = terms.sum(4 if name == "out" else 3) / others.shape[4]
    return jnp.moveaxis(means.reshape(images, height, width, blocks, block), 3, 1)


KERNELS, ACCELERATOR_KERNELS = (for_each(way, "out", "a", "b") for way in (_in_a_loop, _fused))
