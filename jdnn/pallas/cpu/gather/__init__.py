"""`forms.GATHER` and its gradients: which schedule a call takes."""

import math

from jax import Array

from jdnn.geometry.options import GatherOptions
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.gather import channels as gather_channels
from jdnn.pallas.cpu.gather import pixels as gather_pixels
from jdnn.pallas.cpu.gather import scatter as gather_scatter
from jdnn.pallas.cpu.gather.bands import Bands
from jdnn.pallas.cpu.gather.taps import Gather
from jdnn.pallas.loops import cdiv
from jdnn.typing import FUSED, Arrays, Kernels, Result, Results

_GATHERS = {"gather_channels": gather_channels, "gather_pixels": gather_pixels}
_SCATTERS = {"scatter_packed": gather_scatter.packed, "scatter_in_place": gather_scatter.in_place}
# Either scatter may take the map whole or in bands.
SCHEDULES = (*_GATHERS, *_SCATTERS, "scatter_whole", "scatter_bands")

# With more channels than this in a block, loading them is cheaper than transposing them.
_FEW_CHANNELS = 4
# With this many, a sample's sort and its branches cost little beside its sums.
_MANY_CHANNELS = 32
# Scratch that would be larger than this is cut into bands that fit in L2.
_LARGE_BYTES, _BAND_BYTES = 4 << 20, 512 << 10
_MOST_BANDS = 128


def schedule_for(call: Gather) -> str:
    """Lanes go along the pixels if a block has few channels, and a point has one sample."""
    possible = ["gather_channels"]
    one_sample = call.groups == call.positions == 1
    if one_sample and call.depth <= _FEW_CHANNELS and call.pixels * call.depth < 2**31:
        possible.append("gather_pixels")
    return call.cpu.choose(possible[-1], possible)


def scatter_for(call: Gather, result: Result) -> tuple[str, int]:
    """The schedule for the gradient of x, and the number of its bands.

    It is summed in place if it already has long pixels of the sums' type. Bands need a sort, so
    they are only for scratch that is much larger than the cache, and for want of other work to
    share out.
    """
    cpu, possible = call.cpu, ["scatter_packed"]
    if call.blocks == call.groups == 1 and result.dtype == call.dtype:
        possible.append("scatter_in_place")
    name = cpu.choose(possible[-1 if call.depth >= _MANY_CHANNELS else 0], possible)
    most = call.pixels // (call.options.reach or call.pixels)
    if name == "scatter_in_place":
        channels, owners, for_cache = call.depth, call.images, 1
    else:
        own = gather_scatter.Slice.of(call)
        size = call.pixels * own.lanes * call.dtype.itemsize
        channels, owners = own.lanes, call.images * call.groups * math.prod(own.per_group)
        for_cache = cdiv(size, _BAND_BYTES) if size > _LARGE_BYTES else 1
    # The work must not grow with the threads, so few channels are sorted for any number or none.
    # Their bands stay high enough for most vectors of a smooth field to be sorted whole.
    many = channels >= _MANY_CHANNELS
    # Far fewer samples than pixels cost little to sort, beside clearing and storing the map.
    is_sparse = call.points * call.positions <= call.pixels // 2
    busy = cpu.threads if is_sparse else min(cpu.threads, 8)
    enough, tasks = (busy, 2 * cpu.threads) if many else (4, 16)
    for_threads = cdiv(tasks, owners) if owners < enough and cpu.threads > 1 else 1
    # A sample on a border is visited twice, so a band is several samples high.
    bands = min(max(for_cache, for_threads), most // 6, _MOST_BANDS)
    cuts = ["scatter_whole", "scatter_bands"] if most > 1 else ["scatter_whole"]
    if cpu.choose(cuts[bands > 1], cuts) == "scatter_whole":
        return name, 1
    return name, bands if bands > 1 else min(most, _MOST_BANDS)


def _forward(
    cpu: Cpu,
    options: GatherOptions,
    result: Result,
    *,
    coordinate_tangents: list[Array],
    **arrays: Array,
) -> Array:
    call = Gather(cpu, options, {"out": result}, arrays, coordinate_tangents)
    return _GATHERS[schedule_for(call)].forward(call, result, arrays["x"])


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
        schedule = _GATHERS[schedule_for(call)]
        gradients = schedule.correlate(call, of_samples, arrays["x"], arrays["out"])
    if "x" in wanted:
        name, bands = scatter_for(call, wanted["x"])
        gradients["x"] = _SCATTERS[name](call, Bands(call, bands), wanted["x"], arrays["out"])
    return gradients


KERNELS: Kernels = {"out": _forward, FUSED: _backward}
