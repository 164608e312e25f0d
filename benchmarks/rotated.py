"""Workloads for an oriented detector: `roi_align`, `nms` and `box_iou` of rotated boxes."""

import importlib
from functools import partial
from typing import Any

import jax
import numpy as np

import jdnn
from benchmarks.detection import boxes
from benchmarks.instances import proposals
from benchmarks.peers import Runner, opencv, openvino_runner, vision
from benchmarks.workload import ACTIVATION, PLAIN, Peer, Workload, normal, openvino_peers

FORMAT = "cxcywhr"


def _turned(corners: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    start, end = np.split(corners, 2, axis=1)
    return np.c_[(start + end) / 2, end - start, degrees].astype(np.float32)


def rotated_proposals(count: int) -> tuple[np.ndarray, np.ndarray]:
    """`proposals` of 32 to 128 pixels and their scores. A cluster's angles are close."""
    rng, (corners, scores, _) = np.random.default_rng(count), proposals(count, 3)
    degrees = rng.uniform(-90, 90, count)[np.arange(count) // 10] + rng.normal(0, 5, count)
    order = rng.permutation(count)
    return _turned(corners, degrees)[order], scores[order]


def rotated_roi_align(shape: tuple[int, ...], count: int, ratio: int = 2) -> Workload:
    """The boxes of `detection.roi_align`, each at its own angle."""
    n, h, w, c = shape
    x, upright = normal(n, c, h, w), boxes(count, n, h, w, (4, 32))
    turned = _turned(upright[:, 1:], np.random.default_rng(count).uniform(-90, 90, count))
    in_radians = turned * np.float32([1, 1, 1, 1, np.pi / 180])

    def graph(_: Any, *inputs: Any) -> Any:
        opset = importlib.import_module("openvino.opset15")
        return opset.roi_align_rotated(*inputs, 7, 7, ratio, 1.0, clockwise_mode=False)

    return Workload(
        (x, np.c_[upright[:, :1], turned]),
        (ACTIVATION, PLAIN),
        partial(jdnn.roi_align, output_size=7, sampling_ratio=ratio, aligned=True, fmt=FORMAT),
        gradients=[0],
        # It takes seconds in either layout, so only its own is timed.
        peers=openvino_peers(graph, (x, in_radians, upright[:, 0].astype(np.int32)))[:1],
    )


def rotated_nms(count: int, threshold: float = 0.7) -> Workload:
    """All boxes have one area, so that none lies inside another: OpenCV takes that IoU as 1."""
    turned, scores = rotated_proposals(count)
    turned[:, 2:4] *= 64 / np.sqrt(turned[:, 2:4].prod(1, keepdims=True))
    scores = scores + np.float32(1)  # The peers drop a score of 0.

    def call(*arrays: jax.Array, layout: str = "", **options: Any) -> jax.Array:
        return jdnn.nms(*arrays, threshold, max_output=count, fmt=FORMAT, **options)

    def padded(kept: np.ndarray) -> list[np.ndarray]:
        return [np.pad(kept, (0, count - len(kept)), constant_values=-1)]

    def in_opencv() -> Runner:
        rectangles = [((x, y), (w, h), -angle) for x, y, w, h, angle in turned.tolist()]
        return lambda: padded(opencv().dnn.NMSBoxesRotated(rectangles, scores, 0, threshold))

    def in_openvino() -> Runner:
        def graph(opset: Any, *inputs: Any) -> Any:
            limits = np.int32(count), np.float32(threshold), np.float32(0)
            return opset.nms_rotated(*inputs, *limits, clockwise=False).output(0)

        in_radians = turned * np.float32([1, 1, 1, 1, np.pi / 180])
        run = openvino_runner(graph, (in_radians[None], scores[None, None]))
        return lambda: padded(run()[0][:, 2])

    peers = [Peer("OpenCV", in_opencv), Peer("OpenVINO", in_openvino)]
    return Workload(
        (turned, scores), [PLAIN] * 2, call, peers=peers, result_kind=PLAIN, tolerance=0
    )


def rotated_iou(first: int, second: int) -> Workload:
    def call(a: jax.Array, b: jax.Array, layout: str = "", **options: Any) -> jax.Array:
        return jdnn.box_iou(a, b, fmt=FORMAT, **options)

    return Workload(
        [rotated_proposals(count)[0] for count in (first, second)],
        [PLAIN] * 2,
        call,
        torch=lambda a, b: vision().box_iou(a, b, fmt=FORMAT),
        torch_has_channels_last=False,
        result_kind=PLAIN,
    )
