"""Deformable convolution, v1 and modulated v2."""

import math
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from jdnn import checks, forms
from jdnn.dtypes import accumulator_type, common_type
from jdnn.geometry import options
from jdnn.geometry.taps import FAR_OUTSIDE, any_nan, combine, linear_taps
from jdnn.geometry.window import Padding, PerAxis, Window
from jdnn.layouts import Tensor
from jdnn.layouts.axes import channels_last, filters_last, in_layout
from jdnn.ops._jit import ARRAY, WEIGHTS, operator
from jdnn.ops.bias_add import add_bias, read_bias
from jdnn.primitive.rules import contract
from jdnn.typing import Implementation, Layout, Result


@operator(x=ARRAY, offset=ARRAY, weight=WEIGHTS, bias=ARRAY, mask=ARRAY)
def deform_conv(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    border: Literal["zeros", "legacy"] = "zeros",
    precision: lax.PrecisionLike = None,
    layout: Layout = "channels_last",
    implementation: Implementation = None,
) -> Array:
    """A convolution whose taps move by learned offsets, as `torchvision.ops.deform_conv2d`.

    For output pixel (i, j), kernel tap (a, b) and input channel c in offset group g, with
    q = (g·KH + a)·KW + b:

        py = i·stride - padding + a·dilation + offset[n, i, j, 2q]
        px = j·stride - padding + b·dilation + offset[n, i, j, 2q + 1]
        y[n, i, j, o] = bias[o] + sum weight[a, b, c, o] · mask[n, i, j, q] · x(n, py, px, c)

    where x is interpolated bilinearly. The number of weight groups G and the number of offset
    groups DG follow from the shapes, and are independent. Sums are at least float32, so integers
    are exact only up to 2^24.

    Args:
      x: `[N, H, W, C]`.
      offset: `[N, OH, OW, DG·KH·KW·2]`, (dy, dx) pairs in input pixels. A NaN makes the outputs
        that it feeds NaN. At a whole pixel, the gradient is the slope to the right.
      weight: `[KH, KW, C/G, OC]`; channels-first, `[OC, C/G, KH, KW]`.
      bias: `[OC]`.
      mask: `[N, OH, OW, DG·KH·KW]`, used as it is, with no sigmoid.
      stride: One integer, or one per axis.
      padding: An integer, an integer or a (low, high) pair per axis, "SAME" or "VALID".
      dilation: One integer, or one per axis; 1 is dense.
      border: "zeros" counts each neighbour outside x as 0. "legacy", OpenVINO's default, gives 0
        unless 0 <= p < size on both axes, and then clamps p to the last pixel.
      precision: That of the matrix product on a GPU or TPU. A CPU always has full precision.
      layout: "channels_last", or "channels_first" for PyTorch's tensors.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[N, OH, OW, OC]`, of the type that x and weight share.

    Example:
      >>> x = jnp.array([10.0, 20.0, 30.0]).reshape(1, 1, 3, 1)
      >>> half_right = jnp.tile(jnp.array([0.0, 0.5]), (1, 1, 3, 1))
      >>> jdnn.deform_conv(x, half_right, jnp.ones((1, 1, 1, 1))).ravel().tolist()
      [15.0, 25.0, 15.0]
    """
    checks.choice("border", border, ("zeros", "legacy"))
    precision = checks.precision(precision)
    maps = channels_last("x", checks.real("x", x), layout, (2,))
    filters = checks.real("weight", filters_last("weight", weight, layout, 2))
    (images, *sizes, channels), (*kernel, inputs, features) = maps.shape, filters.shape
    checks.map_size("x", sizes)
    groups = max(channels // max(inputs, 1), 1)
    checks.shape(
        "weight",
        weight,
        groups * inputs == channels and features % groups == 0,
        f"have C/G input channels, where G divides x's {channels} channels and its own outputs",
    )
    window, positions = Window(sizes, kernel, stride, padding, dilation), math.prod(kernel)
    shifts, scale = _read_offsets(offset, mask, layout, maps, window)
    offset_groups = shifts.shape[-2] // positions
    dtype, sums = common_type(maps, filters), accumulator_type(maps, filters)

    shifts = lax.collapse(shifts, 1, -1).astype(accumulator_type(maps, filters, shifts))
    pairs = zip(window.taps(offset_groups), jnp.unstack(shifts, axis=-1), strict=True)
    moved = [origin[None].astype(shift.dtype) + shift for origin, shift in pairs]
    axes = [
        linear_taps(_legacy(position, size) if border == "legacy" else position, size)
        for position, size in zip(moved, sizes, strict=True)
    ]
    weights, rows = combine(axes, sizes, lax.collapse(scale, 1).astype(sums), any_nan(moved))

    by_group = filters.reshape(positions, inputs, groups, features // groups).swapaxes(1, 2)
    y = contract(
        forms.DEFORM_CONV,
        options.DeformConvOptions(offset_groups, precision),
        implementation,
        {"out": Result((images, math.prod(window.output), features), sums)},
        x=lax.collapse(maps, 1, 3).astype(dtype),
        rows=jnp.stack(rows, axis=1),
        weight=jnp.stack(weights, axis=1),
        filters=by_group.astype(dtype),
    )["out"]
    if bias is not None:
        y = add_bias(y, read_bias(bias, features))
    return in_layout(y.astype(dtype).reshape(images, *window.output, features), layout)


def _read_offsets(
    offset: Tensor, mask: Tensor | None, layout: Layout, x: Array, window: Window
) -> tuple[Array, Array]:
    """The offsets as [N, OH, OW, DG·KH·KW, 2], and a mask for each of them."""
    pixels, channels = (x.shape[0], *window.output), x.shape[-1]
    positions = math.prod(window.kernel)
    shifts = channels_last("offset", checks.real("offset", offset), layout, (2,))
    groups, spare = divmod(shifts.shape[-1], 2 * positions)
    fits = shifts.shape[:-1] == pixels and groups > 0 and spare == channels % groups == 0
    per_pixel = f"have batch {pixels[0]}, the output's size {pixels[1:]} and"
    per_group = f"DG·{2 * positions} channels, where DG divides x's {channels} channels"
    checks.shape("offset", offset, fits, f"{per_pixel} {per_group}")
    longest = max(window.sizes)
    checks.resolution("offset", shifts, longest, f"the {longest} pixels of an axis of x")
    samples = *pixels, groups * positions
    checks.count("the number of offsets for one image", math.prod(samples[1:]))
    if mask is None:
        return shifts.reshape(*samples, 2), jnp.ones(samples, jnp.float32)
    scale = channels_last("mask", checks.real("mask", mask), layout, (2,))
    checks.shape("mask", mask, scale.shape == samples, f"{per_pixel} {samples[-1]} channels")
    return shifts.reshape(*samples, 2), scale


def _legacy(position: Array, size: int) -> Array:
    clamped = jnp.where(position >= size - 1, size - 1, position)
    return jnp.where((position >= 0) & (position < size), clamped, FAR_OUTSIDE)
