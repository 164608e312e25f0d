"""Forms whose plan cuts boxes into bins, each sampled on a run per axis (see `pallas.runs`).

x is [B, N, H, W, C] and out [B, R, PH, PW, C]. B counts independent sets of images and boxes: it
is 1 until `vmap` adds to it. `image` [B, R] is in range. `runs_y` and `terms_y` are [B, R, PH, 3],
and likewise for x. The option `most` bounds every run's count, or is None if the data decides.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdnn.core.form import Form, solve
from jdnn.dtypes import sum_type
from jdnn.pallas.cpu import box_max as cpu_box_max
from jdnn.pallas.cpu import box_sum as cpu_box_sum
from jdnn.pallas.cpu import pick as cpu_pick
from jdnn.pallas.gpu import boxes as gpu_boxes
from jdnn.pallas.runs import OUTSIDE, bilinear, neighbours

# Samples to a step of the ragged loop. Its square must fit in 32 bits.
_CHUNK = 16384


class _Samples(NamedTuple):
    """Samples (t, s) of some bins, as columns that broadcast against channels."""

    bins: Any
    t: Array
    s: Array
    live: Array


class _Bins:
    """The plan of one set of boxes, spread out to a row per bin."""

    def __init__(self, image: Array, runs_y: Array, runs_x: Array, most: int | None):
        self.shape, self.most = (*runs_y.shape[:2], runs_x.shape[1]), most
        self.image = jnp.repeat(image, self.shape[1] * self.shape[2])[:, None]
        self.runs_y, self.runs_x = self.spread(runs_y, 2), self.spread(runs_x, 1)
        self.count_y, self.count_x = (r[2].astype(jnp.int32) for r in (self.runs_y, self.runs_x))

    def spread(self, triples: Array, along: int) -> Array:
        """[R, P, 3] to [3, bins, 1]."""
        spread = jnp.broadcast_to(jnp.expand_dims(triples, along), (*self.shape, 3))
        return spread.reshape(-1, 3).T[..., None]

    def interpolate(self, x: Array, terms_y: Any, terms_x: Any, samples: _Samples) -> Array:
        bins, t, s, _ = samples
        down = neighbours(self.runs_y[:, bins], terms_y, t, x.shape[1])
        across = neighbours(self.runs_x[:, bins], terms_x, s, x.shape[2])
        return bilinear(functools.partial(self.read, x, samples), down, across)

    def read(self, x: Array, samples: _Samples, row: Array, column: Array) -> Array:
        index = self.image[samples.bins], jnp.where(samples.live, row, x.shape[1]), column
        pixels = x.at[tuple(part[:, 0] for part in index)].get(mode="fill", fill_value=0)
        return pixels.astype(sum_type(x))

    def fold(self, step: Callable[[Any, _Samples], Any], total: Any) -> Any:
        """Passes every sample to `step`, many at a time."""
        most = self.most
        if most is None:
            return self._fold_ragged(step, total)

        def one_from_each_bin(index: Array, total: Array) -> Array:
            t, s = jnp.divmod(index.astype(jnp.int32), most)
            return step(total, _Samples(slice(None), t, s, (t < self.count_y) & (s < self.count_x)))

        return lax.fori_loop(0, most**2, one_from_each_bin, total)

    def _fold_ragged(self, step: Callable[[Array, _Samples], Array], total: Array) -> Array:
        """Walks the list of all bins' samples in even chunks, so a large box slows no other."""
        counts = (self.count_y * self.count_x)[:, 0]
        bin_count = counts.shape[0]
        chunk = min(max(4 * bin_count, 1024), _CHUNK) if isinstance(bin_count, int) else _CHUNK
        counts = jnp.pad(counts, (0, chunk + 1))

        def one_chunk(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            first, done, total = state
            # Counts are capped to keep their running sum in 32 bits.
            left = jnp.minimum(
                lax.dynamic_slice(counts, [first], [chunk]).at[0].add(-done), chunk + 1
            )
            ends = jnp.cumsum(left, dtype=jnp.int32)
            # The slot after the chunk's last is where the next chunk starts.
            slots = jnp.arange(chunk + 1, dtype=jnp.int32)
            ahead = jnp.searchsorted(ends, slots, side="right").astype(jnp.int32)
            live = ahead < chunk
            starts = (ends - left).at[0].add(-done)
            index = jnp.where(live, slots - starts.at[ahead].get(mode="clip"), 0)
            bins = jnp.minimum(first + ahead, bin_count - 1)[:-1]
            t, s = jnp.divmod(index[:-1, None], jnp.maximum(self.count_x[bins], 1))
            return first + ahead[-1], index[-1], step(total, _Samples(bins, t, s, live[:-1, None]))

        zero = jnp.zeros_like(counts, shape=())
        return lax.while_loop(lambda state: state[0] < bin_count, one_chunk, (zero, zero, total))[2]


def _for_each_set(function: Callable[..., Array]) -> Callable[..., Array]:
    """Maps an XLA form over B, and gives it the plan as `_Bins`."""

    def mapped(missing: str, result: Any, *, most: int | None, **arrays: Array) -> Array:
        def one_set(image: Array, runs_y: Array, runs_x: Array, **arrays: Array) -> Array:
            one = jax.ShapeDtypeStruct(result.shape[1:], result.dtype)
            return function(missing, one, _Bins(image, runs_y, runs_x, most), **arrays)

        return jax.vmap(one_set)(**arrays)

    return mapped


@_for_each_set
def _sum_xla(missing: str, result: Any, plan: _Bins, **arrays: Array) -> Array:
    def values(samples: _Samples, x: Array, terms_y: Array, terms_x: Array) -> Array:
        terms = plan.spread(terms_y, 2)[:, samples.bins], plan.spread(terms_x, 1)[:, samples.bins]
        return jnp.where(samples.live, plan.interpolate(x, *terms, samples), 0)

    if missing == "out":
        scales = plan.spread(arrays["terms_y"], 2)[0] * plan.spread(arrays["terms_x"], 1)[0]
        blank = jnp.where(jnp.isnan(scales), scales, 0)
        return plan.fold(
            lambda total, samples: total.at[samples.bins].add(values(samples, **arrays)),
            jnp.broadcast_to(blank, (blank.shape[0], result.shape[-1])),
        )
    out = lax.collapse(arrays.pop("out"), 0, 3)

    def add(total: Array, samples: _Samples) -> Array:
        forward = functools.partial(values, samples)
        return total + solve(forward, missing, result, out=out[samples.bins], **arrays)

    return plan.fold(add, jnp.zeros_like(out, sum_type(result), shape=result.shape))


def _search_xla(
    missing: str, result: Any, plan: _Bins, *, x: Array, initial: Array, interpolate: bool
) -> Array:
    def candidates(samples: _Samples) -> tuple[Array, Array]:
        bins, t, s, live = samples
        if interpolate:
            unit = jnp.ones((), sum_type(x)), 0, 0
            value, label = plan.interpolate(x, unit, unit, samples), t * plan.count_x[bins] + s
        else:
            row = plan.runs_y[0, bins].astype(jnp.int32) + t
            column = plan.runs_x[0, bins].astype(jnp.int32) + s
            value = plan.read(x, samples, row, column)
            label = (plan.image[bins] * x.shape[1] + row) * x.shape[2] + column
        return jnp.where(live, value, -jnp.inf), jnp.where(live, label.astype(jnp.uint32), OUTSIDE)

    initial = jnp.broadcast_to(initial.reshape(-1, 1), (initial.size, x.shape[-1]))
    if result.dtype != jnp.uint32:
        return plan.fold(lambda best, at: best.at[at.bins].max(candidates(at)[0]), initial)

    def both(state: Any, samples: _Samples) -> Any:
        """One pass: a sample compared with a maximum from another could round differently."""
        (best, winner), (value, label), bins = state, candidates(samples), samples.bins
        better = best.at[bins].max(value)

        def same(a: Array, b: Array) -> Array:
            return (a == b) | (jnp.isnan(a) & jnp.isnan(b))

        settled = same(best, better) & ((winner != OUTSIDE) | (best != -jnp.inf))
        label = jnp.where(same(value, better[bins]) & ~settled[bins], label, OUTSIDE)
        return better, jnp.where(settled, winner, OUTSIDE).at[bins].min(label)

    return plan.fold(both, (initial, jnp.full_like(initial, OUTSIDE, jnp.uint32)))[1]


def _max_xla(missing: str, result: Any, *, interpolate: bool, **arrays: Any) -> Array:
    search = functools.partial(_search_xla, interpolate=interpolate)
    return _for_each_set(search)(missing, result, **arrays)


def _pick_xla(missing: str, result: Any, *, rows: Array, **arrays: Array) -> Array:
    def forward(x: Array) -> Array:
        return jnp.take_along_axis(x, rows, axis=1, mode="fill", fill_value=0)

    return solve(forward, missing, result, **arrays)


_PLAN = {"image": "br", "runs_y": "br", "runs_x": "br"}

# The sum of each bin's bilinear samples. A bin whose scale is NaN gives NaN even with no samples.
BOX_SUM = Form(
    "box sum",
    factors={"x": "b", "terms_y": "br", "terms_x": "br", "out": "br"},
    plan=_PLAN,
    xla=_sum_xla,
    cpu=cpu_box_sum.KERNELS,
    gpu=gpu_boxes.SUM_KERNELS,
)

# The largest of `initial` [B, R, PH, PW] and a bin's pixels, or with `interpolate` its bilinear
# samples; NaN beats all. An out of type uint32 asks for the first winner instead: a pixel's row
# in x as [B, N·H·W, C], a sample's row-major number in its bin, or OUTSIDE.
BOX_MAX = Form(
    "box maximum",
    factors={"out": "br"},
    plan={"x": "b", "initial": "br", **_PLAN},
    xla=_max_xla,
    cpu=cpu_box_max.KERNELS,
    gpu=gpu_boxes.MAX_KERNELS,
)

# out[b, p, c] = x[b, rows[b, p, c], c], or 0 where that row is past the last.
PICK = Form(
    "pick",
    factors={"x": "b", "out": "bp"},
    plan={"rows": "bp"},
    xla=_pick_xla,
    cpu=cpu_pick.KERNELS,
    gpu=gpu_boxes.PICK_KERNELS,
)
