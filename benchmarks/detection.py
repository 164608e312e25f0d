"""Workloads for the ROI operators."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

import jdnn
from benchmarks.peers import onnx_runner, vision
from benchmarks.workload import ACTIVATION, PLAIN, Peer, Workload, normal, openvino_peers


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
    reduce: str = "mean",
) -> Workload:
    n, h, w, c = shape
    x, rois = normal(n, c, h, w), boxes(count, n, h, w, sides)
    x = np.abs(x) if reduce == "max" else x  # OpenVINO's maximum never goes below 0.
    corners, index = rois[:, 1:], rois[:, 0].astype(np.int64)

    def graph(opset: Any, x: Any, corners: Any, index: Any) -> Any:
        mode = {"mean": "avg", "max": "max"}[reduce]
        return opset.roi_align(x, corners, index, bins, bins, ratio, 1.0, mode, "asymmetric")

    work = Workload(
        (x, rois),
        (ACTIVATION, PLAIN),
        partial(jdnn.roi_align, output_size=bins, sampling_ratio=ratio, reduce=reduce),
        gradients=[0],
        torch_has_channels_last=False,
        peers=openvino_peers(graph, (x, corners, index.astype(np.int32))),
    )
    if reduce == "max":  # torchvision has no maximum, and ONNX's is another function.
        return work
    attributes = {"output_height": bins, "output_width": bins, "sampling_ratio": ratio}
    attributes["coordinate_transformation_mode"] = "output_half_pixel"
    onnx = partial(onnx_runner, "RoiAlign", (x, corners, index), opset=16, **attributes)
    return dataclasses.replace(
        work,
        torch=lambda x, rois: vision().roi_align(x, rois, bins, sampling_ratio=ratio),
        peers=[*work.peers, Peer("ONNX Runtime", onnx)],
    )


def multiscale_roi_align(count: int) -> Workload:
    """The pyramid of an 800x1216 image. Sides are log-uniform, so that every level has boxes."""
    rng, size, strides = np.random.default_rng(count), np.array([1216, 800]), (4, 8, 16, 32)
    sides = 2 ** rng.uniform(5, 9.25, (count, 1)) * rng.uniform(0.75, 1.3, (count, 2))
    start = rng.uniform(0, 1, (count, 2)) * (size - sides)
    rois = np.hstack([np.zeros((count, 1)), start, start + sides]).astype(np.float32)
    levels = [normal(1, 256, *size[::-1] // stride) for stride in strides]

    def call(rois: Any, *levels: Any, **options: Any) -> Any:
        options |= {"spatial_scales": [1 / stride for stride in strides], "sampling_ratio": 2}
        return jdnn.multiscale_roi_align(levels, rois, 7, **options)

    def torch(rois: Any, *levels: Any) -> Any:
        maps = {str(k): level for k, level in enumerate(levels)}
        pooler = vision().MultiScaleRoIAlign(list(maps), 7, sampling_ratio=2)
        return pooler(maps, [rois[:, 1:]], [(800, 1216)])

    return Workload(
        (rois, *levels),
        (PLAIN, *[ACTIVATION] * len(levels)),
        call,
        gradients=[1, 2, 3, 4],
        torch=torch,
        torch_has_channels_last=False,
    )


def on_the_finest_level(rois: Any, finest: Any, *_: Any, **options: Any) -> Any:
    """What `multiscale_roi_align`'s workload would cost with no pyramid."""
    return jdnn.roi_align(finest, rois, 7, spatial_scale=1 / 4, sampling_ratio=2, **options)


def roi_pool(shape: tuple[int, ...], count: int, method: str = "max") -> Workload:
    n, h, w, c = shape
    x, rois = normal(n, c, h, w), boxes(count, n, h, w, (4, 32))
    if method == "bilinear":
        rois /= np.float32([1, w - 1, h - 1, w - 1, h - 1])

    def graph(opset: Any, x: Any, rois: Any) -> Any:
        return opset.roi_pooling(x, rois, [7, 7], 1.0, method)

    peers = openvino_peers(graph, (x, rois))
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
        torch_has_channels_last=False,
        peers=[*peers, Peer("ONNX Runtime", onnx)],
    )
