"""Bin edges and sample counts do not hang on how a platform divides."""

import jax
import numpy as np
import pytest

import jdnn
from jdnn.geometry.division import divide
from tests import reference
from tests.support import assert_close, both_routes, normal

pytestmark = pytest.mark.usefixtures("optimised")
SIDES = np.arange(1, 113, dtype=np.float32)


def test_xla_divides_by_a_constant_as_a_gpu_does():
    """So the tests below meet the GPU's a·(1/b), which makes ceil(21 / 7) equal 4."""
    rough = jax.jit(lambda a: a / 7)(SIDES)
    np.testing.assert_array_equal(rough, SIDES * (1 / np.float32(7)))
    assert np.ceil(rough[20]) == 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_quotients_are_rounded_as_ieee_rounds_them(dtype):
    whole = np.arange(-(2**14), 2**14)
    a = np.r_[whole, 1e3 * normal(2**15, dtype=float), 2.0**100, np.inf, np.nan].astype(dtype)
    divisors = 3, 7, 14, 49, 255, 4099, 2**15 - 1
    with jax.enable_x64():
        quotients = jax.jit(lambda a: [divide(a, b) for b in divisors])(a)
    for b, quotient in zip(divisors, quotients, strict=True):
        np.testing.assert_array_equal(quotient, a / dtype(b), strict=True)


def test_a_whole_quotient_is_exact_for_any_denominator():
    b = np.round(normal(1000) * 2**10) / 2**6 + np.float32(2**-7)
    k = np.arange(1000, dtype=np.float32) % 61
    np.testing.assert_array_equal(jax.jit(lambda a: divide(a, b))(k * b), k)


def squares(sides):
    return np.c_[np.zeros((len(sides), 3)), sides, sides].astype(np.float32)


@both_routes
def test_float32_bin_edges_at_every_side(route):
    x = np.arange(120, dtype=np.float32)[None, None, :, None]
    y = jdnn.roi_pool(x, squares(SIDES - 1), (1, 7), bin_edges="float32", implementation=route)
    ends = np.ceil(np.arange(1, 8, dtype=np.float32) * (SIDES / np.float32(7))[:, None])
    np.testing.assert_array_equal(y[:, 0, :, 0], ends - 1)


@both_routes
def test_adaptive_sample_counts_at_every_side(route):
    x, rois = normal(1, 1, 120, 1), squares(SIDES)
    rois[:, 4] = 1
    y = jdnn.roi_align(x, rois, (1, 7), implementation=route)
    assert_close(y, reference.roi_align(x, rois, (1, 7)))
