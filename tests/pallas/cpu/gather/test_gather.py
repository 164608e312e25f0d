import dataclasses
import re
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests import reference
from tests.examples import ATTENTION, attention_on
from tests.pallas.llvm.harness import every_tuning
from tests.support import (
    CPU_MACHINES,
    HOST,
    GuardedCpu,
    assert_close,
    assert_matches_reference,
    cpu_only,
    normal,
    step,
)

pytestmark = cpu_only

PIXELS = "gather_pixels", "scatter_packed", "scatter_bands"
CHANNELS = "gather_channels", "scatter_in_place", "scatter_bands"
PACKED = "gather_channels", "scatter_packed", "scatter_bands"
LEVELS = "gather_channels", "scatter_packed", "scatter_levels"
WHOLE = "gather_channels", "scatter_packed", "scatter_whole"


def cpu(forced, name="guarded"):
    machine = GuardedCpu(HOST, threads=3) if name == "guarded" else CPU_MACHINES[name]
    return dataclasses.replace(machine, forced=forced)


def sampler(layout, **options):
    """`grid_sample` of channels-last arrays, which it is given in another layout."""

    def call(x, grid):
        if layout == "channels_last":
            return jdnn.grid_sample(x, grid, **options)
        if layout == "channels_first":
            y = jdnn.grid_sample(jnp.moveaxis(x, -1, 1), grid, layout=layout, **options)
            return jnp.moveaxis(y, 1, -1)
        return jdnn.from_blocked(jdnn.grid_sample(jdnn.to_blocked(x, layout), grid, **options))

    return call


@pytest.mark.parametrize(
    ("machine", "layout", "shape", "points", "method", "mode"),
    [
        (cpu(PIXELS), "channels_last", (2, 9, 5, 3), (7, 21), "linear", "zeros"),
        (cpu(PIXELS), "channels_first", (1, 11, 3, 9), (5, 7), "cubic", "reflection"),
        (cpu(PIXELS[:2], "sse4.2"), "nChw4c", (2, 1, 1, 6), (1, 3), "linear", "border"),
        (cpu(PIXELS, "avx2"), "channels_last", (2, 6, 3, 4, 1), (3, 3, 3), "linear", "zeros"),
        (cpu(PIXELS, "interpreter"), "channels_first", (1, 6, 3, 2), (3, 7), "linear", "zeros"),
        (cpu(CHANNELS), "channels_last", (1, 7, 3, 150), (3, 7), "linear", "reflection"),
        (cpu(WHOLE, "sse4.2"), "channels_last", (1, 4, 5, 70), (3, 7), "nearest", "border"),
        (cpu(PACKED, "avx2"), "nChw8c", (2, 7, 4, 37), (2, 9), "linear", "zeros"),
    ],
)
@pytest.mark.slow
def test_schedules_match_the_reference(machine, layout, shape, points, method, mode):
    options = {"method": method, "padding_mode": mode}
    arrays = [normal(*shape), 0.8 * normal(shape[0], *points, len(points))]
    function = sampler(layout, implementation=machine, **options)
    assert_matches_reference(function, partial(reference.grid_sample, **options), arrays, range(2))


def test_bands_and_gathers_in_float64(x64):
    arrays = [normal(1, 9, 2, 2, dtype=np.float64), normal(1, 3, 7, 2, dtype=np.float64)]
    function = partial(jdnn.grid_sample, implementation=cpu(PIXELS, "avx2"))
    assert_matches_reference(function, reference.grid_sample, arrays, range(2))


@pytest.mark.parametrize("forced", [PIXELS, CHANNELS])
def test_hostile_values_spread_as_on_the_xla_route(forced):
    """Whole pixels and the map's corners put dead taps beside live ones, in one run."""
    rng = np.random.default_rng(0)
    x, grid = normal(2, 9, 5, 2), rng.integers(-10, 11, (2, 15, 11, 2)).astype(np.float32) / 8
    x.flat[::13], x.flat[5::31] = np.nan, np.inf
    grid.flat[::17] = rng.choice([np.nan, np.inf, -np.inf, 1e30, -(2.0**31)], grid.flat[::17].size)
    call = partial(jdnn.grid_sample, align_corners=True)
    got, expected = (
        jax.tree.leaves(step(partial(call, implementation=route), [x, grid], range(2)))
        for route in (cpu(forced), "xla")
    )
    for ours, theirs in zip(got, expected, strict=True):
        assert_close(*(np.where(np.isfinite(a), a, np.nan) for a in (ours, theirs)))


@pytest.mark.parametrize(
    ("forced", "source", "dtype"),
    [(PIXELS, "uint8", "uint8"), (PIXELS, "int16", "bfloat16"), (CHANNELS, "int32", "int8")],
)
def test_integers_are_converted_in_the_kernel(forced, source, dtype):
    """Eighths of a pixel keep the sums exact, so they are rounded only once."""
    rng = np.random.default_rng(0)
    x = rng.integers(-200, 200, (2, 5, 5, 3)).astype(source)
    grid = rng.integers(-20, 21, (2, 5, 7, 2)).astype(np.float32) / 16
    exact = reference.grid_sample(x, grid, align_corners=True)
    if dtype != "bfloat16":
        exact = exact.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    y = jdnn.grid_sample(x, grid, align_corners=True, dtype=dtype, implementation=cpu(forced[:1]))
    np.testing.assert_array_equal(y, exact.astype(jnp.dtype(dtype)), strict=True)


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [("channels_first", "float32"), ("nChw8c", "bfloat16"), ("channels_last", "uint8")],
)
def test_arrays_are_read_and_written_where_they_lie(layout, dtype):
    x, grid = np.zeros((2, 16, 16, 16), jnp.dtype(dtype)), normal(2, 12, 12, 2)
    x, options = (jdnn.to_blocked(x, layout), {}) if layout == "nChw8c" else (x, {"layout": layout})

    def forward_and_back(x, grid, cotangent):
        y, pull_back = jax.vjp(partial(jdnn.grid_sample, **options), x, grid)
        return y, pull_back(cotangent)[dtype == "uint8" :]

    like = jax.eval_shape(partial(jdnn.grid_sample, **options), x, grid)
    compiled = jax.jit(forward_and_back).lower(x, grid, like).compile()
    assert not re.findall(r" (fusion|copy|transpose|convert|broadcast)\(", compiled.as_text())


def test_the_gradient_of_x_has_the_same_bits_in_any_bands():
    """A smooth flow is sorted by whole vectors and a scattered one by samples, in two chunks."""
    smooth = np.stack(np.meshgrid(*(np.linspace(-1, 1, n, dtype="f") for n in (31, 150))), -1)
    arrays = [normal(1, 120, 7, 1), np.concatenate([smooth, normal(*smooth.shape)])[None]]
    machines = GuardedCpu(HOST, 1), GuardedCpu(HOST, 64), GuardedCpu(HOST, 5, ("scatter_in_place",))
    results = (step(partial(jdnn.grid_sample, implementation=m), arrays, [0]) for m in machines)
    chex.assert_trees_all_equal(*results)


@pytest.mark.parametrize(("forced", "wrt"), [(PACKED, (0, 1, 2)), (WHOLE, (0, 2)), (LEVELS, (0,))])
def test_attention_has_the_same_bits_in_every_schedule(forced, wrt):
    machines = None, GuardedCpu(HOST, 20, forced)
    results = (step(attention_on(jdnn, implementation=m), ATTENTION, wrt) for m in machines)
    chex.assert_trees_all_equal(*results)


def test_attention_with_whole_vectors_of_samples_in_a_head():
    shapes = [(6, 2), (2, 2)]
    arrays = [normal(2, 16, 3, 4), 0.5 + 0.4 * normal(2, 5, 3, 2, 8, 2), normal(2, 5, 3, 2, 8)]

    def on(module, **options):
        return lambda value, *rest: module.deform_attention(value, shapes, *rest, **options)

    assert_matches_reference(on(jdnn, implementation=cpu(PACKED)), on(reference), arrays, range(3))


def test_attention_never_stores_the_samples():
    shapes = [(1, 500, 8, 128), (1, 2000, 8, 2, 4, 2), (1, 2000, 8, 2, 4)]

    def loss(value, locations, weights):
        return jdnn.deform_attention(value, [(20, 20), (10, 10)], locations, weights).sum()

    likes = (jax.ShapeDtypeStruct(shape, "f") for shape in shapes)
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(*likes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * np.prod(shapes[2]) * 128 / 2
    # Nor its taps, which would take 32 bytes a sample.
    forward = jax.jit(attention_on(jdnn)).lower(*ATTENTION).compile()
    assert forward.memory_analysis().temp_size_in_bytes < ATTENTION[2].size


@every_tuning
@pytest.mark.parametrize("points", [8, 12])
def test_few_points_of_a_small_blocked_map(points, target):
    x, grid = normal(1, 7, 3, 33), normal(1, points, 1, 2)
    options = {"method": "nearest", "padding_mode": "reflection", "align_corners": True}
    got = sampler("nChw4c", **options, implementation=GuardedCpu(target, threads=3))(x, grid)
    np.testing.assert_array_equal(got, reference.grid_sample(x, grid, **options))
