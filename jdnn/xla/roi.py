"""`forms.ROI_SUM`, `forms.ROI_MAX` and `forms.ROI_PICK` in XLA."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import RoiMaxOptions, RoiSumOptions
from jdnn.geometry.roi_bins import along_axis, axis_names, bilinear, empty_sum, has_slope
from jdnn.geometry.roi_blocks import on_channels_last
from jdnn.geometry.roi_search import Search, with_terms_gradients
from jdnn.geometry.taps import OUTSIDE
from jdnn.typing import FUSED, Arrays, Kernels, Result, Results, Shape, Shaped
from jdnn.xla.roi_samples import ACCELERATOR_PACE, CPU_PACE, Bins, BinSamples, Pace
from jdnn.xla.transpose import for_each, solve

Output = TypeVar("Output")


def _for_each_set(
    function: Callable[..., Output],
    max_samples: int | None,
    pace: Pace,
    maps: Sequence[Shaped],
    arrays: Arrays,
) -> Output:
    """Maps `function(bins, **arrays)` over B. Any x has the pixels of these `maps` end to end."""
    counts = [math.prod(like.shape[1:-1]) for like in maps]
    starts = jnp.asarray([*itertools.accumulate(counts[:-1], initial=0)], jnp.int32)
    sizes = jnp.asarray([like.shape[2:-1] for like in maps], jnp.int32)

    def one_set(image: Array, **arrays: Array) -> Output:
        runs = [arrays.pop(f"runs_{axis}") for axis in axis_names(sizes.shape[1])]
        level = arrays.pop("level", jnp.zeros_like(image))
        origin = starts[level] + image * sizes[level].prod(-1, jnp.int32)
        if "x" in arrays:
            arrays["x"] = lax.collapse(arrays["x"], 0, -1)
        bins = Bins(origin, sizes[level], runs, maps[0].shape[-1], max_samples, pace)
        return function(bins, **arrays)

    return jax.vmap(one_set)(**arrays)


def _sum_one_set(name: str, result: Result, all_bins: Bins, **arrays: Array) -> Array:
    def terms_of(arrays: Arrays) -> list[Array]:
        return all_bins.spread([arrays[f"terms_{a}"] for a in axis_names(len(all_bins.runs))])

    def values(samples: BinSamples, x: Array, **terms: Array) -> Array:
        return jnp.where(samples.live, all_bins.interpolate(x, terms_of(terms), samples), 0)

    if name == "out":
        blank = empty_sum(*(terms[0] for terms in terms_of(arrays)))
        return all_bins.fold(
            lambda total, samples: total.at[samples.bins].add(values(samples, **arrays)),
            jnp.broadcast_to(blank, (blank.shape[0], result.shape[-1])),
        )
    out = lax.collapse(arrays.pop("out"), 0, -1)

    def add(total: Array, samples: BinSamples) -> Array:
        if name == "x":
            return all_bins.scatter(total, terms_of(arrays), samples, out[samples.bins])
        forward = functools.partial(values, samples)
        return total + solve(forward, name, result, out=out[samples.bins], **arrays)

    return all_bins.fold(add, jnp.zeros_like(out, accumulator_type(result), shape=result.shape))


def _computed_once(value: Array, needed: Array) -> Array:
    """XLA copies arithmetic into each fusion that uses it, and the copies can round differently.

    A maximum would then equal none of its samples. A CPU fuses across a barrier, though not
    across a loop's edge.
    """

    def through_loop(value: Array) -> Array:
        start = needed, jnp.full_like(value, -jnp.inf)
        return lax.while_loop(lambda state: state[0], lambda state: (~state[0], value), start)[1]

    return lax.platform_dependent(value, cpu=through_loop, default=lax.optimization_barrier)


def _search_one_set(
    options: RoiMaxOptions,
    wanted: Results,
    sizes: Shape,
    all_bins: Bins,
    *,
    x: Array,
    initial: Array,
) -> Arrays:
    """Many samples of a bin may come at once, so the argmax is found by scatters."""

    def candidates(samples: BinSamples) -> tuple[Array, Array]:
        bins, steps, live = samples
        runs = [run[:, bins] for run in all_bins.runs]
        search = Search(runs, sizes, options, initial.dtype)
        value = search.value(functools.partial(all_bins.read, x, samples), steps)
        return jnp.where(live, value, -jnp.inf), jnp.where(live, search.argmax(steps), OUTSIDE)

    initial = jnp.broadcast_to(initial.reshape(-1, 1), (initial.size, x.shape[-1]))
    if "argmax" not in wanted:
        return {
            "out": all_bins.fold(lambda best, at: best.at[at.bins].max(candidates(at)[0]), initial)
        }

    def both(state: tuple[Array, Array], samples: BinSamples) -> tuple[Array, Array]:
        (best, argmax), (value, index), bins = state, candidates(samples), samples.bins
        if options.interpolated:
            value = _computed_once(value, samples.live.any())
        better = best.at[bins].max(value)

        def same(a: Array, b: Array) -> Array:
            return (a == b) | (jnp.isnan(a) & jnp.isnan(b))

        settled = same(best, better) & ((argmax != OUTSIDE) | (best != -jnp.inf))
        index = jnp.where(same(value, better[bins]) & ~settled[bins], index, OUTSIDE)
        return better, jnp.where(settled, argmax, OUTSIDE).at[bins].min(index)

    best, argmax = all_bins.fold(both, (initial, jnp.full_like(initial, OUTSIDE, jnp.uint32)))
    return {"out": best, "argmax": argmax}


def _sum(pace: Pace, name: str, options: RoiSumOptions, result: Result, **arrays: Array) -> Array:
    shape = (math.prod(result.shape[1:-1]), result.shape[-1]) if name == "x" else result.shape[1:]
    one_set = functools.partial(_sum_one_set, name, Result(shape, result.dtype))
    return _for_each_set(one_set, options.max_samples, pace, [arrays.get("x", result)], arrays)


def _pyramid(
    pace: Pace, options: RoiSumOptions, out: Result, levels: list[Array], **arrays: Array
) -> Array:
    """Copies the levels end to end, so that a sample costs one gather and not one for each."""
    x = jnp.concatenate([lax.collapse(level, 1, -1) for level in levels], axis=1)
    one_set = functools.partial(_sum_one_set, "out", out)
    return _for_each_set(one_set, options.max_samples, pace, levels, arrays | {"x": x})


def _max(pace: Pace, options: RoiMaxOptions, wanted: Results, **arrays: Array) -> Arrays:
    one_set = functools.partial(_search_one_set, options, wanted, arrays["x"].shape[2:-1])
    return _for_each_set(one_set, options.max_samples, pace, [arrays["x"]], arrays)


def _pick(name: str, options: RoiMaxOptions, result: Result, **arrays: Array) -> Array:
    """Every channel gathers its own pixels."""
    argmax, x_like = arrays["argmax"], arrays.get("x", result)
    sizes, dtype = x_like.shape[2:-1], accumulator_type(x_like)

    def triples(name: str) -> list[Array]:
        apart = (jnp.moveaxis(arrays[f"{name}_{a}"], -1, 0) for a in axis_names(len(sizes)))
        return [along_axis(v, k, len(sizes), 3)[..., None] for k, v in enumerate(apart)]

    search = Search(triples("runs"), sizes, options, dtype)
    steps, found = search.locate(argmax)
    taps = search.taps(steps, triples("terms") if options.interpolated else None)
    found &= has_slope(taps[0]) & has_slope(taps[1])
    top = jnp.expand_dims(arrays["image"], range(2, argmax.ndim)) * math.prod(sizes[:-1])

    def forward(x: Array) -> Array:
        def read(row: Array, column: Array) -> Array:
            rows = lax.collapse(
                jnp.where(found, (top + row) * sizes[-1] + column, int(OUTSIDE)), 1, -1
            )
            pixels = jnp.take_along_axis(lax.collapse(x, 1, -1), rows, 1, mode="fill", fill_value=0)
            return pixels.reshape(argmax.shape).astype(dtype)

        return jnp.where(found, bilinear(read, *taps), 0)

    return solve(forward, name, result, **{k: arrays[k] for k in ("x", "out") if k in arrays})


def _kernels(pace: Pace) -> list[Kernels]:
    sums = for_each(functools.partial(_sum, pace), "out", "x", "terms_z", "terms_y", "terms_x")
    pyramid, maximum = functools.partial(_pyramid, pace), functools.partial(_max, pace)
    tables: list[Kernels] = [sums, {"out": pyramid}, {FUSED: maximum}]
    return list(map(on_channels_last, tables))


SUM_KERNELS, PYRAMID_KERNELS, MAX_KERNELS = _kernels(CPU_PACE)
ACCELERATOR_SUM_KERNELS, ACCELERATOR_PYRAMID_KERNELS, ACCELERATOR_MAX_KERNELS = _kernels(
    ACCELERATOR_PACE
)
PICK_KERNELS = with_terms_gradients(*on_channels_last(for_each(_pick, "out", "x")).values())
