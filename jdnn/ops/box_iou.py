"""Intersection over union."""

import jax.numpy as jnp
from jax import Array

from jdnn.dtypes import accumulator_type
from jdnn.geometry.overlap import iou, pairwise_overlap
from jdnn.layouts import Tensor
from jdnn.ops._corners import read_corners
from jdnn.ops._jit import ARRAY, operator
from jdnn.primitive.derivatives import with_derivatives_of


@operator(a=ARRAY, b=ARRAY, batch_like="a")
def box_iou(a: Tensor, b: Tensor) -> Array:
    """The intersection over union of every pair of boxes, as `torchvision.ops.box_iou`.

        iou[i, j] = area(a[i] ∩ b[j]) / area(a[i] ∪ b[j])

    A box with x2 <= x1 or y2 <= y1 is empty, and its IoU with any box is 0, so zeros can pad a
    list. (torchvision gives NaN for two empty boxes.) A NaN corner gives NaN. A box whose area is
    too large for its type gives 0 or NaN. Gradients reach both sets of boxes.

    Args:
      a: `[A, 4]`: x1, y1, x2, y2.
      b: `[B, 4]`.

    Returns:
      `[A, B]`, in float32, or float64 if a or b is.

    Example:
      >>> jdnn.box_iou([[0, 0, 2, 2]], [[0, 0, 2, 1], [1, 1, 2, 2], [3, 3, 4, 4]]).tolist()
      [[0.5, 0.25, 0.0]]
    """
    a, b = read_corners("a", a), read_corners("b", b)
    dtype = accumulator_type(a, b)
    quotient = with_derivatives_of(jnp.divide, iou)
    return quotient(*pairwise_overlap(a.astype(dtype), b.astype(dtype)))
