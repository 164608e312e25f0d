"""torchvision's five losses for one image, with static shapes. Differentiate their sum."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

import jdnn

from . import rpn
from .boxes import Size, encode, shorter_side
from .config import Config
from .heads import BOX_GAINS, classify, segment
from .weights import Heads

POSITIVE_ANCHORS, POSITIVE_PROPOSALS = 0.5, 0.25  # The most of a sample that may be objects.


class Targets(NamedTuple):
    """In the resized image's pixels. Rows with a label of 0 are padding; keep at least one row."""

    boxes: Array  # [G, 4]
    labels: Array  # [G]
    masks: Array  # [G, H, W], of 0 and 1


def losses(
    heads: Heads, pyramid: list[Array], size: Size, targets: Targets, key: Array, config: Config
) -> dict[str, Array]:
    """`size` is the one that `preprocess` gives. To train the backbone, differentiate `pyramid`."""
    targets = jax.tree.map(jnp.asarray, targets)  # A tracer cannot index a NumPy array.
    anchor_key, proposal_key = jax.random.split(key)
    levels = rpn.predict(heads.rpn, pyramid)
    proposals = rpn.propose(lax.stop_gradient(levels), size, config)
    first_stage = rpn_losses(levels, targets, anchor_key, config.sampled_anchors)
    return first_stage | roi_losses(
        heads, pyramid, proposals, targets, proposal_key, config.sampled_proposals
    )


def rpn_losses(
    levels: list[rpn.Predictions], targets: Targets, key: Array, count: int
) -> dict[str, Array]:
    anchors, objectness, deltas = map(jnp.concatenate, zip(*levels, strict=True))
    iou = overlaps(targets, anchors)
    # An object that no anchor fits well still gets those that fit it best.
    is_best = ((iou == iou.max(1, keepdims=True)) & (iou > 0)).any(0)
    positive = (iou.max(0) >= 0.7) | is_best
    negative = (iou.max(0) < 0.3) & ~is_best
    rows, is_real = sample(key, positive, negative, count, POSITIVE_ANCHORS)
    is_object = positive[rows] & is_real
    wanted = encode(targets.boxes[iou[:, rows].argmax(0)], anchors[rows])
    return {
        "loss_objectness": mean(binary_cross_entropy(objectness[rows], is_object), is_real),
        "loss_rpn_box_reg": mean(box_error(deltas[rows], wanted, is_object), is_real),
    }


def roi_losses(
    heads: Heads, pyramid: list[Array], proposals: Array, targets: Targets, key: Array, count: int
) -> dict[str, Array]:
    true_boxes = jnp.where(targets.labels[:, None] > 0, targets.boxes, 0)
    boxes = jnp.concatenate([proposals, true_boxes])
    iou = overlaps(targets, boxes)
    positive = iou.max(0) >= 0.5
    negative = ~positive & (shorter_side(boxes) > 0)
    rows, is_real = sample(key, positive, negative, count, POSITIVE_PROPOSALS)
    boxes, matches, is_object = boxes[rows], iou[:, rows].argmax(0), positive[rows] & is_real
    labels = jnp.where(is_object, targets.labels[matches], 0)

    logits, deltas = classify(heads.box, pyramid, boxes)
    own_class = jnp.arange(len(boxes)), labels
    wanted = encode(targets.boxes[matches], boxes, BOX_GAINS)

    front = slice(int(count * POSITIVE_PROPOSALS))  # Every object is among these rows.
    masks = segment(heads.mask, pyramid, boxes[front], labels[front])
    rois = jnp.column_stack([matches[front].astype(boxes.dtype), boxes[front]])
    true_masks = jdnn.roi_align(jnp.float32(targets.masks[..., None]), rois, masks.shape[1:])
    mask_errors = binary_cross_entropy(masks, true_masks[..., 0]).mean((1, 2))
    return {
        "loss_classifier": mean(-jax.nn.log_softmax(logits)[own_class], is_real),
        "loss_box_reg": mean(box_error(deltas[own_class], wanted, is_object), is_real),
        "loss_mask": mean(mask_errors, is_object[front]),
    }


def overlaps(targets: Targets, boxes: Array) -> Array:
    """The IoU [G, R] of each target with each box, and 0 for padding."""
    return jnp.where(targets.labels[:, None] > 0, jdnn.box_iou(targets.boxes, boxes), 0)


def sample(
    key: Array, positive: Array, negative: Array, count: int, positive_share: float
) -> tuple[Array, Array]:
    """Draws rows, positives first. The mask is false for those that only make up the count."""
    draws, available = jax.random.uniform(key, positive.shape), len(positive)
    quota = min(int(count * positive_share), available)
    _, drawn = lax.top_k(jnp.where(positive, draws, -1), quota)
    is_drawn = positive & jnp.zeros_like(positive).at[drawn].set(True)
    priorities = jnp.where(is_drawn, 2, jnp.where(negative, draws, -1))
    priorities, rows = lax.top_k(priorities, min(count, available))
    return rows, priorities >= 0


def mean(values: Array, where: Array) -> Array:
    """0 if there is nothing to average, as in an image without objects."""
    return values.sum(where=where) / jnp.maximum(where.sum(dtype=values.dtype), 1)


def binary_cross_entropy(logits: Array, truth: Array) -> Array:
    return jax.nn.softplus(logits) - logits * truth.astype(logits.dtype)


def box_error(deltas: Array, wanted: Array, is_object: Array, beta: float = 1 / 9) -> Array:
    """The smooth L1 loss of each object's row. In the other rows, `wanted` may be NaN."""
    error = jnp.abs(jnp.where(is_object[:, None], deltas - wanted, 0))
    return jnp.where(error < beta, error**2 / (2 * beta), error - beta / 2).sum(-1)
