"""What the pools share: reading their windows."""

import math

from jax import Array

from jdnn import checks
from jdnn.geometry.pool import PoolAxis, Pooling
from jdnn.geometry.window import Padding, PerAxis, extent, read_padding, steps
from jdnn.typing import Shape


def read_pooling(
    maps: Array,
    window: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    dilation: PerAxis | None,
    ceil_mode: bool,
    count_include_pad: bool | None = None,
) -> Pooling:
    """The windows on maps in blocks. Only a mean says whether it counts the padding."""
    checks.flag("ceil_mode", ceil_mode)
    images, blocks, *sizes, _ = maps.shape
    taps = checks.integers("window", window, len(sizes))
    strides = taps if stride is None else steps("stride", stride, len(sizes))
    dilations = steps("dilation", dilation, len(sizes))
    extents = tuple(map(extent, taps, dilations))
    pairs = read_padding(padding, sizes, extents, strides)

    def read_axis(k: int) -> PoolAxis:
        size, (low, high), step = sizes[k], pairs[k], strides[k]
        checks.count("the padded size of x, with a step", low + size + high + step + dilations[k])
        whole, spare = divmod(low + size + high - extents[k], step)
        has_partial = ceil_mode and spare > 0 and (whole + 1) * step < low + size
        counted = {None: None, True: (-low, size + high), False: (0, size)}[count_include_pad]
        return PoolAxis(size, whole + 1 + has_partial, taps[k], step, dilations[k], low, counted)

    pooling = Pooling(tuple(map(read_axis, range(len(sizes)))))
    if min(pooling.windows) < 1:
        padded = tuple(size + sum(pair) for size, pair in zip(sizes, pairs, strict=True))
        raise checks.ShapeError(
            f"window spans {extents}, but must fit in x, whose spatial size is {padded} with its "
            "padding"
        )
    largest = tuple(map(max, pooling.sizes, pooling.windows))
    checks.count("the number of pixels in an image", math.prod(largest))
    checks.count("the number of rows in x", images * blocks * math.prod(largest[:-1]))
    return pooling


def pooled_shape(maps: Array, pooling: Pooling) -> Shape:
    return *maps.shape[:2], *pooling.windows, maps.shape[-1]
