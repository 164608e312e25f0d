from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests import reference
from tests.support import (
    HOST,
    GuardedCpu,
    assert_close,
    assert_matches_reference,
    both_routes,
    cpu_only,
    normal,
)


@both_routes
def test_the_peak_is_at_the_motion(route):
    a = normal(1, 9, 12, 64)
    volume = jdnn.correlation(a, np.roll(a, (2, -4), (1, 2)), 2, dilation=2, implementation=route)
    assert (volume[0, :-2, 4:].argmax(-1) == np.ravel_multi_index((2 + 1, 2 - 2), (5, 5))).all()


@cpu_only
@pytest.mark.parametrize(
    ("shape", "radius", "dilation"),
    [
        ((2, 7, 6, 70), 4, 1),
        ((1, 3, 9, 3), (0, 3), (5, 2)),
        ((1, 1, 1, 1), 0, 1),
        ((1, 4, 3, 8), 2, 2**31 - 2),
    ],
)
def test_shapes_between_guard_pages(shape, radius, dilation):
    options = {"radius": radius, "dilation": dilation}
    call = partial(jdnn.correlation, implementation=GuardedCpu(HOST, threads=3), **options)
    arrays = [normal(*shape, seed=seed) for seed in range(2)]
    assert_matches_reference(call, partial(reference.correlation, **options), arrays, (0, 1))


@both_routes
def test_outside_is_exactly_zero_beside_nan(route):
    nan = np.full((1, 3, 4, 5), np.nan, np.float32)
    y, pull_back = jax.vjp(partial(jdnn.correlation, radius=2, implementation=route), nan, nan)
    assert_close(y, reference.correlation(nan, nan, 2))
    ones = np.ones_like(nan)
    _, pull_back = jax.vjp(partial(jdnn.correlation, radius=2, implementation=route), ones, ones)
    assert not np.any(pull_back(jnp.where(y == 0, np.float32(np.nan), np.float32(0))))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"b": normal(1, 4, 5, 2)}, ValueError, "b has shape.*that of a"),
        ({"a": normal(4, 4, 2), "b": normal(4, 4, 2)}, ValueError, "batch axis"),
        ({"a": normal(1, 4, 4, 0), "b": normal(1, 4, 4, 0)}, ValueError, "one channel"),
        ({"radius": -1}, ValueError, "radius.*at least 0"),
        ({"radius": 1.5}, TypeError, "radius.*integer"),
        ({"radius": 2**16}, ValueError, "displacements.*limit"),
        ({"dilation": 0}, ValueError, "dilation.*at least 1"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        jdnn.correlation(**{"a": normal(1, 4, 4, 2), "b": normal(1, 4, 4, 2), "radius": 1} | change)
