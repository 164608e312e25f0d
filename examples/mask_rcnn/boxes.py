"""Boxes are [..., 4], of x1, y1, x2, y2. Heads predict them as deltas from reference boxes."""

import math

import jax.numpy as jnp
from jax import Array

Size = tuple[int, int]  # Height and width.
# What the deltas of a box's centre, and of the logarithm of its sides, are multiplied by.
Gains = tuple[float, float]

MAX_LOG_GROWTH = math.log(1000 / 16)


def centres_and_sides(boxes: Array) -> tuple[Array, Array]:
    sides = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + sides / 2, sides


def encode(boxes: Array, references: Array, gains: Gains = (1, 1)) -> Array:
    """The deltas that turn `references` into `boxes`."""
    centres, sides = centres_and_sides(boxes)
    origins, units = centres_and_sides(references)
    shifts, growths = (centres - origins) / units, jnp.log(sides / units)
    return jnp.concatenate([gains[0] * shifts, gains[1] * growths], -1)


def decode(deltas: Array, references: Array, gains: Gains = (1, 1)) -> Array:
    origins, units = centres_and_sides(references)
    centres = origins + units * (deltas[..., :2] / gains[0])
    sides = units * jnp.exp(jnp.minimum(deltas[..., 2:] / gains[1], MAX_LOG_GROWTH))
    return jnp.concatenate([centres - sides / 2, centres + sides / 2], -1)


def clip(boxes: Array, size: Size) -> Array:
    height, width = size
    return boxes.clip(0, jnp.broadcast_to(jnp.float32([width, height] * 2), boxes.shape))


def rescale(boxes: Array, size: Size, new_size: Size) -> Array:
    """[R, 4] boxes in an image of `size`, once that is resized."""
    down, across = (new / old for old, new in zip(size, new_size, strict=True))
    return boxes * jnp.float32([[across, down] * 2])


def shorter_side(boxes: Array) -> Array:
    return centres_and_sides(boxes)[1].min(-1)


def take(rows: Array, kept: Array) -> Array:
    """The rows that `jdnn.nms` kept, and zeros where it padded with -1."""
    return rows.at[kept].get(mode="fill", fill_value=0, wrap_negative_indices=False)
