"""Compares the compiled route with the XLA route on random calls with hostile data.

    python -m tests.stress [first seed] [programs] [draws of data for each]

A program is one choice of operator, shapes, options, type and layout, with all its gradients.
One in four runs against guard pages, and the rest in various instruction sets. Those on the
default route take the schedule that it picks; the others take any that can run, at random.
Where an operator has GPU kernels, one program in three takes those instead, against guard pages.
"""

import dataclasses
import importlib
import pkgutil
import sys

import jax
import numpy as np

import jdnn
from jdnn.pallas import cpu
from jdnn.pallas.cpu.device import Cpu
from tests.examples import EXAMPLES, FILTERS, MAP, channels_first
from tests.random_calls import DTYPES, Chooser, Data, random_call
from tests.support import CPU_MACHINES, GUARDED_GPU, HOST, TOLERANCE, GuardedCpu, moving

MACHINES = [GuardedCpu(HOST, threads=3), "pallas", CPU_MACHINES["sse4.2"], CPU_MACHINES["wide"]]
SCHEDULES = sorted(
    {
        name
        for module in pkgutil.iter_modules(cpu.__path__, f"{cpu.__name__}.")
        for name in getattr(importlib.import_module(module.name), "SCHEDULES", ())
    }
)
WITH_GPU_KERNELS = {name.split()[0] for name in EXAMPLES if EXAMPLES[name].has_gpu_kernels}
EXACT = "binarize", "binary_conv", "nms"
SAMPLERS = "resample", "grid_sample", "roi_align", "roi_pool"


def assert_same(got, expected, tolerance):
    """Sums in another order can turn an infinity into NaN, but never either into a number."""
    got, expected = (np.asarray(array).astype(np.float64) for array in (got, expected))
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(got), finite)
    scale = max(np.abs(expected[finite]).max(initial=0), 1)
    np.testing.assert_allclose(got[finite], expected[finite], rtol=0, atol=tolerance * scale)


def taps_that_meet_nan(x, weight, *, stride, dilation, padding, output_padding, groups):
    """Which of conv_transpose's weights meet an x that is not finite: at an output that is kept,
    and at one that padding cuts off."""
    spoiled, low, high = ~np.isfinite(x.astype(np.float64)).all(0), *np.transpose(padding)
    pixels, kernel = np.moveaxis(np.indices(x.shape[1:-1]), 0, -1), weight.shape[:-2]
    last = np.subtract(x.shape[1:-1], 1) * stride + np.subtract(kernel, 1) * dilation
    kept, cut = np.zeros((2, *weight.shape), bool)
    for tap in np.ndindex(kernel):
        at = pixels * stride + np.multiply(tap, dilation)
        inside = ((at >= low) & (at <= last - high + output_padding)).all(-1)
        kept[tap], cut[tap] = spoiled[inside].any(0), spoiled[~inside].any(0)
    return kept, cut


def on_pictures(call):
    """The same call on uint8, which has no gradient. Pixels may tie, so nor has a maximum."""

    def draw(data):
        x, *others = call.draw(data)
        return [data.bytes(*x.shape), *others]

    options = call.options | ({"dtype": np.float32} if call.name == "resample" else {})
    wrt = () if options.get("reduce") == "max" else tuple(k for k in call.wrt if k)
    return dataclasses.replace(call, options=options, draw=draw, wrt=wrt)


def check_program(seed, draws, machine=None):
    call, choose = random_call(seed), Chooser([seed, 1])
    dtype, layout = choose(*DTYPES), choose("channels_last", "channels_first", "blocked")
    if machine is None:
        on_gpu = call.name in WITH_GPU_KERNELS and choose(False, False, True)
        machine = GUARDED_GPU if on_gpu else choose(*MACHINES)
    if isinstance(machine, Cpu):
        machine = dataclasses.replace(machine, forced=tuple(choose.rng.permutation(SCHEDULES)))
    if call.name in SAMPLERS and dtype == np.float32 and choose(False, False, True):
        call = on_pictures(call)
    layout = layout if call.kinds[0] == MAP else "channels_last"
    options = {} if layout == "channels_last" else {"layout": "channels_first"}

    def place(array, kind):
        return channels_first(array, kind) if options else array

    def on(route):
        def function(x, *others):
            if layout != "blocked":
                return call.on(jdnn, implementation=route, **options)(x, *others)
            x = jdnn.to_blocked(x, f"nC{'dhw'[5 - x.ndim :]}4c", **options)
            return call.on(jdnn, implementation=route)(x, *others).data

        def run(arrays, cotangent):
            if not call.wrt:
                return [function(*arrays)]
            y, pull_back = jax.vjp(
                moving(function, arrays, call.wrt), *(arrays[k] for k in call.wrt)
            )
            return [y, *pull_back(cotangent)]

        return function, jax.jit(run)

    tolerance = 0 if call.name in EXACT else TOLERANCE[np.dtype(dtype).name]
    (function, compiled), (_, plain) = on(machine), on("xla")
    with jax.enable_x64(dtype == np.float64):
        for draw in range(draws):
            data = Data([seed, draw], dtype, hostile=draw > 0)
            drawn = call.draw(data)
            arrays = list(map(place, drawn, call.kinds))
            cotangent = data.finite(*jax.eval_shape(function, *arrays).shape)
            got, expected = compiled(arrays, cotangent), plain(arrays, cotangent)
            if call.name == "conv_transpose":
                # By docs/rules.md, on the XLA route a NaN in x also reaches the weight gradient
                # of taps that padding cuts off. The kernel's is there as if x were finite.
                kept, cut = (
                    place(taps, FILTERS) for taps in taps_that_meet_nan(*drawn[:2], **call.options)
                )
                assert np.isnan(np.asarray(expected[2])[cut]).all(), f"seed {seed}, draw {draw}"
                finite = np.where(np.isfinite(arrays[0]), arrays[0], dtype(0))
                unharmed = plain([finite, *arrays[1:]], cotangent)[2]
                expected[2] = np.where(cut & ~kept, unharmed, expected[2])
            for k, pair in enumerate(zip(got, expected, strict=True)):
                try:
                    assert_same(*pair, tolerance)
                except AssertionError as error:
                    what = f"{call.name} {call.options} {np.dtype(dtype)} {layout}"
                    raise AssertionError(f"seed {seed}, draw {draw}, result {k}: {what}") from error


def main(first=0, programs=500, draws=20):
    failures = 0
    for seed in range(first, first + programs):
        try:
            check_program(seed, draws)
        except AssertionError as error:
            failures += 1
            print(error, error.__cause__, flush=True)
        done = seed + 1 - first
        if done % 25 == 0 or done == programs:
            print(f"{done * draws} cases, {failures} programs failed", flush=True)
            jax.clear_caches()
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
