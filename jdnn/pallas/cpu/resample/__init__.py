"""`forms.RESAMPLE` on a CPU: picks a schedule, for the forward pass or the gradient."""

from collections.abc import Sequence

from jax import Array

from jdnn.dtypes import accumulator_type
from jdnn.geometry.epilogue import Epilogue
from jdnn.geometry.options import ResampleOptions
from jdnn.geometry.resize import Scaling, shrinking_first
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.resample import uint8 as resample_uint8
from jdnn.pallas.cpu.resample import uint8_mean as resample_uint8_mean
from jdnn.pallas.cpu.resample.filters import ChannelFilter
from jdnn.pallas.cpu.resample.lines import resample_lines
from jdnn.pallas.cpu.resample.long import resample_axis
from jdnn.pallas.cpu.resample.pixels import GatherFilter, PermuteFilter
from jdnn.pallas.cpu.resample.plan import Plan
from jdnn.pallas.cpu.tiles.write import LineWriter
from jdnn.typing import Kernels, Result, Shaped

# Whether each schedule keeps a rolling window of filtered lines, and how it filters one.
_LISTED = {
    "resample_blend_channels": (False, ChannelFilter),
    "resample_blend_permute": (False, PermuteFilter),
    "resample_blend_gather": (False, GatherFilter),
    "resample_rolling_channels": (True, ChannelFilter),
    "resample_rolling_permute": (True, PermuteFilter),
    "resample_rolling_gather": (True, GatherFilter),
}
# Each of these beats the listed ones wherever it can run, and the first beats the second.
_UINT8 = {module.SCHEDULES[0]: module for module in (resample_uint8_mean, resample_uint8)}
_LONG = "resample_long"
SCHEDULES = (*_LISTED, _LONG)


def schedule_for(
    cpu: Cpu, options: ResampleOptions, x: Shaped, result: Shaped, transposed: bool
) -> str:
    """If taps can be listed, the schedule with the lowest estimate of cycles for each pixel."""
    if any(axis.is_long for axis in options.axes):
        return cpu.choose(_LONG, [_LONG])
    plans = {name: _plan(name, cpu, options.axes, x, result, transposed) for name in _LISTED}
    costs = {name: plan.cost for name, plan in plans.items() if plan.is_possible}
    stencils = [axis.stencil for axis in options.axes]
    costs |= {name: 0 for name, kind in _UINT8.items() if kind.can_run(cpu, stencils, x, result)}
    return cpu.choose(min(costs, key=costs.__getitem__), [*costs, _LONG])


def _plan(
    name: str, cpu: Cpu, axes: Sequence[Scaling], x: Shaped, result: Shaped, transposed: bool
) -> Plan:
    stencils = [axis.stencil.transposed if transposed else axis.stencil for axis in axes]
    return Plan(cpu, stencils, x.shape[-1], x.dtype, accumulator_type(x, result), *_LISTED[name])


def _axis_by_axis(x: Array, axes: Sequence[Scaling], transposed: bool, writer: LineWriter) -> Array:
    cpu = writer.cpu
    *before, (last, scaling) = shrinking_first(axes, transposed) or list(enumerate(axes))[-1:]
    for k, axis in before:
        shape = *x.shape[: k + 2], writer.result.shape[k + 2], *x.shape[k + 3 :]
        dtype = x.dtype if axis.copies and not transposed else accumulator_type(x, writer.result)
        plain = LineWriter(cpu, Epilogue(), [], Result(shape, dtype))
        x = resample_axis(cpu, x, k + 2, axis, transposed, plain)
    return resample_axis(cpu, x, last + 2, scaling, transposed, writer)


def _run(options: ResampleOptions, x: Array, transposed: bool, writer: LineWriter) -> Array:
    cpu, axes, result = writer.cpu, options.axes, writer.result
    name = schedule_for(cpu, options, x, result, transposed)
    if name == _LONG:
        return _axis_by_axis(x, axes, transposed, writer)
    if name in _UINT8:
        return _UINT8[name].resample_picture(x, [axis.stencil for axis in axes], writer)
    return resample_lines(_plan(name, cpu, axes, x, result, transposed), x, writer)


def _forward(
    cpu: Cpu,
    options: ResampleOptions,
    result: Result,
    *,
    x: Array,
    per_image: Sequence[Array],
    shared: Sequence[Array],
) -> Array:
    operands = options.epilogue.merge(per_image, shared)
    return _run(options, x, False, LineWriter(cpu, options.epilogue, operands, result))


def _backward(
    cpu: Cpu,
    options: ResampleOptions,
    result: Result,
    *,
    out: Array,
    per_image: Sequence[Array],
    shared: Sequence[Array],
) -> Array:
    cotangent = options.epilogue.transpose(out, options.epilogue.merge(per_image, shared))
    return _run(options, cotangent, True, LineWriter(cpu, Epilogue(), [], result))


KERNELS: Kernels = {"out": _forward, "x": _backward}
