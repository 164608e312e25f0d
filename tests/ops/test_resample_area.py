"""`resample(method="area")`, on both routes and on every schedule."""

from functools import partial

import jax
import numpy as np
import pytest

import jdnn
from jdnn.pallas.cpu.resample import SCHEDULES
from tests.examples import random_bytes
from tests.reference import area_matrix
from tests.support import HOST, GuardedCpu, assert_close, both_routes, cpu_only, normal

area = partial(jdnn.resample, method="area")


def step(x, cotangent, route):
    y, pull_back = jax.vjp(partial(area, size=cotangent.shape[1:-1], implementation=route), x)
    return y, *pull_back(cotangent)


def check_step(shape, size, route):
    x, cotangent = normal(*shape), normal(shape[0], *size, shape[-1])
    down, across = map(area_matrix, shape[1:3], size)
    y, gradient = jax.jit(partial(step, route=route))(x, cotangent)
    assert_close(y, np.einsum("iy,jx,nyxc->nijc", down, across, x, optimize=True))
    assert_close(gradient, np.einsum("iy,jx,nijc->nyxc", down, across, cotangent, optimize=True))


@both_routes
def test_values_and_gradients(route):
    check_step((2, 12, 23, 3), (4, 9), route)


@cpu_only
@pytest.mark.exhaustive
@pytest.mark.parametrize("schedule", [s.name for s in SCHEDULES if "uint8" not in s.name])
def test_every_schedule(schedule):
    check_step((2, 7, 50, 3), (10, 21), GuardedCpu(HOST, 3, forced=(schedule,)))


def test_uint8_is_the_mean_rounded():
    x = random_bytes(1, 20, 70, 3)
    exact = np.einsum("iy,jx,nyxc->nijc", area_matrix(20, 6), area_matrix(70, 31), x, optimize=True)
    assert np.abs(np.asarray(area(x, (6, 31))) - exact).max() <= 0.5002


@both_routes
@pytest.mark.parametrize(
    ("size", "output"),
    [
        (480_000, 70_001),
        *(
            pytest.param(*pair, marks=pytest.mark.exhaustive)
            for pair in [(10**6, 3), (70_001, 480_000)]
        ),
    ],
)
def test_a_long_axis(size, output, route):
    starts, stops = (
        np.arange(output) * size // output,
        -(np.arange(-1, -output - 1, -1) * size // output),
    )
    x, cotangent = 1 + normal(1, size, 1), normal(1, output, 1)
    y, gradient = jax.jit(partial(step, route=route))(x, cotangent)
    running, shares = np.r_[0, x.cumsum(dtype=float)], cotangent.ravel() / (stops - starts)
    assert_close(y.ravel(), (running[stops] - running[starts]) / (stops - starts))
    changes = np.bincount(starts, shares, size + 1) - np.bincount(stops, shares, size + 1)
    assert_close(gradient.ravel(), changes.cumsum()[:-1])


def test_a_scale_gives_only_the_size():
    x = normal(1, 11, 1)
    assert_close(area(x, scale=0.5, implementation="xla"), area_matrix(11, 5) @ x)


@pytest.mark.parametrize(
    "option",
    [
        {"coordinates": "align_corners"},
        {"rounding": "floor"},
        {"antialias": True},
        {"cubic_a": -0.5},
        {"exclude_outside": True},
        {"scale": 0.5},
    ],
    ids=str,
)
def test_options_that_do_not_apply(option):
    with pytest.raises(ValueError, match=f'{next(iter(option))} .* method="area"'):
        area(normal(1, 8, 1), 4, **option)
