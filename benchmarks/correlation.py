"""Workloads for cost volumes."""

import importlib
import itertools
from functools import partial
from typing import Any

import jdnn
from benchmarks.peers import functional
from benchmarks.workload import ACTIVATION, Workload, normal


def shifted_products(a: Any, b: Any, radius: int, dilation: int = 1) -> Any:
    """A cost volume as it is written in PyTorch without a custom kernel."""
    (height, width), reach = a.shape[2:], radius * dilation
    padded, steps = functional().pad(b, [reach] * 4), range(0, 2 * reach + 1, dilation)
    windows = (
        padded[..., y : y + height, x : x + width] for y, x in itertools.product(steps, steps)
    )
    return importlib.import_module("torch").stack([(a * window).mean(1) for window in windows], 1)


def correlation(shape: tuple[int, ...], radius: int = 4, dilation: int = 1) -> Workload:
    n, h, w, c = shape
    options = {"radius": radius, "dilation": dilation}
    return Workload(
        [normal(n, c, h, w, seed=seed) for seed in range(2)],
        [ACTIVATION] * 2,
        partial(jdnn.correlation, **options),
        flops=2 * n * h * w * c * (2 * radius + 1) ** 2,
        gradients=[0, 1],
        torch=partial(shifted_products, **options),
    )
