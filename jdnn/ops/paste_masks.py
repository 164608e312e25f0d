"""Pasting instance masks into an image."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn import checks, forms
from jdnn.dtypes import accumulator_type
from jdnn.geometry.division import divide
from jdnn.geometry.options import NoOptions
from jdnn.geometry.paste_masks import OUTSIDE
from jdnn.geometry.window import PerAxis
from jdnn.layouts import Tensor
from jdnn.ops._corners import read_corners
from jdnn.ops._jit import ARRAY, operator
from jdnn.primitive.rules import contract
from jdnn.typing import Implementation, Result


@operator(masks=ARRAY, boxes=ARRAY, batch_like="masks")
def paste_masks(
    masks: Tensor,
    boxes: Tensor,
    size: PerAxis,
    *,
    padding: int = 1,
    implementation: Implementation = None,
) -> Array:
    """Stretches each mask over its box in an image of zeros, as torchvision's Mask R-CNN does.

    This is its `paste_masks_in_image`. A mask gains a border of zeros, to S = M + 2·padding pixels
    a side. Its box grows about its centre by S / M, and is truncated to whole pixels. Along each
    axis, a pixel i from the box's first to its last, both included, is the bilinear sample at

        p = (i - first + 0.5)·S / (last - first + 1) - 0.5,  clamped to [0, S - 1]

    All other pixels are exactly 0, so a box outside the image, or with last < first, gives zeros.
    A box that is NaN or infinite, or overflows as it grows, gives an image of NaN and no gradient.
    Gradients reach the masks; those of the boxes are 0.

    Args:
      masks: `[R, M, M]`. For torchvision's `[R, 1, M, M]`, pass `masks[:, 0]`.
      boxes: `[R, 4]`: x1, y1, x2, y2, in the image's pixels.
      size: The image's (H, W).
      padding: The width of the border, over which a mask fades out.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[R, H, W]`, of the masks' type. Integers and booleans become float32.

    Example:
      >>> jdnn.paste_masks([[[0, 4], [0, 4]]], [[1, 0, 4, 0]], (2, 6), padding=0).tolist()
      [[[0.0, 0.0, 1.0, 3.0, 4.0, 0.0], [0.0, 0.0, 0.0, 0.0, 0.0, 0.0]]]
    """
    masks, boxes = checks.real("masks", masks), read_corners("boxes", boxes)
    if masks.ndim != 3 or masks.shape[1] != masks.shape[2]:
        hint = "; pass masks[:, 0]" if masks.ndim == 4 and masks.shape[1] == 1 else ""
        raise ValueError(f"masks has shape {masks.shape}, but must be [R, M, M]{hint}")
    count, side, _ = masks.shape
    if boxes.shape[0] != count:
        raise ValueError(f"boxes has shape {boxes.shape}, but must be ({count}, 4): one per mask")
    height, width = checks.integers("size", size, 2, least=0)
    longest, padded = max(height, width), side + 2 * checks.integer("padding", padding, 0)
    checks.at_most("size", longest, checks.AXIS_LIMIT)
    checks.map_size("masks", (side, side))
    checks.map_size("masks, with their padding,", (padded, padded))
    checks.resolution("boxes", boxes, longest, f"the {longest} pixels of an axis of the image")

    dtype = accumulator_type(masks)
    corners = lax.stop_gradient(boxes).astype(accumulator_type(boxes))
    first, last = _whole_pixels(corners, padded / side)
    is_defined = jnp.isfinite(last - first).all(1, keepdims=True)
    rows = _positions(first[:, 1:], last[:, 1:], height, padded, dtype)
    columns = _positions(first[:, :1], last[:, :1], width, padded, dtype)
    return contract(
        forms.PASTE_MASKS,
        NoOptions(),
        implementation,
        {"out": Result((count, height, width), masks.dtype)},
        masks=jnp.pad(masks.astype(dtype), [(0, 0), (padding, padding), (padding, padding)]),
        rows=jnp.where(is_defined, rows, jnp.nan),
        columns=jnp.where(is_defined, columns, OUTSIDE),
    )["out"]


def _whole_pixels(boxes: Array, growth: float) -> tuple[Array, Array]:
    """The first and the last (x, y) of each grown box."""
    low, high = boxes[:, :2], boxes[:, 2:]
    centre, reach = (high + low) * 0.5, (high - low) * 0.5 * growth
    # Fused into the sums unrounded, the product could move an edge by a pixel from torchvision's.
    reach = jnp.maximum(reach, jnp.finfo(reach.dtype).min)
    return jnp.trunc(centre - reach), jnp.trunc(centre + reach)


def _positions(first: Array, last: Array, pixels: int, side: int, dtype: np.dtype) -> Array:
    """[R, pixels]: where each pixel along one axis of the image lies in the padded mask."""
    wide = accumulator_type(first, Result((), dtype))
    first, last, pixel = first.astype(wide), last.astype(wide), jnp.arange(pixels, dtype=wide)[None]
    # One rounding, so that a whole position is exact. The power of two keeps a huge box finite.
    reach, length = (pixel - first + 0.5) * (side * 2.0**-24), (last - first + 1) * 2.0**-24
    position = jnp.clip(divide(reach, jnp.broadcast_to(length, reach.shape)) - 0.5, 0, side - 1)
    return jnp.where((first <= pixel) & (pixel <= last), position, OUTSIDE).astype(dtype)
