"""Intersection over union."""

import jax.numpy as jnp
from jax import Array, lax

from jdnn import checks, forms
from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import NoOptions
from jdnn.geometry.overlap import iou, pairwise_overlap
from jdnn.layouts import Tensor
from jdnn.ops._corners import ROTATED, as_fields, read_format, read_list
from jdnn.ops._jit import ARRAY, operator
from jdnn.primitive.derivatives import with_derivatives_of
from jdnn.primitive.rules import contract
from jdnn.typing import BoxFormat, Implementation, Result


@operator(a=ARRAY, b=ARRAY, batch_like="a")
def box_iou(
    a: Tensor, b: Tensor, *, fmt: BoxFormat = "xyxy", implementation: Implementation = None
) -> Array:
    """The intersection over union of every pair of boxes, as `torchvision.ops.box_iou`.

        iou[..., i, j] = area(a[..., i] ∩ b[..., j]) / area(a[..., i] ∪ b[..., j])

    A box with a side that is not positive is empty, and its IoU with any box is 0, so zeros can pad
    a list. (torchvision gives NaN for two empty boxes.) A NaN gives NaN. An upright box whose area
    is too large for its type gives 0 or NaN, and a rotated one that is not finite gives NaN.

    The IoU of rotated boxes is within [0, 1] and the same in both orders. Its error is under 1e-4
    at any place and angle, for boxes up to 100,000 times as long as they are wide.

    Gradients reach both sets of boxes, and their angles. For a loss on matched pairs `[N, 5]`, make
    each pair a batch: `box_iou(a[:, None], b[:, None], fmt="cxcywhr")[:, 0, 0]`.

    Args:
      a: `[..., A, 4]`, or `[..., A, 5]` if rotated. In "xyxy" it may hold volumes, `[..., A, 6]`:
        x1, y1, z1, x2, y2, z2.
      b: `[..., B, columns]`, likewise. The leading axes broadcast with a's.
      fmt: "xyxy" for two corners, "xywh" for the top left corner and the size, or "cxcywh" for the
        centre and the size. "cxcywhr" adds an angle, in degrees anticlockwise with y pointing down.
      implementation: "pallas", "xla", or None for the fastest verified route. Only rotated boxes
        have kernels: upright ones take a few steps of XLA's on every route.

    Returns:
      `[..., A, B]`, in float32, or float64 if a or b is.

    Example:
      >>> jdnn.box_iou([[0, 0, 2, 2]], [[0, 0, 2, 1], [1, 1, 2, 2], [3, 3, 4, 4]]).tolist()
      [[0.5, 0.25, 0.0]]
      >>> jdnn.box_iou([[9, 9, 5, 2, 30]], [[9, 9, 2, 5, 120], [9, 9, 5, 2, 120]], fmt="cxcywhr")
      Array([[1.  , 0.25]], dtype=float32)
    """
    fmt = read_format(fmt)
    a, b = _read_pair(a, b, fmt)
    a, b = as_fields(a, fmt), as_fields(b, fmt)
    if fmt != ROTATED:
        return with_derivatives_of(jnp.divide, iou)(*pairwise_overlap(a, b))
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (lax.collapse(jnp.broadcast_to(x, batch + x.shape[-2:]), 0, -2) for x in (a, b))
    return _rotated_iou(a, b, implementation).reshape(*batch, a.shape[1], b.shape[1])


def _rotated_iou(a: Array, b: Array, route: Implementation) -> Array:
    checks.count("the number of boxes", a.shape[0] * (a.shape[1] + b.shape[1]))
    wanted = {"out": Result((*a.shape[:2], b.shape[1]), a.dtype)}

    def values(a: Array, b: Array) -> Array:
        return contract(forms.ROTATED_IOU, NoOptions(), route, wanted, a=a, b=b)["out"]

    def differentiable(a: Array, b: Array) -> Array:
        form, both = forms.ROTATED_IOU_DERIVATIVE, jnp.concatenate([a, b], axis=1)
        return contract(form, NoOptions(), route, wanted, coordinates=both)["out"]

    return with_derivatives_of(differentiable, values)(a, b)


def _read_pair(first: Tensor, second: Tensor, fmt: BoxFormat) -> tuple[Array, Array]:
    """With one type and one rank."""
    a, b = read_list("a", first, fmt, batches=True), read_list("b", second, fmt, batches=True)
    # An empty list does not say whether its boxes are volumes.
    a = a.reshape(0, b.shape[-1]) if jnp.shape(first) == (0,) else a
    b = b.reshape(0, a.shape[-1]) if jnp.shape(second) == (0,) else b
    axes = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
    if a.shape[-1] != b.shape[-1] or any(m != n and 1 not in (m, n) for m, n in axes):
        raise ValueError(
            f"b has shape {b.shape}, but must have the columns of a, {a.shape}, "
            "and batch axes that broadcast with its"
        )
    dtype, rank = accumulator_type(a, b), max(a.ndim, b.ndim)
    return jnp.array(a, dtype, ndmin=rank), jnp.array(b, dtype, ndmin=rank)
