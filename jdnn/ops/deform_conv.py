"""Deformable convolution, v1 and modulated v2."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jdnn import checks, forms
from jdnn.dtypes import accumulator_type, common_type
from jdnn.geometry.convolution import from_blocks
from jdnn.geometry.deformation import Deformation, Operand
from jdnn.geometry.epilogue import Epilogue
from jdnn.geometry.options import DeformConvOptions
from jdnn.geometry.window import Padding, PerAxis, Window
from jdnn.layouts import Blocked, Tensor
from jdnn.layouts.axes import filters_last
from jdnn.layouts.storage import Storage, as_blocks
from jdnn.ops._conv import read_precision
from jdnn.ops._epilogue import with_epilogue
from jdnn.ops._jit import ARRAY, FUSED_POST_OPS, IN_PLACE, WEIGHTS, operator
from jdnn.ops.bias_add import read_bias
from jdnn.post_ops.chain import PostOp
from jdnn.primitive.rules import contract
from jdnn.typing import Arrays, Implementation, Layout, Result


@operator(x=IN_PLACE, offset=ARRAY, weight=WEIGHTS, bias=ARRAY, mask=ARRAY, post_ops=FUSED_POST_OPS)
def deform_conv(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    stride: PerAxis | None = 1,
    padding: Padding = 0,
    dilation: PerAxis | None = 1,
    border: Literal["zeros", "legacy"] = "zeros",
    post_ops: Sequence[PostOp] = (),
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    layout: Layout = "channels_last",
    implementation: Implementation = None,
) -> Array | Blocked:
    """A convolution whose taps move by learned offsets, as `torchvision.ops.deform_conv2d`.

    In 2-D, for output pixel (i, j), kernel tap (a, b) and input channel c in offset group g, with
    q = (g·KH + a)·KW + b:

        py = i·stride - padding + a·dilation + offset[n, i, j, 2q]
        px = j·stride - padding + b·dilation + offset[n, i, j, 2q + 1]
        y[n, i, j, o] = bias[o] + sum weight[a, b, c, o] · mask[n, i, j, q] · x(n, py, px, c)

    where x is interpolated bilinearly. In 1-D and 3-D a tap likewise has an offset for each axis,
    in their order: (dx) or (dz, dy, dx). The number of weight groups G and the number of offset
    groups DG follow from the shapes, and are independent. Sums are at least float32, so integers
    are exact only up to 2^24.

    Args:
      x: `[N, I..., C]`, with D = 1 to 3 spatial axes.
      offset: `[N, O..., DG·K·D]` for a kernel of K taps, in input pixels. A NaN makes the outputs
        that it feeds NaN. At a whole pixel, the gradient is the slope to the right.
      weight: `[K..., C/G, OC]`; channels-first, `[OC, C/G, K...]`.
      bias: `[OC]`.
      mask: `[N, O..., DG·K]`, used as it is, with no sigmoid.
      stride: One integer, or one per axis. None is 1.
      padding: Zeros at the ends, as in `conv`: an integer, an integer or a (low, high) pair per
        axis, "SAME", "SAME_LOWER", "VALID" or "CAUSAL".
      dilation: One integer, or one per axis. 1 or None is dense.
      border: "zeros" counts each neighbour outside x as 0. "legacy", OpenVINO's default, gives 0
        unless 0 <= p < size on every axis, and then clamps p to the last pixel.
      post_ops: Steps from `jdnn.post_ops`. They, the bias and the conversion to `dtype` run inside
        the CPU's kernel, unless a derivative is taken.
      dtype: The result's type; by default the one that x and weight share. Integers are rounded,
        halves to even, and saturated.
      precision: Anything that `jnp.dot` accepts. Below "highest", an AMD or ARM processor with a
        bfloat16 dot product rounds the samples of bfloat16 data for it, and a GPU or TPU may round
        the factors. If x or weight holds integers, it is always "highest".
      layout: "channels_last", or "channels_first" for PyTorch's tensors.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[N, O..., OC]`.

    Example:
      >>> x = jnp.array([10.0, 20.0, 30.0]).reshape(1, 1, 3, 1)
      >>> half_right = jnp.tile(jnp.array([0.0, 0.5]), (1, 1, 3, 1))
      >>> jdnn.deform_conv(x, half_right, jnp.ones((1, 1, 1, 1))).ravel().tolist()
      [15.0, 25.0, 15.0]
    """
    checks.choice("border", border, ("zeros", "legacy"))
    maps, storage = as_blocks("x", x, layout, (1, 2, 3))
    if _has_padding_lanes(storage):
        maps = from_blocks(maps, storage.channels)[:, None]
    filters = filters_last("weight", weight, layout, maps.ndim - 3)
    precision = read_precision(precision, maps, filters)
    maps, filters = checks.real("x", maps), checks.real("weight", filters)
    (images, _, *sizes, _), channels = maps.shape, storage.channels
    *kernel, inputs, features = filters.shape
    checks.map_size("x", sizes)
    groups = max(channels // max(inputs, 1), 1)
    checks.shape(
        "weight",
        weight,
        groups * inputs == channels and features % groups == 0,
        f"have C/G input channels, where G divides x's {channels} channels and its own outputs",
    )
    window, positions = Window(sizes, kernel, stride, padding, dilation), math.prod(kernel)
    offset_groups, operands = _read_offsets(offset, mask, images, storage, window)
    shared, sums = common_type(maps, filters), accumulator_type(maps, filters)
    by_group = filters.reshape(positions, inputs, groups, features // groups).swapaxes(1, 2)
    operands |= {"x": _flat(maps).astype(shared), "filters": by_group.astype(shared)}
    deformation = Deformation(
        tuple(sizes), tuple(kernel), tuple(window.dilation), offset_groups, border == "legacy", sums
    )

    def compute(operands: Arrays, epilogue: Epilogue, more: Sequence[Array], like: Result) -> Array:
        if not maps.size:  # No kernel runs.
            return epilogue.apply(jnp.zeros(like.shape, sums), more, like.dtype)
        epilogue, lists = _by_point(epilogue, more, like)
        static = DeformConvOptions(deformation, precision, epilogue)
        flat = Result((*like.shape[:2], math.prod(window.output), like.shape[-1]), like.dtype)
        arrays: dict[str, Operand] = {**operands, **lists, "origins": jnp.stack(window.origins())}
        y = contract(forms.DEFORM_CONV, static, implementation, {"out": flat}, **arrays)["out"]
        return y.reshape(like.shape)

    if bias is not None:
        post_ops = PostOp("add", {"other": read_bias(bias, features).astype(sums)}), *post_ops
    storage = storage._replace(channels=features)
    if _has_padding_lanes(storage):
        storage = Storage(layout, features)
    wanted = Result(storage.shape(images, window.output), checks.result_type(dtype, shared))
    y = with_epilogue(compute, operands, sums, post_ops, wanted, storage)
    return storage.restore(y)


def _read_offsets(
    offset: Tensor, mask: Tensor | None, images: int, x: Storage, window: Window
) -> tuple[int, Arrays]:
    """The number of offset groups, and the offsets and the mask as the form takes them."""
    rank, positions = len(window.kernel), math.prod(window.kernel)
    per_pixel = f"have batch {images}, the output's size {window.output} and"

    def read(name: str, array: Tensor) -> tuple[Array, int, bool]:
        blocks, storage = as_blocks(name, checks.real(name, array), x.layout, (rank,))
        has_pixels = blocks.shape[0] == images and blocks.shape[2:-1] == window.output
        return _flat(blocks), storage.channels, has_pixels

    shifts, channels, fits = read("offset", offset)
    groups, spare = divmod(channels, rank * positions)
    fits = fits and groups > 0 and spare == x.channels % groups == 0
    per_group = f"DG·{rank * positions} channels, where DG divides x's {x.channels} channels"
    checks.shape("offset", offset, fits, f"{per_pixel} {per_group}")
    longest, samples = max(window.sizes), groups * positions
    checks.resolution("offset", shifts, longest, f"the {longest} pixels of an axis of x")
    checks.count("the number of offsets for one image", math.prod(window.output) * samples)
    if mask is None:
        return groups, {"coordinates": shifts}
    scale, channels, fits = read("mask", mask)
    checks.shape("mask", mask, fits and channels == samples, f"{per_pixel} {samples} channels")
    return groups, {"coordinates": shifts, "scale": scale}


def _has_padding_lanes(storage: Storage) -> bool:
    """The form takes blocks only if every lane is a channel."""
    return math.prod(storage.shape(1, ())) > storage.channels


def _flat(blocks: Array) -> Array:
    return lax.collapse(blocks, 2, -1)


def _by_point(
    epilogue: Epilogue, operands: Sequence[Array], result: Result
) -> tuple[Epilogue, dict[str, list[Array]]]:
    """The form is cut along images and points, so an operand has all of them or none."""
    images, _, *sizes, _ = result.shape
    varies = tuple(a.shape[0] * math.prod(a.shape[2:-1]) != 1 for a in operands)
    operands = [
        jnp.broadcast_to(a, (images, a.shape[1], *sizes, a.shape[-1])) if flag else a
        for a, flag in zip(operands, varies, strict=True)
    ]
    epilogue = dataclasses.replace(epilogue, is_per_image=varies)
    return epilogue, epilogue.split(list(map(_flat, operands)))
