"""The "depthwise" schedule, for groups so narrow that a GEMM would leave most lanes idle."""

import math

from jdnn.geometry.convolution import Convolution
from jdnn.geometry.window import extent
from jdnn.pallas.cpu.conv.depthwise.kernels import convolve, correlate
from jdnn.pallas.cpu.tuning import depthwise as tuning

__all__ = ["convolve", "correlate", "fits", "pays"]

# Bounds on the scratch: a group's channels, and the pixels under one window.
_WIDEST_GROUP, _LARGEST_WINDOW = 64, 2**13


def fits(conv: Convolution) -> bool:
    *outer, across = conv.axes
    rows = [min(extent(a.taps, a.dilation), a.output) for a in outer[-1:]]
    window = math.prod([*rows, *(a.taps for a in outer[:-1]), extent(across.taps, across.dilation)])
    is_small = max(across.taps, across.stride) <= tuning.MOST_PRODUCTS and window <= _LARGEST_WINDOW
    is_narrow = max(conv.inputs, conv.outputs) <= _WIDEST_GROUP
    return is_small and is_narrow and math.prod(conv.filter_shape) < 2**31


def pays(conv: Convolution) -> bool:
    return conv.groups > 1 and max(conv.inputs, conv.outputs) <= tuning.NARROW_GROUP
