"""Forms whose plan cuts boxes into bins, each sampled on a run per axis (see `pallas.runs`).

x is [B, N, H, W, C] and out [B, R, PH, PW, C]. B counts independent sets of images and boxes: it
is 1 until `vmap` adds to it. `image` [B, R] is in range. `runs_y` and `terms_y` are [B, R, PH, 3],
and likewise for x. The option `most` bounds every run's count, or is None if the data decides.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdnn.core.bins import Bins, Samples
from jdnn.core.form import Form, solve
from jdnn.dtypes import sum_type
from jdnn.pallas.cpu import box_max as cpu_box_max
from jdnn.pallas.cpu import box_sum as cpu_box_sum
from jdnn.pallas.cpu import pick as cpu_pick
from jdnn.pallas.gpu import boxes as gpu_boxes
from jdnn.pallas.runs import Search, empty_sum
from jdnn.pallas.taps import OUTSIDE


def _for_each_set(
    function: Callable[..., Array], result: Any, most: int | None, arrays: dict[str, Array]
) -> Array:
    """Maps `function(result, bins, **arrays)` over B."""

    def one_set(image: Array, runs_y: Array, runs_x: Array, **arrays: Array) -> Array:
        one = jax.ShapeDtypeStruct(result.shape[1:], result.dtype)
        return function(one, Bins(image, runs_y, runs_x, most), **arrays)

    return jax.vmap(one_set)(**arrays)


def _sum(missing: str, result: Any, plan: Bins, **arrays: Array) -> Array:
    def values(samples: Samples, x: Array, terms_y: Array, terms_x: Array) -> Array:
        terms = plan.spread(terms_y, 2)[:, samples.bins], plan.spread(terms_x, 1)[:, samples.bins]
        return jnp.where(samples.live, plan.interpolate(x, *terms, samples), 0)

    if missing == "out":
        blank = empty_sum(
            plan.spread(arrays["terms_y"], 2)[0], plan.spread(arrays["terms_x"], 1)[0]
        )
        return plan.fold(
            lambda total, samples: total.at[samples.bins].add(values(samples, **arrays)),
            jnp.broadcast_to(blank, (blank.shape[0], result.shape[-1])),
        )
    out = lax.collapse(arrays.pop("out"), 0, 3)

    def add(total: Array, samples: Samples) -> Array:
        forward = functools.partial(values, samples)
        return total + solve(forward, missing, result, out=out[samples.bins], **arrays)

    return plan.fold(add, jnp.zeros_like(out, sum_type(result), shape=result.shape))


def _computed_once(value: Array, needed: Array) -> Array:
    """XLA copies arithmetic into each fusion that uses it, and the copies can round differently.

    A maximum would then equal none of its samples. Nothing is fused across a loop's edge.
    """
    start = needed, jnp.full_like(value, -jnp.inf)
    return lax.while_loop(lambda state: state[0], lambda state: (~state[0], value), start)[1]


def _search(interpolated: bool, result: Any, plan: Bins, *, x: Array, initial: Array) -> Array:
    """Many samples of a bin may come at once, so a winner is found by scatters."""

    def candidates(samples: Samples) -> tuple[Array, Array]:
        bins, t, s, live = samples
        runs = plan.runs_y[:, bins], plan.runs_x[:, bins]
        search = Search(plan.image[bins], runs, x.shape[1:3], interpolated)
        value = search.value(functools.partial(plan.read, x, samples), initial.dtype, t, s)
        return jnp.where(live, value, -jnp.inf), jnp.where(live, search.label(t, s), OUTSIDE)

    initial = jnp.broadcast_to(initial.reshape(-1, 1), (initial.size, x.shape[-1]))
    if result.dtype != jnp.uint32:
        return plan.fold(lambda best, at: best.at[at.bins].max(candidates(at)[0]), initial)

    def both(state: Any, samples: Samples) -> Any:
        (best, winner), (value, label), bins = state, candidates(samples), samples.bins
        if interpolated:
            value = _computed_once(value, samples.live.any())
        better = best.at[bins].max(value)

        def same(a: Array, b: Array) -> Array:
            return (a == b) | (jnp.isnan(a) & jnp.isnan(b))

        settled = same(best, better) & ((winner != OUTSIDE) | (best != -jnp.inf))
        label = jnp.where(same(value, better[bins]) & ~settled[bins], label, OUTSIDE)
        return better, jnp.where(settled, winner, OUTSIDE).at[bins].min(label)

    return plan.fold(both, (initial, jnp.full_like(initial, OUTSIDE, jnp.uint32)))[1]


def _sum_xla(missing: str, result: Any, *, most: int | None, **arrays: Array) -> Array:
    return _for_each_set(functools.partial(_sum, missing), result, most, arrays)


def _max_xla(
    missing: str, result: Any, *, interpolated: bool, most: int | None, **arrays: Array
) -> Array:
    return _for_each_set(functools.partial(_search, interpolated), result, most, arrays)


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

# The largest of `initial` [B, R, PH, PW] and a bin's pixels, or if `interpolated` its samples. An
# out of type uint32 asks for the first winner's label instead (see `pallas.runs.Search`).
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
