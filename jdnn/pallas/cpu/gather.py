"""The weighted gather, and its scatter and per-tap dot (see `core.taps.GATHER`)."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.pallas.cpu import taps
from jdnn.pallas.cpu.machine import Cpu
from jdnn.pallas.loops import Index, clear, each, each_block, fold, piece, shifted
from jdnn.pallas.machine import Kernels
from jdnn.pallas.pairs import gradient_kernels


def _forward(cpu: Cpu, result: Any, *, groups: int, positions: int, **arrays: Array) -> Array:
    """A grid point owns a stretch of points in one group, whose channels of x then stay in cache.

    A point's sum over its samples stays in registers.
    """
    images, points, channels = result.shape
    length, per_group = cpu.share(points, among=images * groups), channels // groups

    def gather(ids: Any, arrays: Any, out: Any) -> None:
        image, group, dtype = ids[0], ids[1], arrays["weight"].dtype

        @each(*piece(ids[2], length, points))
        def _(point: Index) -> None:
            @each_block(per_group, cpu.width(dtype))
            def _(lanes: Any) -> None:
                lanes = shifted(lanes, group * per_group)

                def add(k: Index, total: Array) -> Array:
                    sample = image, (point * groups + group) * positions + k
                    return taps.interpolate(arrays, sample, lambda values: total + values(lanes))

                total = fold(positions, add, jnp.zeros(lanes.size, dtype))
                out[image, point, lanes] = total.astype(out.dtype)

    return cpu.run(gather, result, (images, groups, pl.cdiv(points, length)), [arrays])


def _backward(
    cpu: Cpu, wanted: Any, x_shape: Any, *, groups: int, positions: int, **arrays: Array
) -> dict[str, Array]:
    """A grid point owns a band of x's rows in one group, and the taps there: no atomics."""
    (images, size, channels), points = x_shape, arrays["out"].shape[1]
    height, per_group = cpu.share(size, among=images * groups, per_thread=1), channels // groups
    dtype = next(iter(wanted.values())).dtype

    def gather_back(ids: Any, arrays: Any, gradients: Any) -> None:
        image, group = ids[0], ids[1]
        band, owned = piece(ids[2], height, size), (per_group, group * per_group)
        if "x" in gradients:
            each(*band)(lambda row: clear(gradients["x"], (image, row), *owned))

        @each(points)
        def _(point: Index) -> None:
            def cotangent(lanes: Any) -> Array:
                return arrays["out"][image, point, shifted(lanes, owned[1])].astype(dtype)

            @each(positions, (point * groups + group) * positions)
            def _(place: Index) -> None:
                taps.pull_back(cpu, arrays, gradients, (image, place), band, owned, cotangent)

    return cpu.run(gather_back, wanted, (images, groups, pl.cdiv(size, height)), [arrays])


KERNELS: Kernels = {"out": _forward, **gradient_kernels(_backward)}
