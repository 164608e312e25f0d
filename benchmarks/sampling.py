"""Workloads for grid_sample and deformable attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import jdnn
from benchmarks.peers import functional, onnx_runner, opencv, openvino_runner, torch_attention
from benchmarks.workload import ACTIVATION, PLAIN, Peer, Workload, normal, opencv_peers, uniform

LEVELS = ((100, 152), (50, 76), (25, 38), (13, 19))
PIXELS = sum(height * width for height, width in LEVELS)

# Each of these three gives the positions to read in n maps of these sizes, in pixels, x first.


def scattered(n: int, sizes: list[int]) -> np.ndarray:
    """Uniformly random, which is the hardest case for the caches."""
    return uniform(n, *sizes, len(sizes)) * np.float32(sizes[::-1]) - 0.5


def flow(n: int, sizes: list[int]) -> np.ndarray:
    """Each pixel moves by a smooth field of up to 8 pixels, and by noise of sigma 0.5."""
    pixels = np.stack(np.indices(sizes, np.float32)[::-1], -1)
    return pixels + 8 * np.sin(np.roll(pixels, 1, -1) / 20) + normal(n, *sizes, len(sizes)) / 2


def windows(n: int, sizes: list[int]) -> np.ndarray:
    """9x9 points a pixel apart, around a random centre. As in RAFT, x varies along the rows."""
    steps = np.stack(np.indices((9, 9), np.float32), -1) - 4
    return uniform(n, 1, 1, 2) * np.float32(sizes[::-1]) + steps


def grid_sample(
    shape: tuple[int, ...], positions: Callable[[int, list[int]], np.ndarray] = scattered
) -> Workload:
    n, *sizes, c = shape
    x, pixels = normal(n, c, *sizes), positions(n, sizes)
    grid = (2 * pixels + 1) / np.float32(sizes[::-1]) - 1

    def graph(opset: Any, x: Any, grid: Any) -> Any:
        return opset.grid_sample(x, grid, {"align_corners": False, "mode": "bilinear"})

    def remap(image: np.ndarray, n: int) -> np.ndarray:
        cv2 = opencv()
        return cv2.remap(image, pixels[n], None, cv2.INTER_LINEAR)

    peers = [Peer("ONNX Runtime", partial(onnx_runner, "GridSample", (x, grid), opset=20))]
    if len(sizes) == 2:
        peers += [Peer("OpenVINO", partial(openvino_runner, graph, (x, grid)))]
        # With any other number of channels, it rounds positions to 1/32 of a pixel.
        peers += opencv_peers(remap, x, interleaves=(3, 4))
    return Workload(
        (x, grid),
        (ACTIVATION, PLAIN),
        jdnn.grid_sample,
        gradients=range(2),
        torch=lambda x, grid: functional().grid_sample(x, grid, align_corners=False),
        peers=peers,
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
        torch_has_channels_last=False,
        result_kind=PLAIN,
        tolerance=1e-2,
    )
