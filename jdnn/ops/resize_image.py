"""Resizing as Pillow does it, of whole images or of traced crops."""

import enum
from typing import Literal, cast, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jdnn import checks, foreign, forms
from jdnn.dtypes import common_type, convert, float_type
from jdnn.geometry.image_filters import Method
from jdnn.geometry.options import ResizeImageOptions
from jdnn.geometry.window import PerAxis
from jdnn.layouts import Blocked, Tensor
from jdnn.layouts.storage import as_blocks
from jdnn.ops._jit import ARRAY, IN_PLACE, operator
from jdnn.primitive.rules import contract
from jdnn.typing import Implementation, Layout, Result

# Kernels number a row's elements in 32 bits, times the 16 rows that they transpose together.
_ROW_LIMIT = 2**26
# Grey, RGB and RGBA.
_PICTURE_CHANNELS = 1, 3, 4


@operator(x=IN_PLACE, crop=ARRAY)
def resize_image(
    x: Tensor,
    size: PerAxis,
    *,
    method: Method | Literal["bilinear", "bicubic"] | enum.Enum | int = "cubic",
    crop: ArrayLike | None = None,
    width_first: bool = False,
    dtype: DTypeLike | None = None,
    layout: Layout = "channels_last",
    implementation: Implementation = None,
) -> Array | Blocked:
    """Pillow's `Image.resize`, bit for bit on uint8, of whole images or of traced crops.

    On an axis of I pixels resized to O, output pixel o is centred at p = (o + 0.5)·I/O. Input pixel
    i weighs f((i + 0.5 - p) / max(I/O, 1)), and each output's weights are scaled to sum to 1.

    | method | f(u) |
    | --- | --- |
    | nearest | None: o copies pixel floor(p) |
    | box | 1 for -0.5 < u ≤ 0.5 |
    | linear | 1 - abs(u), within 1 |
    | cubic | Keys's cubic with a = -0.5, within 2 |
    | lanczos | sinc(u)·sinc(u/3), within 3 |

    An integer result is rounded and clipped after each axis. uint8 has weights in 22-bit fixed
    point, and the other integers are summed in float64, as in Pillow's modes "I;16" and "I"; there
    "lanczos" may round a sum that lies on a half the other way. Floats are differentiable. Channels
    are independent, whereas Pillow multiplies RGBA by its alpha first.

    A crop is cut out first, as by Pillow's `crop`: no pixel outside it is read, and any part of it
    beyond x is 0. It is traced, so one compiled program serves every photo that fits a padded
    canvas, and random crops in training. On a CPU the time follows the crop's size.

    Args:
      x: `[N, H, W, C]`, or one picture: `[H, W, C]`, `[H, W]` or a PIL image.
      size: The output's (height, width), which is the reverse of Pillow's order, or one for both.
      method: See above. "bilinear" and "bicubic" mean "linear" and "cubic". Capitals, Pillow's
        constants such as `Image.BICUBIC`, and torchvision's `InterpolationMode` serve too. OpenCV's
        constants do not: a number is read as Pillow's.
      crop: Integers `[N, 4]`, or `[4]` for all the images: top, left, height and width. A height or
        width below 1 or above 2^22 gives an image of zeros.
      width_first: Whether integers always have their width resized first. Pass True for the pixels
        of any Pillow before 13; only 12.3 differs, on an image over 100 times as tall as wide. By
        default the order is Pillow 13's: the height is first if it shrinks, by more than twice as
        many pixels as the width does.
      dtype: The result's type. By default it is x's, but float32 for integers other than uint8
        unless the method is "nearest". For an integer type, x is first rounded and clipped to it.
      layout: "channels_last", or "channels_first" for PyTorch's tensors.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[N, height, width, C]`, without the axes that x lacked.

    Example:
      >>> canvas = jnp.uint8([[10, 20, 30, 40, 255]]).reshape(1, 1, 5, 1)
      >>> jdnn.resize_image(canvas, (1, 2), method="box", crop=[[0, 0, 1, 4]]).ravel().tolist()
      [15, 35]
    """
    kind = _read_method(method)
    checks.flag("width_first", width_first)
    lacking = _lacking_axes(x, layout)
    batch = x if isinstance(x, Blocked) else jnp.expand_dims(x, lacking)
    given, storage = as_blocks("x", batch, layout, (2,))
    maps = checks.numeric("x", given)
    keeps_type = kind == "nearest" or given.dtype == np.uint8
    dtype = checks.result_type(dtype, given.dtype if keeps_type else float_type(given))
    if dtype.kind in "iu":
        maps = convert(maps, dtype)
    elif kind != "nearest":
        maps = maps.astype(common_type(maps, Result((), dtype)))
    images, blocks, *canvas, block = maps.shape
    height, width = checks.integers("size", size, 2)
    for name, sizes in (("x", canvas), ("the result", (height, width))):
        checks.map_size(name, sizes)
        checks.at_most(f"the length of a row of {name}", sizes[1] * block, _ROW_LIMIT)

    crops = {} if crop is None else {"crop": _crops(crop, images)}
    wanted = {"out": Result((images, blocks, height, width, block), maps.dtype)}
    static = ResizeImageOptions(kind, width_first)
    y = contract(forms.RESIZE_IMAGE, static, implementation, wanted, x=maps, **crops)["out"]
    resized = storage.restore(y.astype(dtype))
    return resized if isinstance(resized, Blocked) else resized.squeeze(lacking)


def _read_method(method: object) -> Method:
    if type(method) is int and 0 <= method < len(foreign.PILLOW_FILTERS):
        method = foreign.PILLOW_FILTERS[method]
    return cast(Method, checks.method(method, get_args(Method)))


def _lacking_axes(x: Tensor, layout: Layout) -> tuple[int, ...]:
    """Those that make a batch of one picture."""
    shape, is_last = np.shape(x), layout == "channels_last"
    if isinstance(x, Blocked) or len(shape) == 4:
        return ()
    checks.shape("x", checks.array("x", x), len(shape) in (2, 3), "have 2, 3 or 4 axes")
    if len(shape) == 2:
        return 0, 3 if is_last else 1
    channels, _, other_end = shape[::-1] if is_last else shape
    if other_end in _PICTURE_CHANNELS and isinstance(channels, int) and channels > 4:
        other = "channels_first" if is_last else "channels_last"
        raise ValueError(
            f'x has shape {shape}, which with layout="{layout}" is a picture of {channels} '
            f'channels: pass layout="{other}" if it has {other_end}, or else x[None]'
        )
    return (0,)


def _crops(crop: ArrayLike, images: int) -> Array:
    """[N, 4] of int32. One that is empty, too large or far away becomes a pixel beside x."""
    crop = checks.array("crop", crop)
    if crop.dtype.kind not in "iu":
        raise TypeError(f"crop has type {crop.dtype}, but must be integers")
    fits = crop.shape in ((images, 4), (1, 4), (4,))
    checks.shape("crop", crop, fits, f"be [{images}, 4] or [4]: top, left, height and width")
    crop = jnp.broadcast_to(convert(crop, np.dtype(np.int32)), (images, 4))
    least = np.array([[-checks.AXIS_LIMIT] * 2 + [1] * 2], np.int32)
    is_valid = ((crop >= least) & (crop <= checks.AXIS_LIMIT)).all(1, keepdims=True)
    return jnp.where(is_valid, crop, np.array([[-1, -1, 1, 1]], np.int32))
