"""The ROI forms on a GPU: the tables of kernels."""

import functools
import math

from jax import Array

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import RoiSumOptions
from jdnn.geometry.roi_blocks import merge_blocks, split_blocks
from jdnn.geometry.roi_search import with_terms_gradients
from jdnn.pallas.gpu import roi_max, roi_sum
from jdnn.pallas.gpu.channels import SECTOR_BYTES
from jdnn.pallas.gpu.device import Gpu
from jdnn.typing import FUSED, Kernels, Result


def _sum_input_gradient(gpu: Gpu, options: RoiSumOptions, x: Result, **arrays: Array) -> Array:
    """Atomics on narrow blocks fill no sector. If they outnumber x, it is summed channels-last."""
    sets, images, blocks, *sizes, block = x.shape
    out = arrays["out"]
    fills_a_sector = block * accumulator_type(x).itemsize >= SECTOR_BYTES
    if fills_a_sector or out.size * 2 ** len(sizes) < math.prod(x.shape):
        return roi_sum.input_gradient(gpu, options, x, **arrays)
    merged = Result((sets, images, 1, *sizes, blocks * block), x.dtype)
    arrays["out"] = merge_blocks(out)[:, :, None]
    return split_blocks(roi_sum.input_gradient(gpu, options, merged, **arrays), x)


SUM_KERNELS: Kernels = {
    "out": roi_sum.forward,
    "x": _sum_input_gradient,
    **{f"terms_{axis}": functools.partial(roi_sum.terms_gradient, axis) for axis in "zyx"},
}
PYRAMID_KERNELS: Kernels = {"out": roi_sum.pyramid}
MAX_KERNELS: Kernels = {FUSED: roi_max.maximum}
PICK_KERNELS = with_terms_gradients(roi_max.pick, roi_max.pick_gradient)
