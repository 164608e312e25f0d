"""The region proposal network: scores every anchor, and refines the best into proposals."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jdnn

from .backbone import RELU
from .boxes import Size, clip, decode, shorter_side, take
from .config import Config
from .weights import RpnHead

ANCHOR_SIDES = 32, 64, 128, 256, 512
ASPECT_RATIOS = 0.5, 1.0, 2.0


class Predictions(NamedTuple):
    """For each anchor of one level, by row, column and aspect ratio."""

    anchors: Array  # [A, 4]
    objectness: Array  # [A], logits
    deltas: Array  # [A, 4]


def anchors(side: int, grid: Size, canvas: Size) -> Array:
    stretch = np.sqrt(ASPECT_RATIOS)
    corners = np.round(side / 2 * np.stack([-1 / stretch, -stretch, 1 / stretch, stretch], -1))
    # As in torchvision, a stride is rounded down, so P6's can be less than 64.
    ys, xs = (jnp.arange(n) * (pixels // n) for n, pixels in zip(grid, canvas, strict=True))
    centres = jnp.stack(jnp.meshgrid(xs, ys) * 2, -1).astype(jnp.float32)
    return (centres.reshape(-1, 1, 4) + jnp.float32(corners[None])).reshape(-1, 4)


def predict(head: RpnHead, pyramid: list[Array]) -> list[Predictions]:
    _, rows, columns, _ = pyramid[0].shape
    levels = []
    for x, side in zip(pyramid, ANCHOR_SIDES, strict=True):
        hidden = jdnn.conv(x, *head.conv, padding=1, post_ops=[RELU]).reshape(-1, x.shape[-1])
        boxes = anchors(side, x.shape[1:3], canvas=(4 * rows, 4 * columns))
        objectness, deltas = head.objectness(hidden), head.deltas(hidden)
        levels.append(Predictions(boxes, objectness.ravel(), deltas.reshape(-1, 4)))
    return levels


def propose(levels: list[Predictions], size: Size, config: Config) -> Array:
    """[proposals, 4], best first. If too few are left, the rest are empty boxes."""
    candidates = []
    for number, (references, objectness, deltas) in enumerate(levels):
        scores, best = lax.top_k(objectness, min(config.candidates_per_level, len(objectness)))
        boxes = clip(decode(deltas[best], references[best]), size)
        candidates.append((boxes, scores, jnp.full(len(best), number)))
    boxes, scores, level = map(jnp.concatenate, zip(*candidates, strict=True))
    scores = jnp.where(shorter_side(boxes) >= 1e-3, scores, -jnp.inf)
    kept = jdnn.nms(boxes, scores, config.proposal_iou, classes=level, max_output=config.proposals)
    return take(boxes, kept)
