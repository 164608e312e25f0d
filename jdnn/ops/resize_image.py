"""Resizing as Pillow does it, of whole images or of traced crops."""

from typing import Literal, cast, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jdnn import checks, forms
from jdnn.dtypes import convert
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


@operator(x=IN_PLACE, crop=ARRAY)
def resize_image(
    x: Tensor,
    size: PerAxis,
    *,
    method: Method | Literal["bilinear", "bicubic"] = "cubic",
    crop: ArrayLike | None = None,
    width_first: bool = False,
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

    uint8 has weights in 22-bit fixed point, and is rounded and clipped after each axis. Floats are
    not, and are differentiable. "nearest" copies any type; the other methods take other integers
    as float32. Channels are independent, whereas Pillow multiplies RGBA by its alpha first.

    A crop is cut out first, as by Pillow's `crop`: no pixel outside it is read, and any part of it
    beyond x is 0. It is traced, so one compiled program serves every photo that fits a padded
    canvas, and random crops in training. On a CPU the time follows the crop's size.

    Args:
      x: `[N, H, W, C]`.
      size: The output's (height, width), which is the reverse of Pillow's order, or one for both.
      method: See above. "bilinear" and "bicubic" mean "linear" and "cubic".
      crop: Integers `[N, 4]`, or `[4]` for all the images: top, left, height and width. A height or
        width below 1 or above 2^22 gives an image of zeros.
      width_first: Whether uint8 always has its width resized first, as up to Pillow 12.1, and in
        12.3 unless an image is over 100 times as tall as wide. By default the order is Pillow 13's:
        the height is first if it shrinks, by more than twice as many pixels as the width does.
      layout: "channels_last", or "channels_first" for PyTorch's tensors.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[N, height, width, C]`.

    Example:
      >>> canvas = jnp.uint8([[10, 20, 30, 40, 255]]).reshape(1, 1, 5, 1)
      >>> jdnn.resize_image(canvas, (1, 2), method="box", crop=[[0, 0, 1, 4]]).ravel().tolist()
      [15, 35]
    """
    kind = cast(Method, checks.method(method, get_args(Method)))
    checks.flag("width_first", width_first)
    given, storage = as_blocks("x", x, layout, (2,))
    maps = checks.numeric("x", given)
    if kind != "nearest" and given.dtype != np.uint8:
        maps = checks.real("x", maps)
    images, blocks, *canvas, block = maps.shape
    height, width = checks.integers("size", size, 2)
    for name, sizes in (("x", canvas), ("the result", (height, width))):
        checks.map_size(name, sizes)
        checks.at_most(f"the length of a row of {name}", sizes[1] * block, _ROW_LIMIT)

    crops = {} if crop is None else {"crop": _crops(crop, images)}
    wanted = {"out": Result((images, blocks, height, width, block), maps.dtype)}
    static = ResizeImageOptions(kind, width_first)
    y = contract(forms.RESIZE_IMAGE, static, implementation, wanted, x=maps, **crops)["out"]
    return storage.restore(y.astype(given.dtype) if kind == "nearest" else y)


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
