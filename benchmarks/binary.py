"""Workloads for binarization and binary convolution."""

from functools import partial
from typing import Any

import numpy as np

import jdnn
from benchmarks.peers import functional, openvino_binary_conv, torch_runner
from benchmarks.workload import ACTIVATION, FILTERS, PLAIN, Case, Workload, normal


def binarize(n: int, h: int, w: int, c: int) -> Workload:
    x, threshold = normal(n, c, h, w), normal(c)

    def call(x: Any, threshold: Any, layout: str = "channels_last", **options: Any) -> Any:
        return jdnn.binarize(x, threshold, axis=-1 if layout == "channels_last" else 1, **options)

    def numpy() -> Any:
        last = np.ascontiguousarray(np.moveaxis(x, 1, -1))
        return lambda: [np.moveaxis(np.packbits(last > threshold, -1, "little"), -1, 1)]

    return Workload(
        (x, threshold), (ACTIVATION, PLAIN), call, peers=[("NumPy", numpy)], tolerance=0
    )


def binary_conv(n: int, h: int, w: int, c: int, o: int, peer: str = "float") -> Workload:
    x, weight = np.sign(normal(n, c, h, w)), np.sign(normal(o, c, 3, 3))
    bits = [np.packbits(array > 0, 1, "little") for array in (x, weight)]

    floats = partial(torch_runner, lambda x, w: functional().conv2d(x, w, padding=1), (x, weight))
    peers = {
        "float": [("PyTorch float", partial(floats, channels_last=last)) for last in (False, True)],
        "binary": [
            ("OpenVINO", partial(openvino_binary_conv, x, weight, 1, channels_last=k))
            for k in ([], [0])
        ],
    }
    call = partial(jdnn.binary_conv, channels=c, padding=1)
    return Workload(bits, (ACTIVATION, FILTERS), call, peers=peers[peer], tolerance=0)


CASES = [
    Case("binarize 8x56x56x256", partial(binarize, 8, 56, 56, 256), 4),
    Case("binarize 8x55x57x200", partial(binarize, 8, 55, 57, 200), 4),
    Case("binary_conv 4x28x28x256 to 256", partial(binary_conv, 4, 28, 28, 256, 256), 8),
    Case("binary_conv 4x27x29x320 to 200", partial(binary_conv, 4, 27, 29, 320, 200), 8),
    Case("binary_conv beside a binary peer", partial(binary_conv, 4, 28, 28, 256, 256, "binary")),
]

GROWTH = {
    "binarize, batch": lambda k: binarize(8 * k, 56, 56, 256),
    "binary_conv, batch": lambda k: binary_conv(4 * k, 28, 28, 256, 256),
}
