"""The fixed-point schedule is as accurate as float32, whichever way it loads and weighs."""

import re

import jax
import numpy as np
import pytest

import jdnn
from jdnn import post_ops
from jdnn.pallas import llvm
from tests import reference
from tests.examples import random_bytes
from tests.support import HOST, GuardedCpu, InterpretedCpu, cpu_only, normal

pytestmark = cpu_only
TARGETS = {"host": HOST, "avx2": llvm.host_target("avx2"), "sse4.2": llvm.host_target("sse4.2")}
CUBIC = {"method": "cubic", "antialias": True}


def exact(x, size, **options):
    down, across = (
        reference.resample(np.eye(n)[None], m, **options)[0]
        for n, m in zip(x.shape[1:3], size, strict=True)
    )
    return np.einsum("iy,jx,nyxc->nijc", down, across, x.astype(np.float64), optimize=True)


@pytest.mark.parametrize(
    ("target", "shape", "size", "options"),
    [
        ("host", (2, 23, 50, 3), (70, 81), {}),  # One load, and exact weights.
        ("host", (1, 90, 131, 3), (37, 55), CUBIC),  # Two digits, and several pairs.
        ("host", (1, 9, 400, 3), (4, 31), {}),  # Pieces of 8 bytes.
        ("host", (1, 3, 5, 4), (2, 3), {}),  # Lines shorter than a register.
        ("avx2", (1, 40, 700, 1), (3, 37), {"coordinates": "align_corners"}),  # Pieces of 4.
        ("avx2", (1, 7, 33, 2), (20, 50), CUBIC),
        ("sse4.2", (1, 11, 29, 5), (17, 23), {"method": "nearest"}),
    ],
)
def test_each_value_is_the_exact_one_rounded(target, shape, size, options):
    x = random_bytes(*shape)
    x[0, :2] = 255 * (x[0, :2] > 127)  # So that a cubic overshoots.
    y = jdnn.resample(x, size, implementation=GuardedCpu(TARGETS[target], 3), **options)
    assert y.dtype == np.uint8
    assert np.abs(np.asarray(y) - exact(x, size, **options).clip(0, 255)).max() <= 0.5002


@pytest.mark.parametrize(
    ("shape", "schedule"),
    [((1, 20, 64, 3), "resample_uint8_mean"), ((1, 60, 64, 3), "resample_uint8")],
)
def test_pictures_take_it_and_halves_go_to_even(shape, schedule):
    x, shrink = random_bytes(*shape), jax.jit(lambda x: jdnn.resample(x, (10, 32)))
    assert re.search(rf"jdnn_{schedule}_(?!mean)", shrink.lower(x).as_text())
    np.testing.assert_array_equal(shrink(x), np.round(exact(x, (10, 32))))


@pytest.mark.parametrize(
    ("target", "shape", "ratios", "dtype"),
    [
        ("host", (2, 8, 180, 3), (2, 4), np.uint8),
        ("avx2", (1, 12, 148, 4), (4, 4), np.uint8),
        ("sse4.2", (2, 6, 10, 1), (2, 2), np.float32),
    ],
)
@pytest.mark.parametrize("method", ["area", pytest.param("linear", marks=pytest.mark.exhaustive)])
def test_whole_ratios(target, shape, ratios, dtype, method):
    x, size = random_bytes(*shape), np.floor_divide(shape[1:3], ratios).tolist()
    x[0, :4, :8] = 255
    means = x.reshape(len(x), size[0], ratios[0], size[1], ratios[1], -1).mean((2, 4))
    expected = means if method == "area" else exact(x, size)
    y = jdnn.resample(
        x, size, method=method, dtype=dtype, implementation=GuardedCpu(TARGETS[target], 3)
    )
    np.testing.assert_array_equal(y, expected.round() if dtype == np.uint8 else expected)


@pytest.mark.parametrize(
    "cpu", [GuardedCpu(HOST, 3), InterpretedCpu(HOST, 2)], ids=["compiled", "interpreted"]
)
@pytest.mark.parametrize("shape", [(2, 6, 30, 3), (2, 10, 82, 3)], ids=["tables", "mean"])
def test_normalising_in_the_epilogue(cpu, shape):
    x, mean = random_bytes(*shape), normal(3)
    steps = [post_ops.binary("div", 255.0), post_ops.binary("sub", mean)]
    y = jdnn.resample(x, (5, 41), post_ops=steps, dtype=np.float32, implementation=cpu)
    np.testing.assert_allclose(y, exact(x, (5, 41)) / 255 - mean, rtol=0, atol=1e-6)


def test_weights_that_would_overflow_take_another_schedule():
    x, options = random_bytes(1, 6, 30, 3), {"method": "cubic", "cubic_a": -9.0}
    y = jdnn.resample(x, (5, 41), **options)
    assert np.abs(np.asarray(y) - exact(x, (5, 41), **options).clip(0, 255)).max() <= 0.501
