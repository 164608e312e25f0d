"""`forms.CONV` on the CPU: which schedule computes each pass.

There are two kinds of pass. `convolve` gives a target from a source and filters, which is the
forward pass, and with the adjoint convolution the gradient of x. `correlate` gives the filters'
gradient from a source and the target's cotangent. It is always asked for as that of a plain
convolution, since a transposed one's is its adjoint's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jdnn.dtypes import accumulator_type
from jdnn.geometry.convolution import Convolution
from jdnn.geometry.options import ConvOptions
from jdnn.pallas.cpu.conv import margins as conv_margins
from jdnn.pallas.cpu.conv import overlap_add as conv_scatter
from jdnn.pallas.cpu.conv.depthwise import kernels as conv_depthwise
from jdnn.pallas.cpu.conv.depthwise import window as conv_depthwise_window
from jdnn.pallas.cpu.conv.direct import forward as conv_direct
from jdnn.pallas.cpu.conv.direct import gradient as conv_direct_gradient
from jdnn.pallas.cpu.conv.output import Output
from jdnn.pallas.cpu.conv.winograd import forward as conv_winograd
from jdnn.pallas.cpu.conv.winograd import gradient as conv_winograd_gradient
from jdnn.pallas.cpu.conv.winograd import plan as conv_winograd_plan
from jdnn.pallas.cpu.conv.winograd import tiles as conv_winograd_tiles
from jdnn.pallas.cpu.device import Cpu
from jdnn.typing import Kernels, Result, Shaped


class Schedule(NamedTuple):
    """Activations are [N, blocks, spatial..., block], and filters lie in the convolution's order.

    Attributes:
      fits: `(conv, source)`: whether this schedule can compute that convolution.
      run: `(cpu, conv, source, filters, output)` to convolve, and `(cpu, conv, source, cotangent)`
        to correlate.
    """

    fits: Callable[[Convolution, Shaped], bool]
    run: Callable[..., Array]


_SCHEDULES = {
    "convolve": {
        "direct": Schedule(lambda conv, source: True, conv_direct.convolve),
        "direct_bfloat16": Schedule(
            conv_direct.fits_in_pairs, functools.partial(conv_direct.convolve, in_pairs=True)
        ),
        "overlap_add": Schedule(conv_scatter.fits, conv_scatter.convolve),
        "depthwise": Schedule(conv_depthwise_window.fits, conv_depthwise.convolve),
        "winograd": Schedule(
            functools.partial(conv_winograd_tiles.fits, takes_short_phase=True),
            conv_winograd.convolve,
        ),
    },
    "correlate": {
        "direct": Schedule(lambda conv, source: True, conv_direct_gradient.correlate),
        "depthwise": Schedule(conv_depthwise_window.fits, conv_depthwise.correlate),
        "winograd": Schedule(conv_winograd_tiles.fits, conv_winograd_gradient.correlate),
    },
}
SCHEDULES = tuple(_SCHEDULES["convolve"])


def schedule_for(
    cpu: Cpu, conv: Convolution, source: Shaped, *, kind: str, is_exact: bool = False
) -> str:
    """The schedule for a pass of this `kind`. `is_exact` asks for the sums as they are defined."""
    possible = [name for name, schedule in _SCHEDULES[kind].items() if schedule.fits(conv, source)]
    if "depthwise" in possible and conv_depthwise_window.pays(conv):
        return cpu.choose("depthwise", possible)
    in_pairs = cpu.target.gains_from_bfloat16_dot and "direct_bfloat16" in possible
    winograd_pays = (
        functools.partial(conv_winograd_plan.pays, against_pairs=in_pairs)
        if kind == "convolve"
        else conv_winograd_gradient.pays
    )
    if "winograd" in possible and not is_exact and winograd_pays(cpu, conv, source.shape[0]):
        return cpu.choose("winograd", possible)
    if "overlap_add" in possible and conv_scatter.pays(cpu, conv, source):
        return cpu.choose("overlap_add", possible)
    return cpu.choose("direct_bfloat16" if in_pairs else "direct", possible)


def _convolve(
    cpu: Cpu, options: ConvOptions, conv: Convolution, source: Array, filters: Array, output: Output
) -> Array:
    if conv.padding_mode != "zeros":
        with_zeros = functools.partial(_convolve, cpu, options)
        return conv_margins.convolve(with_zeros, conv, source, filters, output)
    name = schedule_for(cpu, conv, source, kind="convolve", is_exact=options.is_exact)
    return _SCHEDULES["convolve"][name].run(cpu, conv, source, filters, output)


def _forward(
    cpu: Cpu,
    options: ConvOptions,
    result: Result,
    *,
    x: Array,
    filters: Array,
    bias: Array,
    **lists: Sequence[Array],
) -> Array:
    output = Output(result, bias, options.epilogue, options.epilogue.merge(**lists))
    return _convolve(cpu, options, options.conv, x, filters, output)


def _input_gradient(
    cpu: Cpu,
    options: ConvOptions,
    result: Result,
    *,
    out: Array,
    filters: Array,
    bias: Array,
    **lists: Sequence[Array],
) -> Array:
    out = options.epilogue.transpose(out, options.epilogue.merge(**lists))
    conv = options.conv.adjoint
    zeros = jnp.zeros(conv.groups * conv.outputs, accumulator_type(filters))
    return _convolve(cpu, options, conv, out, filters, Output(result, zeros))


def _filter_gradient(
    cpu: Cpu,
    options: ConvOptions,
    result: Result,
    *,
    x: Array,
    out: Array,
    bias: Array,
    **lists: Sequence[Array],
) -> Array:
    conv, out = options.conv, options.epilogue.transpose(out, options.epilogue.merge(**lists))
    conv, source, cotangent = (conv.adjoint, out, x) if conv.transposed else (conv, x, out)
    conv, source = conv_margins.with_margins(conv, source)
    name = schedule_for(cpu, conv, source, kind="correlate", is_exact=options.is_exact)
    return _SCHEDULES["correlate"][name].run(cpu, conv, source, cotangent)


KERNELS: Kernels = {"out": _forward, "x": _input_gradient, "filters": _filter_gradient}
