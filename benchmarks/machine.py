"""The processor: what it is, and how fast it is."""

import functools

import jax

from benchmarks.measure import alternate
from jdnn.pallas.cpu.device import Cpu


@functools.cache
def rates() -> tuple[float, float]:
    """FLOPs a second in a large product, and bytes a second read and written in a large copy."""
    import torch

    square, source, target = torch.randn(1536, 1536), torch.ones(2**24), torch.zeros(2**24)
    on_device = jax.device_put(square.numpy())
    runners = [
        ("product", lambda: [square @ square]),
        ("product", lambda: [(on_device @ on_device).block_until_ready()]),
        ("copy", lambda: [target.copy_(source)]),
    ]
    for _, runner in runners:
        runner()
    timings = alternate(runners, turn_seconds=0.1)
    return 2 * 1536**3 / timings["product"].seconds, 2 * target.nbytes / timings["copy"].seconds


def description() -> str:
    cpu, (flops, bandwidth) = Cpu.host(), rates()
    return (
        f"{cpu.threads} threads of {cpu.target.cpu} with {8 * cpu.target.vector_bytes}-bit vectors:"
        f" {flops / 1e9:.0f} GFLOP/s in a product, {bandwidth / 1e9:.0f} GB/s in a copy."
    )
