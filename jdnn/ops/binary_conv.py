"""The convolution of signs, on packed bits."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jdnn import checks, forms
from jdnn.geometry import options
from jdnn.geometry.bits import pack, unpack, used_bits
from jdnn.geometry.margins import PaddingMode, repeated_pixel
from jdnn.geometry.taps import OUTSIDE
from jdnn.geometry.window import Padding, PerAxis, Window, read_padding_mode
from jdnn.layouts import Tensor
from jdnn.layouts.axes import channels_last, filters_last, in_layout
from jdnn.ops._jit import ARRAY, WEIGHTS, operator
from jdnn.ops.binarize import check_packed
from jdnn.primitive.rules import contract
from jdnn.typing import Implementation, Layout, Result


@operator(x_bits=ARRAY, weight_bits=WEIGHTS, batch_like="x_bits")
def binary_conv(
    x_bits: Tensor,
    weight_bits: Tensor,
    *,
    channels: int,
    stride: PerAxis | None = 1,
    padding: Padding = 0,
    padding_mode: str = "zeros",
    dilation: PerAxis | None = 1,
    groups: int = 1,
    pad_value: int = 0,
    layout: Layout = "channels_last",
    implementation: Implementation = None,
) -> Array:
    """A convolution in 1 to 3 dimensions in which bit 1 stands for +1, and bit 0 for -1.

        y = (number of bits compared) - 2·popcount(x XOR weight)

    This is exactly the float convolution of the signs. The unused bits of a last byte are ignored.

    Args:
      x_bits: `[N, I..., ceil(C / 8)]`, from `binarize(x)`.
      weight_bits: `[K..., ceil(C/G / 8), OC]`, from `binarize(weight, axis=-2)`. Channels-first,
        `[OC, ceil(C/G / 8), K...]`; both arrays are then packed along axis 1.
      channels: C, the number of channels in x.
      stride: One integer, or one per axis. None is 1.
      padding: An integer, an integer or a (low, high) pair per axis, or one of `conv`'s names.
      padding_mode: "zeros" pads with `pad_value`. "reflect", "replicate" and "circular" repeat
        pixels of x, as in `conv`.
      dilation: One integer, or one per axis. 1 or None is dense.
      groups: G.
      pad_value: 0, 1 or -1.
      layout: "channels_last", or "channels_first" for PyTorch's tensors.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      int32 `[N, O..., OC]`.

    Example:
      >>> x, weight = jnp.ones((1, 3, 33)), jnp.ones((3, 33, 1))
      >>> bits = jdnn.binarize(x), jdnn.binarize(weight, axis=-2)
      >>> jdnn.binary_conv(*bits, channels=33, padding=1).ravel().tolist()
      [66, 99, 66]
    """
    if isinstance(pad_value, bool) or pad_value not in (0, 1, -1):
        raise ValueError(f"pad_value is {pad_value!r}, but must be 0, 1 or -1")
    mode = read_padding_mode(padding_mode, padding)
    if pad_value and mode != "zeros":
        raise ValueError(
            f"pad_value is {pad_value}, but {mode} padding takes its values from x_bits"
        )
    x = channels_last("x_bits", checks.array("x_bits", x_bits), layout, (1, 2, 3))
    filters = filters_last("weight_bits", weight_bits, layout, x.ndim - 2)
    (images, *sizes, length), (*kernel, filter_length, features) = x.shape, filters.shape
    inputs, spare = divmod(
        checks.integer("channels", channels, 1), checks.integer("groups", groups, 1)
    )
    if spare:
        raise ValueError(f"groups is {groups}, but must divide channels, which is {channels}")
    check_packed("x_bits", x_bits, length, channels)
    check_packed("weight_bits", weight_bits, filter_length, inputs)
    checks.shape("weight_bits", weight_bits, features % groups == 0, f"have {groups} equal groups")
    window, positions = Window(sizes, kernel, stride, padding, dilation, mode), math.prod(kernel)
    points = math.prod(window.output)
    checks.count("the number of pixels in x_bits", math.prod(sizes))
    checks.count("the number of taps for one image", points * positions)
    checks.at_most("the number of bits in a filter", inputs * positions, checks.INDEX_LIMIT // 2)

    x = lax.collapse(x, 1, -1)
    if inputs % 8 and groups > 1:
        x = pack(unpack(x, channels, 2).reshape(*x.shape[:2], groups, inputs), 3)
    x = x.reshape(*x.shape[:2], groups, filter_length)
    filters = filters.reshape(positions, filter_length, groups, features // groups)
    used = used_bits(inputs)
    y = contract(
        forms.BINARY_CONV,
        options.BinaryConvOptions(inputs, int(pad_value)),
        implementation,
        {"out": Result((images, points, features), jnp.int32)},
        x=x & used[None, None, None, :],
        filters=jnp.moveaxis(filters, 2, 0) & used[None, None, :, None],
        rows=_rows(window, mode).reshape(points, positions),
    )["out"]
    return in_layout(y.reshape(images, *window.output, features), layout)


def _rows(window: Window, mode: PaddingMode) -> Array:
    """The pixel that each tap of each output reads, in the flattened map."""
    row, inside = jnp.int32(0), jnp.bool_(True)
    for tap, size in zip(window.taps(), window.sizes, strict=True):
        at = repeated_pixel(mode, tap, size)
        row, inside = row * size + at, inside & (at >= 0) & (at < size)
    return jnp.where(inside, row.astype(jnp.uint32), OUTSIDE)
