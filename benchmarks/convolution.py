"""Workloads for transposed and deformable convolution."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

import jdnn
from benchmarks.peers import functional, onnx_runner, vision
from benchmarks.workload import ACTIVATION, FILTERS, PLAIN, Peer, Workload, normal, openvino_peers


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

    attributes = {"strides": strides, "pads": pads * 2, "group": groups, "constants": [1, 2]}
    onnx = partial(onnx_runner, "ConvTranspose", (x, weight, bias), opset=19, **attributes)
    return Workload(
        (x, weight, bias),
        (ACTIVATION, FILTERS, PLAIN),
        partial(jdnn.conv_transpose, **options),
        flops=2 * n * math.prod(sizes) * weight.size,
        gradients=range(3),
        torch=lambda *tensors: getattr(functional(), f"conv_transpose{rank}d")(*tensors, **options),
        peers=[*openvino_peers(graph, [x]), Peer("ONNX Runtime", onnx)],
        builtin=builtin if groups == 1 else None,
    )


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
