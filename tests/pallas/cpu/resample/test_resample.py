"""Every schedule of `resample`, forward and backward, between guard pages."""

import re
from fractions import Fraction
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn import post_ops
from jdnn.geometry.resize import Filter, scaling_for
from jdnn.pallas import llvm
from jdnn.pallas.cpu import resample
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.resample.plan import ResampleCase
from jdnn.pallas.cpu.schedule import pick
from jdnn.pallas.cpu.tuning import resample as tuning
from tests import reference
from tests.support import HOST, GuardedCpu, InterpretedCpu, assert_close, cpu_only, normal

pytestmark = cpu_only
SCHEDULES = [each.name for each in resample.SCHEDULES if "uint8" not in each.name]
every_schedule = pytest.mark.parametrize("schedule", SCHEDULES)
TARGETS = [HOST, llvm.host_target("avx2"), llvm.host_target("sse4.2")]


def guarded(schedule, target=HOST):
    return GuardedCpu(target, 3, forced=(schedule,))


def chosen(cpu, shape, size, transposed=False):
    images, *sizes, channels = shape
    linear = Filter("linear", "half_up", False, -0.75, False)
    pairs = zip(sizes, size, strict=True)
    axes = tuple(scaling_for(i, o, Fraction(o, i), "half_pixel", linear) for i, o in pairs)
    ends = [jax.ShapeDtypeStruct((images, 1, *s, channels), np.float32) for s in (sizes, size)]
    case = ResampleCase(cpu, axes, *(ends[::-1] if transposed else ends), transposed)
    return pick(cpu, resample.SCHEDULES, case).name


@cache
def matrix(size, output, **options):
    """[output, size], from the reference."""
    return reference.resample(np.eye(size)[None], output, **options)[0]


def separable(x, matrices):
    """A weight of 0 hides a NaN."""
    y, spoiled = np.nan_to_num(x.astype(np.float64)), np.isnan(x)
    for axis, weights in enumerate(matrices, 1):
        y = np.moveaxis(np.tensordot(weights, y, (1, axis)), 0, axis)
        spoiled = np.moveaxis(np.tensordot(np.abs(weights), spoiled, (1, axis)), 0, axis) > 1e-12
    return np.where(spoiled, np.nan, y)


def with_nans(array):
    array.reshape(-1)[[0, array.size // 3]] = np.nan
    return array


def check_step(cpu, shape, size, **options):
    matrices = [matrix(i, o, **options) for i, o in zip(shape[1:-1], size, strict=True)]
    x, cotangent = with_nans(normal(*shape)), with_nans(normal(shape[0], *size, shape[-1]))

    @jax.jit
    def step(x, cotangent):
        y, pull_back = jax.vjp(partial(jdnn.resample, size=size, implementation=cpu, **options), x)
        return y, *pull_back(cotangent)

    y, gradient = step(x, cotangent)
    assert_close(y, separable(x, matrices))
    assert_close(gradient, separable(cotangent, [weights.T for weights in matrices]))


@every_schedule
def test_it_can_be_forced(schedule):
    for transposed in (False, True):
        assert chosen(guarded(schedule), (2, 5, 700, 3), (11, 1003), transposed) == schedule


def test_the_rule():
    cpu = Cpu(HOST, 2)
    assert chosen(cpu, (1, 90, 90, 1), (200, 200)) == "resample_rolling_permute"
    assert chosen(cpu, (1, 90, 90, 1), (200, 200), transposed=True) == "resample_blend_permute"
    assert chosen(cpu, (1, 90, 90, 21), (720, 720)) == "resample_rolling_channels"
    assert chosen(cpu, (1, 90, 90, 21), (720, 720), transposed=True) == "resample_blend_channels"
    assert chosen(cpu, (1, 10**6, 1), (10**6 + 1,)) == "resample_long"


@every_schedule
def test_several_segments_and_a_nan(schedule, monkeypatch):
    monkeypatch.setattr(tuning, "SEGMENT_BYTES", 600)
    monkeypatch.setattr(tuning, "LONG_TILE_CACHE", 2400 / HOST.l1_bytes)
    target = TARGETS[SCHEDULES.index(schedule) % 3]
    check_step(guarded(schedule, target), (2, 13, 110, 3), (29, 163))


@every_schedule
@pytest.mark.slow
def test_a_volume_of_one_channel(schedule):
    target = TARGETS[(SCHEDULES.index(schedule) + 1) % 3]
    options = {"method": "cubic", "antialias": True, "exclude_outside": True}
    check_step(guarded(schedule, target), (1, 3, 9, 37, 1), (5, 4, 21), **options)


@pytest.mark.parametrize("schedule", [name for name in SCHEDULES if re.search("chan|long", name)])
def test_many_odd_channels(schedule):
    check_step(guarded(schedule), (1, 4, 31, 150), (9, 45), coordinates="align_corners")


@every_schedule
@pytest.mark.slow
def test_in_the_interpreter(schedule):
    check_step(InterpretedCpu(HOST, 2, forced=(schedule,)), (1, 3, 9, 2), (5, 14))


@every_schedule
def test_nearest_copies_any_type(schedule):
    dtype = [np.int32, np.uint8, np.int16][SCHEDULES.index(schedule) % 3]
    x = normal(2, 5, 23, 3).view(np.int32).astype(dtype)
    y = jdnn.resample(x, (9, 17), method="nearest", implementation=guarded(schedule))
    expected = reference.resample(x, (9, 17), method="nearest").astype(dtype)
    np.testing.assert_array_equal(y, expected, strict=True)


@every_schedule
@pytest.mark.slow
def test_the_epilogue_reads_operands_of_every_shape(schedule):
    x = (128 + 40 * normal(2, 4, 21, 3)).astype(np.uint8)
    old, per_channel = normal(2, 7, 50, 3, dtype=jnp.bfloat16), normal(3)
    per_pixel, per_line = normal(1, 7, 50, 1) > 0, normal(2, 1, 1, 1)
    steps = [
        post_ops.sum(old, scale=30.0),
        post_ops.binary("mul", per_channel),
        post_ops.binary("select", per_line, where=per_pixel),
    ]
    y = jdnn.resample(x, (7, 50), post_ops=steps, dtype=np.int8, implementation=guarded(schedule))
    exact = (reference.resample(x, (7, 50)) + 30 * old.astype(float)) * per_channel
    exact = np.where(per_pixel, exact, per_line).clip(-128, 127)
    assert y.dtype == np.int8
    assert np.abs(np.asarray(y) - exact).max() <= 0.5001


@pytest.mark.parametrize("schedule", ["resample_rolling_permute", "resample_blend_channels"])
def test_bits_do_not_depend_on_the_threads(schedule):
    call = partial(jdnn.resample, normal(1, 40, 700, 3), (90, 1403), method="cubic")
    one, many = (call(implementation=Cpu(HOST, n, forced=(schedule,))) for n in (1, 64))
    np.testing.assert_array_equal(one, many)


@pytest.mark.parametrize("tag", [None, "nChw8c"], ids=["channels_first", "blocked"])
def test_other_layouts_are_one_kernel_and_no_copy(tag):
    def stored(*shape):
        return (
            jdnn.to_blocked(normal(*shape), tag, layout="channels_first") if tag else normal(*shape)
        )

    def fused(x, old):
        steps = [post_ops.sum(old), post_ops.eltwise("relu")]
        return jdnn.resample(
            x, scale=2, post_ops=steps, dtype=jnp.bfloat16, layout="channels_first"
        )

    def backward(x, cotangent):
        return jax.vjp(partial(jdnn.resample, scale=2, layout="channels_first"), x)[1](cotangent)

    for function in (fused, backward):
        compiled = jax.jit(function).lower(stored(2, 16, 9, 20), stored(2, 16, 18, 40)).compile()
        assert compiled.as_text().count("custom-call(") == 1
        assert not re.search(r"\[2,.* (transpose|copy|fusion)\(", compiled.as_text())
        assert compiled.memory_analysis().temp_size_in_bytes < 1000
