"""`forms.GATHER` and its gradients: which schedule a call takes."""

import math

from jax import Array
from jax.experimental import pallas as pl

from jdnn.geometry.options import GatherOptions
from jdnn.pallas.cpu import gather_channels, gather_pixels
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.gather_scatter import Slice, scatter
from jdnn.pallas.cpu.gather_taps import Gather
from jdnn.typing import FUSED, Arrays, Kernels, Result, Results

_GATHERS = {"gather_channels": gather_channels, "gather_pixels": gather_pixels}
SCHEDULES = (*_GATHERS, "scatter_whole", "scatter_bands")

# With more channels than this in a block, loading them is cheaper than transposing them.
_FEW_CHANNELS = 4
# A grid point's sums that are larger than this are cut into bands that fit in L2.
_LARGE_BYTES, _BAND_BYTES = 4 << 20, 512 << 10
_MOST_BANDS = 128


def schedule_for(call: Gather) -> str:
    """Lanes go along the pixels if a block has few channels, and a point has one sample."""
    possible = ["gather_channels"]
    one_sample = call.groups == call.positions == 1
    if one_sample and call.depth <= _FEW_CHANNELS and call.pixels * call.depth < 2**31:
        possible.append("gather_pixels")
    return call.cpu.choose(possible[-1], possible)


def bands_for(call: Gather) -> int:
    """Into how many bands the scatter cuts x's rows. One is "scatter_whole", which needs no sort.

    Bands are for a map that is much larger than the cache, or that has too few slices of channels
    to share out. A sample on a border is visited twice, so a band is several samples high.
    """
    own, reach = Slice.of(call), call.options.reach or call.pixels
    size = call.pixels * own.lanes * call.dtype.itemsize
    for_cache = pl.cdiv(size, _BAND_BYTES) if size > _LARGE_BYTES else 1
    owners, threads = call.images * call.groups * math.prod(own.per_group), call.cpu.threads
    # Sorting a sample costs as much as scattering a few channels. So that the work does not grow
    # with the threads, such slices are sorted for any number of them, or for none.
    too_few = owners < (min(threads, 8) if own.lanes >= 32 else 4) and threads > 1
    for_threads = pl.cdiv(2 * threads, owners) if too_few else 1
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
        gradients["x"] = scatter(call, bands_for(call), wanted["x"], arrays["out"])
    return gradients


KERNELS: Kernels = {"out": _forward, FUSED: _backward}
