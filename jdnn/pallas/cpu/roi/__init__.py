"""The ROI forms on a CPU: each pass's schedules, and the tables of kernels."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import RoiMaxOptions, RoiSumOptions
from jdnn.geometry.roi_bins import rows_and_columns
from jdnn.geometry.roi_search import with_terms_gradients
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.roi import lines, maximum, sums
from jdnn.pallas.cpu.roi.bands import BANDS
from jdnn.pallas.cpu.roi.launch import end_to_end
from jdnn.pallas.cpu.roi.pooling import DIRECT, PACKED
from jdnn.pallas.cpu.schedule import Schedule, pick
from jdnn.typing import FUSED, Arrays, Kernels, Result, Results, Shaped

# A bound on memory, since every thread has scratch of its own.
_MOST_SCRATCH_BYTES = 16 << 20


class RoiCase(NamedTuple):
    """x is [sets, images, blocks, spatial..., block]. `out` has boxes and bins in their places."""

    x: Shaped
    out: Shaped
    max_samples: int | None

    @property
    def channels(self) -> int:
        return self.x.shape[2] * self.x.shape[-1]

    @property
    def pixels(self) -> int:
        return math.prod(self.x.shape[3:-1])

    def lanes(self, cpu: Cpu) -> int:
        return cpu.lanes(accumulator_type(self.x))


def _has_few_channels(cpu: Cpu, case: RoiCase) -> bool:
    return 2 * case.channels <= case.lanes(cpu)


def _lines_fit(cpu: Cpu, case: RoiCase) -> bool:
    longest = max(math.prod(like.shape[-2:]) for like in (case.x, case.out))
    is_narrow = case.x.shape[-1] <= case.lanes(cpu)
    return is_narrow and longest * cpu.target.vector_bytes <= _MOST_SCRATCH_BYTES


def _lines_pay(cpu: Cpu, case: RoiCase) -> bool:
    """Lines read whole segments, which pays if the samples are dense or the lines fill a group."""
    per_box = case.x.shape[2] * rows_and_columns(case.out.shape)[0]
    is_dense = case.max_samples is None
    return _has_few_channels(cpu, case) and (is_dense or 2 * per_box >= case.lanes(cpu))


def _packing_fits(cpu: Cpu, case: RoiCase) -> bool:
    return case.pixels * cpu.target.vector_bytes <= _MOST_SCRATCH_BYTES


def _packing_pays(cpu: Cpu, case: RoiCase) -> bool:
    """Packing a pixel costs about as much as reading it from narrow blocks once."""
    (_, images, _, *sizes, block), (_, boxes, _, *bins, _) = case.x.shape, case.out.shape
    reads = math.prod(bins) * (2 * (case.max_samples or 2)) ** len(sizes)
    if case.max_samples is None:  # Guess that a box has a quarter of each side.
        reads = max(reads, case.pixels // 4 ** len(sizes))
    is_narrow = 4 * block <= case.lanes(cpu) and not _has_few_channels(cpu, case)
    return is_narrow and boxes * reads >= images * case.pixels


def _by_bins(run: Callable[..., Any]) -> tuple[Schedule[RoiCase], ...]:
    """The two ways in which `pooling.pool_bins` reads x. `run` takes the name of one first."""
    packed = Schedule(PACKED, partial(run, PACKED), _packing_fits, _packing_pays)
    return packed, Schedule(DIRECT, partial(run, DIRECT))


SUMS = Schedule("roi_lines", lines.forward, _lines_fit, _lines_pay), *_by_bins(sums.forward)
_SPREADS: tuple[Schedule[RoiCase], ...] = (
    Schedule("roi_lines", lines.input_gradient, _lines_fit, _lines_pay),
    Schedule(BANDS, sums.input_gradient),
)
_SLOPES, _PICKS = _by_bins(sums.terms_gradient), _by_bins(maximum.pick)
_MAXIMA = _by_bins(maximum.maximum)
SCHEDULES = *SUMS, *_SPREADS, *_SLOPES, *_PICKS, *_MAXIMA


def _sum(cpu: Cpu, options: RoiSumOptions, out: Result, **arrays: Array) -> Array:
    schedule = pick(cpu, SUMS, RoiCase(arrays["x"], out, options.max_samples))
    return cpu.run(*schedule.run(cpu, options, out, arrays))["out"]


def _pyramid(
    cpu: Cpu, options: RoiSumOptions, out: Result, levels: list[Array], level: Array, **bins: Array
) -> Array:
    """Each level has a kernel of its own, which skips the boxes of the others."""
    schedule = pick(cpu, SUMS, RoiCase(max(levels, key=jnp.size), out, options.max_samples))
    own = [
        {"x": x, "image": jnp.where(level == k, bins["image"], -1)} for k, x in enumerate(levels)
    ]
    return cpu.run(*end_to_end([schedule.run(cpu, options, out, bins | o) for o in own]))["out"]


def _sum_input_gradient(cpu: Cpu, options: RoiSumOptions, x: Result, **arrays: Array) -> Array:
    case = RoiCase(x, arrays["out"], options.max_samples)
    return pick(cpu, _SPREADS, case).run(cpu, options, x, arrays)


def _sum_terms_gradient(
    axis: str, cpu: Cpu, options: RoiSumOptions, terms: Result, **arrays: Array
) -> Array:
    case = RoiCase(arrays["x"], arrays["out"], options.max_samples)
    return pick(cpu, _SLOPES, case).run(cpu, options, axis, arrays)


def _max(cpu: Cpu, options: RoiMaxOptions, wanted: Results, **arrays: Array) -> Arrays:
    case = RoiCase(arrays["x"], wanted["out"], options.max_samples)
    return pick(cpu, _MAXIMA, case).run(cpu, options, wanted, arrays)


def _pick(cpu: Cpu, options: RoiMaxOptions, out: Result, **arrays: Array) -> Array:
    case = RoiCase(arrays["x"], out, options.max_samples)
    return pick(cpu, _PICKS, case).run(cpu, options, out, arrays)


SUM_KERNELS: Kernels = {
    "out": _sum,
    "x": _sum_input_gradient,
    **{f"terms_{axis}": partial(_sum_terms_gradient, axis) for axis in "zyx"},
}
PYRAMID_KERNELS: Kernels = {"out": _pyramid}
MAX_KERNELS: Kernels = {FUSED: _max}
PICK_KERNELS = with_terms_gradients(_pick, maximum.pick_gradient)
