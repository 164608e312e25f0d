"""Workloads for binarization and binary convolution."""

from functools import partial
from typing import Any

import numpy as np

import jdnn
from benchmarks.peers import Runner, functional, openvino_binary_conv, torch_runner
from benchmarks.workload import ACTIVATION, FILTERS, PLAIN, Peer, Workload, normal


def binarize(shape: tuple[int, ...]) -> Workload:
    n, h, w, c = shape
    x, threshold = normal(n, c, h, w), normal(c)

    def call(x: Any, threshold: Any, layout: str = "channels_last", **options: Any) -> Any:
        return jdnn.binarize(x, threshold, axis=-1 if layout == "channels_last" else 1, **options)

    def numpy() -> Runner:
        last = np.ascontiguousarray(np.moveaxis(x, 1, -1))
        return lambda: [np.moveaxis(np.packbits(last > threshold, -1, "little"), -1, 1)]

    peers = [Peer("NumPy", numpy, channels_last=True)]
    return Workload((x, threshold), (ACTIVATION, PLAIN), call, peers=peers, tolerance=0)


def binary_conv(shape: tuple[int, ...], outputs: int) -> Workload:
    """3x3. PyTorch has no binary convolution, and convolves the signs as floats."""
    n, h, w, c = shape
    x, weight = np.sign(normal(n, c, h, w)), np.sign(normal(outputs, c, 3, 3))
    bits = [np.packbits(array > 0, 1, "little") for array in (x, weight)]
    floats = partial(torch_runner, lambda x, w: functional().conv2d(x, w, padding=1), (x, weight))
    binary = partial(openvino_binary_conv, x, weight, padding=1)
    peers = [
        Peer("PyTorch float", floats),
        Peer("PyTorch float", partial(floats, channels_last=True), True),
        Peer("OpenVINO", binary),
        Peer("OpenVINO", partial(binary, channels_last=[0]), True),
    ]
    call = partial(jdnn.binary_conv, channels=c, padding=1)
    return Workload(bits, (ACTIVATION, FILTERS), call, peers=peers, tolerance=0)
