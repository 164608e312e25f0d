"""Workloads for grid_sample and deformable attention."""

from functools import partial
from typing import Any

import numpy as np

import jdnn
from benchmarks.peers import functional, onnx_runner, openvino_runner, torch_attention
from benchmarks.workload import ACTIVATION, PLAIN, Case, Workload, normal

LEVELS = ((100, 152), (50, 76), (25, 38), (13, 19))
PIXELS = sum(height * width for height, width in LEVELS)


def uniform(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).random(shape, dtype=np.float32)


def grid_sample(n: int, h: int, w: int, c: int) -> Workload:
    """The grid's points are uniformly random, which is the hardest case for the caches."""
    x, grid = normal(n, c, h, w), 2 * uniform(n, h, w, 2) - 1

    def graph(opset: Any, x: Any, grid: Any) -> Any:
        return opset.grid_sample(x, grid, {"align_corners": False, "mode": "bilinear"})

    return Workload(
        (x, grid),
        (ACTIVATION, PLAIN),
        jdnn.grid_sample,
        gradients=range(2),
        torch=lambda x, grid: functional().grid_sample(x, grid, align_corners=False),
        peers=[
            ("OpenVINO", partial(openvino_runner, graph, (x, grid))),
            ("ONNX Runtime", partial(onnx_runner, "GridSample", (x, grid), opset=20)),
        ],
        # A position within rounding of a whole pixel can take the slope of either side.
        tolerance=1e-2,
    )


def deform_attention(queries: int, n: int = 1) -> Workload:
    """8 heads of 32, and 4 points on each of 4 levels, within a few pixels of a query's centre."""
    samples = n, queries, 8, len(LEVELS), 4
    if queries == PIXELS:
        grids = [np.indices(shape)[::-1].reshape(2, -1).T + 0.5 for shape in LEVELS]
        centres = np.concatenate([g / shape[::-1] for g, shape in zip(grids, LEVELS, strict=True)])
    else:
        centres = uniform(queries, 2)
    spread = 2 * normal(*samples, 2) / np.array(LEVELS)[:, None, ::-1]
    locations = (centres[:, None, None, None] + spread).astype(np.float32)

    def call(value: Any, locations: Any, weights: Any, layout: str = "", **options: Any) -> Any:
        return jdnn.deform_attention(value, LEVELS, locations, weights, **options)

    return Workload(
        (normal(n, PIXELS, 8, 32), locations, uniform(*samples)),
        [PLAIN] * 3,
        call,
        gradients=range(3),
        torch=lambda value, *rest: torch_attention(value, LEVELS, *rest),
        result_kind=PLAIN,
        tolerance=1e-2,
    )


CASES = [
    Case("grid_sample 2x128x128x64", partial(grid_sample, 2, 128, 128, 64), 3, 5),
    Case("grid_sample 2x101x131x96", partial(grid_sample, 2, 101, 131, 96), 3, 5),
    Case("deform_attention, 300 queries", partial(deform_attention, 300), 5, 5),
    Case("deform_attention, a query per pixel", partial(deform_attention, PIXELS), 5, 5),
]

GROWTH = {
    "grid_sample, batch": lambda k: grid_sample(2 * k, 128, 128, 64),
    "deform_attention, queries": lambda k: deform_attention(2000 * k),
}
