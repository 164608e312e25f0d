"""Resampling, in every framework's convention."""

import inspect
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.export import is_symbolic_dim
from jax.typing import DTypeLike

from jdnn import checks, forms
from jdnn.dtypes import accumulator_type
from jdnn.geometry import options
from jdnn.geometry.epilogue import Epilogue
from jdnn.geometry.resize import Coordinates, Filter, Rounding, scaling_for
from jdnn.geometry.window import PerAxis
from jdnn.layouts import Blocked, Tensor
from jdnn.layouts.storage import as_blocks
from jdnn.ops._epilogue import with_epilogue
from jdnn.ops._jit import FUSED_POST_OPS, IN_PLACE, operator
from jdnn.post_ops.chain import PostOp
from jdnn.primitive.rules import contract
from jdnn.typing import Implementation, Layout, Result
from jdnn.xla.resample_symbolic import resample_symbolic


@operator(x=IN_PLACE, post_ops=FUSED_POST_OPS)
def resample(
    x: Tensor,
    size: PerAxis | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    method: Literal[
        "nearest", "linear", "cubic", "area", "bilinear", "trilinear", "bicubic"
    ] = "linear",
    coordinates: Coordinates = "half_pixel",
    rounding: Rounding = "half_up",
    antialias: bool = False,
    cubic_a: float = -0.75,
    exclude_outside: bool = False,
    post_ops: Sequence[PostOp] = (),
    dtype: DTypeLike | None = None,
    layout: Layout = "channels_last",
    implementation: Implementation = None,
) -> Array | Blocked:
    """Resizes 1 to 3 spatial axes. The defaults are oneDNN's, and the options ONNX's.

    On an axis of I pixels resized to O, with r the scale if one is given and O/I if not, output
    pixel o reads the input at

    | coordinates | p |
    | --- | --- |
    | half_pixel | (o + 0.5)/r - 0.5 |
    | pytorch_half_pixel | the same, but 0 if O is 1 |
    | half_pixel_symmetric | half_pixel + (I - O/r)/2 |
    | align_corners | o·(I - 1)/(O - 1), or 0 if O is 1 |
    | asymmetric | o/r |

    "area" is PyTorch's, and so its adaptive average pooling: the mean of the pixels from
    floor(o·I/O) up to ceil((o + 1)·I/O). A scale only gives its size, and the options from
    `coordinates` to `exclude_outside` do not apply to it.

    Positions are worked out in exact integers. A pixel of weight 0 is not read, so a NaN reaches
    only the outputs that depend on it. Sums are at least float32, so interpolated integers are
    exact only up to 2^24. Every layout is read and written in place, and an axis of millions of
    samples compiles as quickly as a short one. Under `jax.export`, x's sizes and `size` may be
    symbolic.

    Args:
      x: `[N, I..., C]`, of any float or integer type. Signals `[N, I, C]` that could be one
        picture, being uint8 or having 3 or 4 where its channels would be, need `size` or `scale` as
        a tuple.
      size: The output's size: one integer, or one per axis.
      scale: One ratio, or one per axis. Without `size`, the size is floor(I·scale).
      method: "nearest", which copies integers exactly, "linear", "cubic" or "area". PyTorch's
        "bilinear", "trilinear" and "bicubic" mean the same, as do capitals and enums such as
        `InterpolationMode.BILINEAR`.
      coordinates: See above.
      rounding: For "nearest": "half_up", "half_down", "floor" or "ceil".
      antialias: For "linear" and "cubic": whether to widen the filter by 1/r when shrinking.
      cubic_a: The cubic's coefficient.
      exclude_outside: Whether to drop taps outside x and rescale the rest, not repeat the edge.
      post_ops: Steps from `jdnn.post_ops`. They and the conversion to `dtype` run inside the CPU's
        kernel, unless a derivative is taken.
      dtype: The result's type; by default x's. Integers are rounded, halves to even, and saturated.
      layout: "channels_last", or "channels_first" for PyTorch's tensors.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[N, O..., C]`.

    Example:
      >>> x = jnp.arange(3.0).reshape(1, 3, 1)
      >>> jdnn.resample(x, 5, coordinates="align_corners").ravel().tolist()
      [0.0, 0.5, 1.0, 1.5, 2.0]
    """
    kind = checks.method(method, ("nearest", "linear", "cubic", "area"))
    checks.choice("coordinates", coordinates, get_args(Coordinates))
    checks.choice("rounding", rounding, get_args(Rounding))
    checks.flag("antialias", antialias)
    checks.flag("exclude_outside", exclude_outside)
    checks.number("cubic_a", cubic_a)
    if antialias and kind == "nearest":
        raise ValueError('antialias is True, but must be False with method="nearest"')
    maps, storage = as_blocks("x", x, layout, (1, 2, 3))
    checks.real("x", maps)
    _refuse_one_picture(x, size, scale, layout)
    images, blocks, *sizes, block = maps.shape
    checks.shape("x", x, 0 not in sizes, "have at least a pixel")
    outputs, ratios = _sizes_and_ratios(sizes, size, scale)
    for what, (*outer, last) in (("x", sizes), ("the result", outputs)):
        checks.count(f"the number of lines in {what}", images * blocks * math.prod(outer))
        checks.count(f"the length of a line of {what}", last * block)

    filter_ = Filter(kind, rounding, antialias, cubic_a, exclude_outside)
    if kind == "area":
        _check_area(filter_, coordinates, size, scale)
        coordinates, ratios = "asymmetric", [None] * len(sizes)
    lengths = list(zip(sizes, outputs, ratios, strict=True))
    is_symbolic = any(map(is_symbolic_dim, (*sizes, *outputs))) and implementation in (None, "xla")
    axes = () if is_symbolic else tuple(scaling_for(*n, coordinates, filter_) for n in lengths)
    for axis in axes:
        checks.count("an axis of x with the filter's width", axis.sources + len(axis.steps) - 1)

    wanted = Result((images, blocks, *outputs, block), checks.result_type(dtype, maps.dtype))
    copies = kind == "nearest" or (not is_symbolic and all(axis.copies for axis in axes))
    if maps.dtype == bool and not copies:
        raise TypeError(f'x has type bool, but must be a number with method="{kind}"')
    maps = maps.astype(jnp.uint8) if maps.dtype == bool else maps
    sums = maps.dtype if copies else accumulator_type(maps, wanted)

    def compute(maps: Array, epilogue: Epilogue, operands: Sequence[Array], like: Result) -> Array:
        if is_symbolic:
            y = resample_symbolic(maps.astype(sums), lengths, coordinates, filter_)
            return epilogue.apply(y, operands, like.dtype)
        static, arrays = options.ResampleOptions(axes, epilogue), epilogue.split(operands)
        results = contract(forms.RESAMPLE, static, implementation, {"out": like}, x=maps, **arrays)
        return results["out"]

    return storage.restore(with_epilogue(compute, maps, sums, post_ops, wanted, storage))


def _refuse_one_picture(x: Tensor, size: object, scale: object, layout: Layout) -> None:
    """A picture without its batch axis would pass for signals, and be resized along one axis."""
    name, value = ("scale", scale) if size is None else ("size", size)
    says_rank = isinstance(size, tuple) or isinstance(scale, tuple)
    if isinstance(x, Blocked) or np.ndim(x) != 3 or says_rank or value is None:
        return
    channels = np.shape(x)[-1 if layout == "channels_last" else 0]
    if jnp.result_type(x) == np.uint8 or channels in (3, 4):
        raise ValueError(
            f"x has shape {np.shape(x)}, which could be one picture or a batch of signals: pass "
            f"x[None] for a picture, or {name}=({value},) for signals"
        )


def _check_area(filter_: Filter, coordinates: Coordinates, size: object, scale: object) -> None:
    given = filter_._asdict() | {"coordinates": coordinates}
    parameters = inspect.signature(resample).parameters
    for name, value in given.items():
        if name != "method" and value != parameters[name].default:
            raise ValueError(f'{name} is {value!r}, but must be left out with method="area"')
    if size is not None and scale is not None:
        raise ValueError('size and scale are both given, but method="area" takes only one')


def _sizes_and_ratios(
    sizes: list[int], size: PerAxis | None, scale: float | Sequence[float] | None
) -> tuple[Sequence[int], Sequence[Fraction | None]]:
    """A ratio is None if it is that of the sizes."""
    if size is None and scale is None:
        raise ValueError("size and scale are both None, but one must be given")
    given = () if size is None else checks.one_per_axis("size", size, len(sizes))
    outputs: list[Any] = [n if is_symbolic_dim(n) else checks.integer("size", n, 1) for n in given]
    if scale is None:
        return outputs, [None] * len(sizes)
    scales = checks.one_per_axis("scale", scale, len(sizes))
    for factor in scales:
        checks.number("scale", factor)
    natural = list(map(_scaled, sizes, scales))
    if min(scales) <= 0 or 0 in (outputs or natural):
        raise checks.ShapeError(f"scale is {scale}, but must leave a pixel of {tuple(sizes)}")
    for output in natural:
        checks.count("the size that scale gives", output)
    return outputs or natural, list(map(_as_meant, scales))


def _scaled(size: int, scale: float) -> int:
    """floor(size·scale). A symbolic size needs a fraction that gives the same, whatever it is."""
    if not is_symbolic_dim(size):
        return math.floor(size * scale)
    (up, down), every = _as_meant(scale).as_integer_ratio(), np.arange(checks.AXIS_LIMIT)
    if (np.floor(every * scale) != every * up // down).any():
        raise ValueError(
            f"scale is {scale}, but with a symbolic size must be a fraction such as 1.5 or 1/3, "
            "whose products do not round down; pass size instead"
        )
    return size * up // down


def _as_meant(scale: float) -> Fraction:
    """1/10 for 0.1, in float32 or float64: the float itself would put pixel 1 just short of 10."""
    exact = Fraction(scale)
    simple = exact.limit_denominator(1000)
    if np.float32(simple) == np.float32(scale):
        return simple
    return exact.limit_denominator(2**24) or Fraction(1, 2**24)
