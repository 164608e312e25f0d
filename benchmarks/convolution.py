"""Workloads for plain, transposed and deformable convolution."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

import jdnn
from benchmarks.peers import functional, onnx_runner, vision
from benchmarks.workload import ACTIVATION, FILTERS, PLAIN, Peer, Workload, normal, openvino_peers


def conv(
    shape: tuple[int, ...],
    outputs: int,
    taps: int,
    stride: int = 1,
    padding: int = 0,
    groups: int = 1,
    *,
    transposed: bool = False,
    dtype: Any = np.float32,
) -> Workload:
    """With a bias. Only PyTorch takes bfloat16 arrays; the other peers get the same as float32."""
    n, *sizes, c = shape
    rank, suffix = len(sizes), "_transpose" if transposed else ""
    channels = (c, outputs // groups) if transposed else (outputs, c // groups)
    arrays = [
        normal(*shape, dtype=dtype)
        for shape in ((n, c, *sizes), (*channels, *[taps] * rank), (outputs,))
    ]
    x, weight, bias = (array.astype(np.float32) for array in arrays)
    options = {"stride": stride, "padding": padding, "groups": groups}
    strides, pads = [stride] * rank, [padding] * rank

    def graph(opset: Any, x: Any) -> Any:
        name = "group_" * (groups > 1) + "convolution" + "_backprop_data" * transposed
        filters = weight if groups == 1 else weight.reshape(groups, -1, *weight.shape[1:])
        settings = {"pads_begin": pads, "pads_end": pads, "dilations": [1] * rank}
        y = getattr(opset, name)(x, opset.constant(filters), strides, **settings)
        return opset.add(y, opset.constant(bias.reshape(1, -1, *[1] * rank)))

    def builtin(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
        if transposed:
            edges = [(taps - 1 - padding,) * 2] * rank
            return lax.conv_transpose(x, weight, strides, edges, transpose_kernel=True) + bias
        axes = "DHW"[-rank:]
        numbers = f"N{axes}C", f"{axes}IO", f"N{axes}C"
        settings = {"dimension_numbers": numbers, "feature_group_count": groups}
        return (
            lax.conv_general_dilated(x, weight, strides, [pads[:1] * 2] * rank, **settings) + bias
        )

    attributes = {"strides": strides, "pads": pads * 2, "group": groups, "constants": [1, 2]}
    operator = "ConvTranspose" if transposed else "Conv"
    onnx = partial(onnx_runner, operator, (x, weight, bias), opset=19, **attributes)
    pixels = sizes if transposed else [(size + 2 * padding - taps) // stride + 1 for size in sizes]
    return Workload(
        arrays,
        (ACTIVATION, FILTERS, PLAIN),
        partial(jdnn.conv_transpose if transposed else jdnn.conv, **options),
        flops=2 * n * math.prod(pixels) * weight.size,
        gradients=range(3),
        torch=lambda *tensors: getattr(functional(), f"conv{suffix}{rank}d")(*tensors, **options),
        peers=[*openvino_peers(graph, [x]), Peer("ONNX Runtime", onnx)],
        builtin=None if transposed and groups > 1 else builtin,
        tolerance=1e-4 if dtype == np.float32 else 2e-2,
    )


conv_transpose = partial(conv, transposed=True)


def deform_conv(
    shape: tuple[int, ...],
    outputs: int,
    groups: int = 1,
    offset_groups: int = 1,
    dtype: Any = np.float32,
) -> Workload:
    """3x3, with a mask and offsets of sigma 2."""
    n, h, w, c = shape
    x, weight = normal(n, c, h, w), normal(outputs, c // groups, 3, 3)
    offset = 2 * normal(n, 18 * offset_groups, h, w, seed=1)
    mask = normal(n, 9 * offset_groups, h, w, seed=2)
    arrays = [array.astype(dtype) for array in (x, offset, weight, mask)]
    # The peers have no bfloat16 kernel for the CPU, so they get the same values as float32.
    x, offset, weight, mask = (array.astype(np.float32) for array in arrays)

    def graph(opset: Any, x: Any, offset: Any, mask: Any) -> Any:
        ones = [1, 1]
        return opset.deformable_convolution(
            *(x, offset, opset.constant(weight), ones, ones, ones, ones, mask),
            group=groups,
            deformable_group=offset_groups,
            bilinear_interpolation_pad=True,
        )

    def torch_call(*tensors: Any) -> Any:
        x, offset, weight, mask = (t if t.is_cuda else t.float() for t in tensors)
        return vision().deform_conv2d(x, offset, weight, padding=1, mask=mask)

    attributes = {"group": groups, "offset_group": offset_groups, "pads": [1] * 4, "constants": [1]}
    onnx = partial(
        onnx_runner, "DeformConv", (x, weight, offset, None, mask), opset=19, **attributes
    )
    return Workload(
        arrays,
        (ACTIVATION, ACTIVATION, FILTERS, ACTIVATION),
        lambda x, offset, w, mask, **k: jdnn.deform_conv(x, offset, w, mask=mask, padding=1, **k),
        flops=2 * n * h * w * weight.size,
        gradients=range(4),
        torch=torch_call,
        torch_has_channels_last=False,
        peers=[*openvino_peers(graph, (x, offset, mask)), Peer("ONNX Runtime", onnx)],
        tolerance=1e-4 if dtype == np.float32 else 2e-2,
    )
