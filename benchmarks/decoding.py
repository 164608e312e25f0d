"""Workloads for transposed convolution and resampling."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

import jdnn
from benchmarks.peers import functional, onnx_runner, openvino_runner
from benchmarks.workload import ACTIVATION, FILTERS, PLAIN, Case, Workload, normal


def conv_transpose(
    shape: tuple[int, ...], outputs: int, taps: int, stride: int, padding: int = 0, groups: int = 1
) -> Workload:
    n, *sizes, c = shape
    rank = len(sizes)
    x, weight = normal(n, c, *sizes), normal(c, outputs // groups, *[taps] * rank)
    bias, options = normal(outputs), {"stride": stride, "padding": padding, "groups": groups}
    strides, pads = [stride] * rank, [padding] * rank

    def graph(opset: Any, x: Any) -> Any:
        settings = {"pads_begin": pads, "pads_end": pads, "dilations": [1] * rank}
        if groups == 1:
            y = opset.convolution_backprop_data(x, opset.constant(weight), strides, **settings)
        else:
            grouped = opset.constant(weight.reshape(groups, -1, *weight.shape[1:]))
            y = opset.group_convolution_backprop_data(x, grouped, strides, **settings)
        return opset.add(y, opset.constant(bias.reshape(1, -1, *[1] * rank)))

    def builtin(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
        edges = [(taps - 1 - padding,) * 2] * rank
        return lax.conv_transpose(x, weight, strides, edges, transpose_kernel=True) + bias

    openvino = partial(openvino_runner, graph, [x])
    attributes = {"strides": strides, "pads": pads * 2, "group": groups, "constants": [1, 2]}
    return Workload(
        (x, weight, bias),
        (ACTIVATION, FILTERS, PLAIN),
        partial(jdnn.conv_transpose, **options),
        flops=2 * n * math.prod(sizes) * weight.size,
        gradients=range(3),
        torch=lambda *tensors: getattr(functional(), f"conv_transpose{rank}d")(*tensors, **options),
        peers=[
            ("OpenVINO", openvino),
            ("OpenVINO", partial(openvino, channels_last=[0])),
            (
                "ONNX Runtime",
                partial(onnx_runner, "ConvTranspose", (x, weight, bias), opset=19, **attributes),
            ),
        ],
        builtin=builtin if groups == 1 else None,
    )


def resample(
    shape: tuple[int, ...], size: tuple[int, ...], method: str = "linear", dtype: Any = np.float32
) -> Workload:
    n, *sizes, c = shape
    x, is_float = normal(n, c, *sizes), dtype == np.float32
    x = x if is_float else (128 + 40 * x).clip(0, 255).astype(dtype)
    mode = (
        "nearest-exact"
        if method == "nearest"
        else ("linear", "bilinear", "trilinear")[len(size) - 1]
    )

    def graph(opset: Any, x: Any) -> Any:
        return opset.interpolate(
            x,
            np.array(size),
            "nearest" if method == "nearest" else "linear_onnx",
            "sizes",
            nearest_mode="round_prefer_ceil",
            axes=np.arange(2, 2 + len(size)),
        )

    openvino = partial(openvino_runner, graph, [x])
    inputs = x, None, None, np.array([n, c, *size])
    attributes = {"mode": method, "nearest_mode": "round_prefer_ceil", "constants": [3]}
    return Workload(
        [x],
        [ACTIVATION],
        partial(jdnn.resample, size=size, method=method),
        gradients=[0] if is_float else [],
        torch=lambda x: functional().interpolate(x, size, mode=mode),
        peers=[
            ("OpenVINO", openvino),
            ("OpenVINO", partial(openvino, channels_last=[0])),
            ("ONNX Runtime", partial(onnx_runner, "Resize", inputs, opset=19, **attributes)),
        ],
        builtin=lambda x: jax.image.resize(x, (n, *size, c), method, antialias=False),
        # The peers round or truncate uint8 in fixed point.
        tolerance=1e-4 if is_float else 1e-2,
    )


CASES = [
    Case(
        "conv_transpose 8x32x32x256 to 128, 4x4",
        partial(conv_transpose, (8, 32, 32, 256), 128, 4, 2, 1),
    ),
    Case(
        "conv_transpose 7x31x33x200 to 96, 4x4",
        partial(conv_transpose, (7, 31, 33, 200), 96, 4, 2, 1),
    ),
    Case("conv_transpose 3-D", partial(conv_transpose, (1, 16, 16, 16, 128), 64, 2, 2)),
    Case("conv_transpose 1-D", partial(conv_transpose, (1, 2048, 256), 128, 16, 8)),
    Case("conv_transpose depthwise", partial(conv_transpose, (8, 32, 32, 128), 128, 4, 2, 1, 128)),
    Case(
        "resample linear 1x64x64x256, 2x", partial(resample, (1, 64, 64, 256), (128, 128)), 1, 1.5
    ),
    Case(
        "resample linear 1x61x67x200, 2x", partial(resample, (1, 61, 67, 200), (122, 134)), 1, 1.5
    ),
    Case("resample nearest", partial(resample, (1, 64, 64, 256), (128, 128), "nearest")),
    Case("resample trilinear", partial(resample, (1, 16, 32, 32, 32), (32, 64, 64))),
    Case(
        "resample uint8 1080p to 224x224",
        partial(resample, (1, 1080, 1920, 3), (224, 224), dtype=np.uint8),
    ),
]

GROWTH = {
    "conv_transpose, batch": lambda k: conv_transpose((k, 32, 32, 256), 128, 4, 2, 1),
    "resample, pixels": lambda k: resample((1, 64 * k, 64, 256), (128 * k, 128)),
}
