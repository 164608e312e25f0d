"""`forms.GATHER` and its gradients: which schedule a call takes."""

import math

from jax import Array
from jax.experimental import pallas as pl

from jdnn.geometry.options import GatherOptions
from jdnn.pallas.cpu import gather_channels, gather_pixels
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.gather_scatter import Slice, scatter
from jdnn.pallas.cpu.gather_taps import Gather
from jdnn.typing import FUSED, Arrays, Kernels, Result, Results, Shaped

_GATHERS = {"gather_channels": gather_channels, "gather_pixels": gather_pixels}
SCHEDULES = (*_GATHERS, "scatter_whole", "scatter_bands")

# The most channels in a block for which the code of "gather_pixels" stays small.
_FEW_CHANNELS = 4
# A grid point's sums that are larger than this are cut into bands that fit in L2.
_LARGE_BYTES, _BAND_BYTES = 4 << 20, 512 << 10
_MOST_BANDS = 128


def schedule_for(call: Gather, x: Shaped) -> str:
    """Lanes go along the pixels if a run of taps takes few gathers, which read 8 bytes each."""
    possible = ["gather_channels"]
    one_sample = call.groups == call.positions == 1
    if one_sample and call.depth <= _FEW_CHANNELS and call.pixels * call.depth < 2**31:
        possible.append("gather_pixels")
    narrow = call.depth * x.dtype.itemsize <= 12
    return call.cpu.choose(possible[-1] if narrow else possible[0], possible)


def bands_for(call: Gather) -> int:
    """Into how many bands the scatter cuts x's rows. One is "scatter_whole", which needs no sort.

    Bands are for a map that is much larger than the cache, or that leaves threads without work.
    A sample on a border is visited twice, so a band is several times as high as a sample.
    """
    own, reach = Slice.of(call), call.options.reach or call.pixels
    size = call.pixels * own.lanes * call.dtype.itemsize
    owners = call.images * call.groups * math.prod(own.per_group)
    for_cache = pl.cdiv(size, _BAND_BYTES) if size > _LARGE_BYTES else 1
    for_threads = pl.cdiv(2 * call.cpu.threads, owners) if owners < call.cpu.threads else 1
    best = min(max(for_cache, for_threads), call.pixels // (6 * reach), _MOST_BANDS)
    most = min(call.pixels // reach, _MOST_BANDS)
    possible = ["scatter_whole", "scatter_bands"] if most > 1 else ["scatter_whole"]
    if call.cpu.choose(possible[best > 1], possible) == "scatter_whole":
        return 1
    return best if best > 1 else most


def _forward(
    cpu: Cpu,
    options: GatherOptions,
    result: Result,
    *,
    coordinate_tangents: list[Array],
    **arrays: Array,
) -> Array:
    call = Gather(cpu, options, {"out": result}, arrays, coordinate_tangents)
    return _GATHERS[schedule_for(call, arrays["x"])].forward(call, result, arrays["x"])


def _backward(
    cpu: Cpu,
    options: GatherOptions,
    wanted: Results,
    *,
    coordinate_tangents: list[Array],
    **arrays: Array,
) -> Arrays:
    """Coordinates and scale share their dot products. The gradient of x is cut up another way."""
    call, gradients = Gather(cpu, options, wanted, arrays, coordinate_tangents), {}
    if of_samples := {name: like for name, like in wanted.items() if name != "x"}:
        schedule = _GATHERS[schedule_for(call, arrays["x"])]
        gradients = schedule.correlate(call, of_samples, arrays["x"], arrays["out"])
    if "x" in wanted:
        gradients["x"] = scatter(call, bands_for(call), wanted["x"], arrays["out"])
    return gradients


KERNELS: Kernels = {"out": _forward, FUSED: _backward}
