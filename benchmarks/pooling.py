"""Workloads for max_pool and avg_pool."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

import jdnn
from benchmarks.peers import functional, onnx_runner
from benchmarks.workload import ACTIVATION, Peer, Workload, normal, openvino_peers


def pool(kind: str, shape: tuple[int, ...], window: int, stride: int, padding: int = 0) -> Workload:
    """`kind` is "max" or "avg". A mean counts its padding."""
    n, *sizes, c = shape
    x, rank, is_max = normal(n, c, *sizes), len(sizes), kind == "max"
    kernel, strides, pads = ([value] * rank for value in (window, stride, padding))

    def graph(opset: Any, x: Any) -> Any:
        if is_max:
            return opset.max_pool(x, strides, [1] * rank, pads, pads, kernel).output(0)
        return opset.avg_pool(x, strides, pads, pads, kernel, exclude_pad=False)

    def builtin(x: jax.Array) -> jax.Array:
        geometry = (1, *kernel, 1), (1, *strides, 1), [(p, p) for p in (0, *pads, 0)]
        if is_max:
            return lax.reduce_window(x, -np.inf, lax.max, *geometry)
        return lax.reduce_window(x, 0.0, lax.add, *geometry) / window**rank

    attributes: dict[str, Any] = {"kernel_shape": kernel, "strides": strides, "pads": 2 * pads}
    attributes |= {} if is_max else {"count_include_pad": 1}
    onnx = partial(onnx_runner, "MaxPool" if is_max else "AveragePool", [x], opset=17, **attributes)
    return Workload(
        [x],
        [ACTIVATION],
        partial(getattr(jdnn, f"{kind}_pool"), window=window, stride=stride, padding=padding),
        gradients=[0],
        torch=lambda x: getattr(functional(), f"{kind}_pool{rank}d")(x, window, stride, padding),
        peers=[*openvino_peers(graph, [x]), Peer("ONNX Runtime", onnx)],
        builtin=builtin,
    )
