"""The second stage: classifies and refines each proposal, then draws each detection's mask."""

import jax
import jax.numpy as jnp
from jax import Array

import jdnn

from .backbone import RELU
from .boxes import Size, clip, decode, shorter_side, take
from .config import Config
from .weights import BoxHead, MaskHead

BOX_GAINS = 10, 5
SCALES = 1 / 4, 1 / 8, 1 / 16, 1 / 32


def pool(pyramid: list[Array], boxes: Array, side: int) -> Array:
    """[R, side, side, C]. A box's area picks its level, from P2 to P5."""
    rois = jnp.pad(boxes, ((0, 0), (1, 0)))  # All are in image 0.
    return jdnn.multiscale_roi_align(
        pyramid[:4], rois, side, spatial_scales=SCALES, sampling_ratio=2
    )


def classify(head: BoxHead, pyramid: list[Array], proposals: Array) -> tuple[Array, Array]:
    """Logits [R, classes] and deltas [R, classes, 4]. Class 0 is the background."""
    x = pool(pyramid, proposals, 7).reshape(len(proposals), -1)
    for layer in head.hidden:
        x = jax.nn.relu(layer(x))
    return head.classes(x), head.deltas(x).reshape(len(proposals), -1, 4)


def select(
    logits: Array, deltas: Array, proposals: Array, size: Size, config: Config
) -> tuple[Array, Array, Array]:
    """The detections' boxes, labels and scores. Each class of each proposal is a candidate."""
    boxes = clip(decode(deltas, proposals[:, None], BOX_GAINS), size).reshape(-1, 4)
    labels = jnp.indices(logits.shape)[1].ravel()
    # Empty proposals decode to empty boxes, so this drops the padding too.
    is_object = (labels > 0) & (shorter_side(boxes) >= 1e-2)
    scores = jnp.where(is_object, jax.nn.softmax(logits).ravel(), -jnp.inf)
    kept = jdnn.nms(
        boxes,
        scores,
        config.detection_iou,
        classes=labels,
        score_threshold=config.score_threshold,
        max_output=config.detections,
    )
    return take(boxes, kept), take(labels, kept), take(scores, kept)


def segment(head: MaskHead, pyramid: list[Array], boxes: Array, labels: Array) -> Array:
    """Logits [R, 28, 28] of each box's mask. Only its own class's is computed."""
    x = pool(pyramid, boxes, 14)
    for layer in head.convs:
        x = jdnn.conv(x, *layer, padding=1, post_ops=[RELU])
    x = jdnn.conv_transpose(x, *head.upsample, stride=2, post_ops=[RELU])
    weight, bias = head.classes
    return jnp.einsum("rhwc,rc->rhw", x, weight.T[labels]) + bias[labels, None, None]
