"""Workloads for deformable convolution and the ROI operators."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

import jdnn
from benchmarks.peers import onnx_runner, openvino_runner, vision
from benchmarks.workload import ACTIVATION, FILTERS, PLAIN, Case, Workload, normal


def deform_conv(
    n: int, h: int, w: int, c: int, o: int, groups: int = 1, moves: int = 1, dtype: Any = np.float32
) -> Workload:
    """3x3 with a mask and offsets of sigma 2, in `moves` offset groups."""
    x, weight = normal(n, c, h, w), normal(o, c // groups, 3, 3)
    offset, mask = 2 * normal(n, 18 * moves, h, w, seed=1), normal(n, 9 * moves, h, w, seed=2)
    arrays = [array.astype(dtype) for array in (x, offset, weight, mask)]
    # The peers have no bfloat16 kernel for the CPU, so they get the same values as float32.
    x, offset, weight, mask = (array.astype(np.float32) for array in arrays)

    def graph(opset: Any, x: Any, offset: Any, mask: Any) -> Any:
        ones = [1, 1]
        return opset.deformable_convolution(
            *(x, offset, opset.constant(weight), ones, ones, ones, ones, mask),
            group=groups,
            deformable_group=moves,
            bilinear_interpolation_pad=True,
        )

    def torch_call(*tensors: Any) -> Any:
        x, offset, weight, mask = (t if t.is_cuda else t.float() for t in tensors)
        return vision().deform_conv2d(x, offset, weight, padding=1, mask=mask)

    openvino = partial(openvino_runner, graph, (x, offset, mask))
    attributes = {"group": groups, "offset_group": moves, "pads": [1] * 4}
    onnx = partial(onnx_runner, "DeformConv", (x, weight, offset, None, mask), **attributes)
    return Workload(
        arrays,
        (ACTIVATION, ACTIVATION, FILTERS, ACTIVATION),
        lambda x, offset, w, mask, **k: jdnn.deform_conv(x, offset, w, mask=mask, padding=1, **k),
        flops=2 * n * h * w * weight.size,
        gradients=range(4),
        torch=torch_call,
        peers=[
            ("OpenVINO", openvino),
            ("OpenVINO", partial(openvino, channels_last=[0])),
            ("ONNX Runtime", partial(onnx, opset=19, constants=[1])),
        ],
        tolerance=1e-4 if dtype == np.float32 else 2e-2,
    )


def boxes(count: int, n: int, h: int, w: int, sides: tuple[int, int]) -> np.ndarray:
    """Boxes inside the map, in random order, with sides uniform in the given range."""
    rng = np.random.default_rng(count)
    size = rng.uniform(*sides, (count, 2))
    start = rng.uniform(0, 1, (count, 2)) * ([w - 1, h - 1] - size)
    return np.hstack([rng.integers(0, n, (count, 1)), start, start + size]).astype(np.float32)


def roi_align(
    shape: tuple[int, ...],
    count: int,
    bins: int = 7,
    ratio: int = 2,
    sides: tuple[int, int] = (4, 32),
) -> Workload:
    n, h, w, c = shape
    x, rois = normal(n, c, h, w), boxes(count, n, h, w, sides)
    corners, index = rois[:, 1:], rois[:, 0].astype(np.int64)

    def graph(opset: Any, x: Any, corners: Any, index: Any) -> Any:
        return opset.roi_align(x, corners, index, bins, bins, ratio, 1.0, "avg", "asymmetric")

    openvino = partial(openvino_runner, graph, (x, corners, index.astype(np.int32)))
    attributes = {"output_height": bins, "output_width": bins, "sampling_ratio": ratio}
    attributes["coordinate_transformation_mode"] = "output_half_pixel"
    onnx = partial(onnx_runner, "RoiAlign", (x, corners, index), opset=16, **attributes)
    return Workload(
        (x, rois),
        (ACTIVATION, PLAIN),
        partial(jdnn.roi_align, output_size=bins, sampling_ratio=ratio),
        gradients=[0],
        torch=lambda x, rois: vision().roi_align(x, rois, bins, sampling_ratio=ratio),
        peers=[
            ("OpenVINO", openvino),
            ("OpenVINO", partial(openvino, channels_last=[0])),
            ("ONNX Runtime", onnx),
        ],
    )


def roi_pool(shape: tuple[int, ...], count: int, method: str) -> Workload:
    n, h, w, c = shape
    x, rois = normal(n, c, h, w), boxes(count, n, h, w, (4, 32))
    if method == "bilinear":
        rois /= np.float32([1, w - 1, h - 1, w - 1, h - 1])

    def graph(opset: Any, x: Any, rois: Any) -> Any:
        return opset.roi_pooling(x, rois, [7, 7], 1.0, method)

    openvino = partial(openvino_runner, graph, (x, rois))
    peers = [("OpenVINO", openvino), ("OpenVINO", partial(openvino, channels_last=[0]))]
    call = partial(jdnn.roi_pool, output_size=7, method=method)
    if method == "bilinear":
        return Workload((x, rois), (ACTIVATION, PLAIN), call, peers=peers)
    onnx = partial(onnx_runner, "MaxRoiPool", (x, rois), opset=16, pooled_shape=[7, 7])
    return Workload(
        (x, rois),
        (ACTIVATION, PLAIN),
        call,
        gradients=[0],
        torch=lambda x, rois: vision().roi_pool(x, rois, 7),
        peers=[*peers, ("ONNX Runtime", onnx)],
    )


CASES = [
    Case("deform_conv 1x64x64x128 to 128", partial(deform_conv, 1, 64, 64, 128, 128), 1.5, 25),
    Case("deform_conv 1x61x67x96 to 200", partial(deform_conv, 1, 61, 67, 96, 200), 1.5, 25),
    Case("deform_conv 1x128x128x64 to 64", partial(deform_conv, 1, 128, 128, 64, 64)),
    Case("deform_conv 2x50x76x256 to 256", partial(deform_conv, 2, 50, 76, 256, 256)),
    Case("deform_conv 4 and 4 groups", partial(deform_conv, 1, 64, 64, 128, 128, 4, 4)),
    Case("deform_conv depthwise", partial(deform_conv, 1, 64, 64, 128, 128, 128)),
    Case("deform_conv bfloat16", partial(deform_conv, 1, 64, 64, 128, 128, dtype=jnp.bfloat16)),
    Case("roi_align 1x100x152x256, 512 boxes", partial(roi_align, (1, 100, 152, 256), 512), 12, 25),
    Case("roi_align 1x97x151x200, 500 boxes", partial(roi_align, (1, 97, 151, 200), 500), 12, 25),
    Case("roi_align 14x14 adaptive", partial(roi_align, (1, 100, 152, 256), 100, 14, 0, (4, 90))),
    Case("roi_align 3 channels", partial(roi_align, (1, 480, 640, 3), 100, 56, 0, (32, 400))),
    Case("roi_pool max 1x38x50x512", partial(roi_pool, (1, 38, 50, 512), 300, "max"), 1.5, 5),
    Case("roi_pool max 1x37x51x320", partial(roi_pool, (1, 37, 51, 320), 301, "max"), 1.5, 5),
    Case(
        "roi_pool bilinear 1x38x50x512", partial(roi_pool, (1, 38, 50, 512), 300, "bilinear"), 1.5
    ),
    Case(
        "roi_pool bilinear 1x37x51x200", partial(roi_pool, (1, 37, 51, 200), 301, "bilinear"), 1.5
    ),
]

# Each makes its workload at a given multiple of the size.
GROWTH = {
    "deform_conv, batch": lambda k: deform_conv(k, 64, 64, 64, 64),
    "deform_conv, pixels": lambda k: deform_conv(1, 64 * k, 64, 64, 64),
    "roi_align, boxes": lambda k: roi_align((1, 100, 152, 256), 512 * k),
    "roi_pool max, boxes": lambda k: roi_pool((1, 38, 50, 512), 300 * k, "max"),
    "roi_pool bilinear, boxes": lambda k: roi_pool((1, 38, 50, 512), 300 * k, "bilinear"),
}
