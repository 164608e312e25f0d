"""The ROI forms on a CPU: which schedule a call takes, and the tables of kernels."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import RoiMaxOptions, RoiSumOptions
from jdnn.geometry.roi_bins import rows_and_columns
from jdnn.geometry.roi_search import with_terms_gradients
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.roi import lines as roi_lines
from jdnn.pallas.cpu.roi import maximum as roi_max
from jdnn.pallas.cpu.roi import sums as roi_sum
from jdnn.pallas.cpu.roi.bands import BANDS
from jdnn.pallas.cpu.roi.launch import Launch, end_to_end
from jdnn.pallas.cpu.roi.lines import LINES
from jdnn.pallas.cpu.roi.pooling import DIRECT, SLAB
from jdnn.pallas.cpu.roi.windows import WINDOWS
from jdnn.typing import FUSED, Arrays, Kernels, Result, Results, Shaped

SCHEDULES = DIRECT, SLAB, LINES, BANDS, WINDOWS

# Every thread has a slab or a group of lines of its own.
_LARGEST_SCRATCH_BYTES = 16 << 20


def schedule_for(
    cpu: Cpu, x: Shaped, out: Shaped, max_samples: int | None, among: tuple[str, ...]
) -> str:
    """The schedule to take, `among` those that a kernel has. The first serves any shape."""
    _, images, blocks, *sizes, block = x.shape
    (height, width), bins = rows_and_columns(x.shape), rows_and_columns(out.shape)
    lanes, vector_bytes = cpu.lanes(accumulator_type(x)), cpu.target.vector_bytes
    fits = {
        SLAB: height * width * vector_bytes <= _LARGEST_SCRATCH_BYTES,
        LINES: block <= lanes
        and max(width, bins[1]) * block * vector_bytes <= _LARGEST_SCRATCH_BYTES,
        WINDOWS: blocks * block <= min(lanes, 4),
    }
    possible = [name for name in among if fits.get(name, True)]
    few_channels, narrow_blocks = 2 * blocks * block <= lanes, 4 * block <= lanes
    # The pixels that a box reads. If the data decides, guess that it is a quarter of each side.
    reads = math.prod(bins) * (2 * (max_samples or 2)) ** len(sizes)
    reads = reads if max_samples else max(reads, height * width // 4 ** len(sizes))
    suits = {
        # Copying a pixel into a slab costs about as much as reading it from the planes once.
        SLAB: narrow_blocks
        and not few_channels
        and out.shape[1] * reads >= images * height * width,
        # Lines read whole segments, which pays if the samples are dense or the lines fill a group.
        LINES: few_channels and (max_samples is None or blocks * bins[0] >= lanes // 2),
        WINDOWS: few_channels,
    }
    return cpu.choose(next((name for name in possible if suits.get(name)), among[0]), possible)


def _forward(
    cpu: Cpu, options: RoiSumOptions, out: Result, x: Shaped
) -> Callable[[Arrays], Launch]:
    schedule = schedule_for(cpu, x, out, options.max_samples, (DIRECT, SLAB, LINES))
    if schedule == LINES:
        return functools.partial(roi_lines.forward, cpu, options, out)
    return functools.partial(roi_sum.forward, cpu, schedule, options, out)


def _sum(cpu: Cpu, options: RoiSumOptions, out: Result, **arrays: Array) -> Array:
    return cpu.run(*_forward(cpu, options, out, arrays["x"])(arrays))["out"]


def _pyramid(
    cpu: Cpu, options: RoiSumOptions, out: Result, levels: list[Array], level: Array, **bins: Array
) -> Array:
    """Each level has a kernel of its own, which skips the boxes of the others."""
    forward = _forward(cpu, options, out, max(levels, key=jnp.size))
    launches = [
        forward(bins | {"x": x, "image": jnp.where(level == k, bins["image"], -1)})
        for k, x in enumerate(levels)
    ]
    return cpu.run(*end_to_end(launches))["out"]


def _sum_input_gradient(cpu: Cpu, options: RoiSumOptions, x: Result, **arrays: Array) -> Array:
    schedule = schedule_for(cpu, x, arrays["out"], options.max_samples, (BANDS, LINES))
    return (roi_lines if schedule == LINES else roi_sum).input_gradient(cpu, options, x, arrays)


def _sum_terms_gradient(
    axis: str, cpu: Cpu, options: RoiSumOptions, terms: Result, **arrays: Array
) -> Array:
    schedule = schedule_for(cpu, arrays["x"], arrays["out"], options.max_samples, (DIRECT, SLAB))
    return roi_sum.terms_gradient(cpu, schedule, options, axis, arrays)


def _max(cpu: Cpu, options: RoiMaxOptions, wanted: Results, **arrays: Array) -> Arrays:
    among = (DIRECT, SLAB) if options.interpolated else (DIRECT, SLAB, WINDOWS)
    schedule = schedule_for(cpu, arrays["x"], wanted["out"], options.max_samples, among)
    return roi_max.maximum(cpu, schedule, options, wanted, arrays)


def _pick(cpu: Cpu, options: RoiMaxOptions, out: Result, **arrays: Array) -> Array:
    schedule = schedule_for(cpu, arrays["x"], out, options.max_samples, (DIRECT, SLAB))
    return roi_max.pick(cpu, schedule, options, out, arrays)


SUM_KERNELS: Kernels = {
    "out": _sum,
    "x": _sum_input_gradient,
    **{f"terms_{axis}": functools.partial(_sum_terms_gradient, axis) for axis in "zyx"},
}
PYRAMID_KERNELS: Kernels = {"out": _pyramid}
MAX_KERNELS: Kernels = {FUSED: _max}
PICK_KERNELS = with_terms_gradients(_pick, roi_max.pick_gradient)
