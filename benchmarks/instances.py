"""Workloads for a detector's last steps: `nms`, `box_iou` and `paste_masks`."""

import importlib
from typing import Any

import jax
import numpy as np

import jdnn
from benchmarks.peers import vision
from benchmarks.workload import PLAIN, Workload, uniform

IMAGE = 800, 1216


def proposals(count: int, levels: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Boxes, scores and levels as an RPN gives them: in clusters, twice as large on each level.

    About 40% of them survive suppression at 0.7.
    """
    rng = np.random.default_rng(count)
    level, cluster = np.arange(count) * levels // count, np.arange(count) // 10
    centres = (rng.random((count, 2)) * IMAGE[::-1])[cluster]
    sides = 32 * 2.0 ** (level[:, None] + rng.uniform(-0.5, 0.5, (count, 2))[cluster])
    corners = np.hstack([centres - sides / 2, centres + sides / 2])
    corners += np.tile(sides, 2) * rng.normal(0, 0.08, (count, 4))
    boxes = corners.clip(0, np.tile(IMAGE[::-1], 2)).astype(np.float32)
    # torchvision leaves the order of tied scores open, so there are none.
    return boxes, (rng.permutation(count) / count).astype(np.float32), level.astype(np.int32)


def nms(count: int, max_output: int, classes: int = 5) -> Workload:
    def call(*arrays: jax.Array, layout: str = "", **options: Any) -> jax.Array:
        boxes, scores, levels = arrays
        return jdnn.nms(boxes, scores, 0.7, max_output=max_output, classes=levels, **options)

    return Workload(
        proposals(count, classes),
        [PLAIN] * 3,
        call,
        torch=lambda *tensors: vision().batched_nms(*tensors, 0.7)[:max_output],
        torch_has_channels_last=False,
        result_kind=PLAIN,
        tolerance=0,
    )


def box_iou(first: int, second: int) -> Workload:
    return Workload(
        [proposals(count, 5)[0] for count in (first, second)],
        [PLAIN] * 2,
        lambda a, b, **_: jdnn.box_iou(a, b),
        torch=lambda a, b: vision().box_iou(a, b),
        torch_has_channels_last=False,
        result_kind=PLAIN,
    )


def paste_masks(count: int, side: int = 28) -> Workload:
    def call(masks: jax.Array, boxes: jax.Array, layout: str = "", **options: Any) -> jax.Array:
        return jdnn.paste_masks(masks, boxes, IMAGE, **options)

    def torch(masks: Any, boxes: Any) -> Any:
        heads = importlib.import_module("torchvision.models.detection.roi_heads")
        return heads.paste_masks_in_image(masks[:, None], boxes, IMAGE)[:, 0]

    return Workload(
        (uniform(count, side, side), proposals(count, 5)[0]),
        [PLAIN] * 2,
        call,
        torch=torch,
        torch_has_channels_last=False,
        result_kind=PLAIN,
    )
