"""The whole detector, as one jitted function."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jdnn

from . import heads, rpn
from .backbone import feature_pyramid
from .boxes import Size, rescale
from .config import Config
from .weights import MaskRcnn

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DEFAULTS = Config()


class Detections(NamedTuple):
    """Best first, in the photo's pixels. Rows past the last detection are all zeros."""

    boxes: Array  # [D, 4], of x1, y1, x2, y2
    labels: Array  # [D], from 1
    scores: Array  # [D]
    masks: Array  # [D, H, W], the chance that a pixel belongs to the object


def preprocess(photo: Array, config: Config) -> tuple[Array, Size]:
    """The photo resized, normalised and padded to multiples of 32; and its size before padding."""
    if photo.dtype != jnp.uint8 or photo.shape[2:] != (3,):
        raise ValueError(f"photo is {photo.dtype} {photo.shape}, but must be uint8 [H, W, 3]")
    sides = photo.shape[:2]
    scale = min(config.min_size / min(sides), config.max_size / max(sides))
    height, width = (int(n * scale) for n in sides)
    image = jdnn.resample(photo[None], (height, width), dtype=jnp.float32)
    image = (image / 255 - jnp.float32([[[MEAN]]])) / jnp.float32([[[DEVIATION]]])
    return jnp.pad(image, ((0, 0), (0, -height % 32), (0, -width % 32), (0, 0))), (height, width)


@partial(jax.jit, static_argnames="config")
def detect(model: MaskRcnn, photo: Array, config: Config = DEFAULTS) -> Detections:
    """Finds the objects in a uint8 [H, W, 3] photo. Each size of photo compiles once."""
    image, size = preprocess(photo, config)
    pyramid = feature_pyramid(model.backbone, image)
    proposals = rpn.propose(rpn.predict(model.heads.rpn, pyramid), size, config)
    logits, deltas = heads.classify(model.heads.box, pyramid, proposals)
    boxes, labels, scores = heads.select(logits, deltas, proposals, size, config)
    masks = jax.nn.sigmoid(heads.segment(model.heads.mask, pyramid, boxes, labels))
    masks = jnp.where(labels[:, None, None] > 0, masks, 0)
    boxes = rescale(boxes, size, photo.shape[:2])
    return Detections(boxes, labels, scores, jdnn.paste_masks(masks, boxes, photo.shape[:2]))
