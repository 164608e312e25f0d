"""`resize_image` against plain loops. A traced crop gives many sizes for one compilation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jdnn import resize_image
from jdnn.pallas import llvm
from tests import reference
from tests.examples import random_bytes
from tests.support import (
    HOST,
    GuardedCpu,
    InterpretedCpu,
    assert_close,
    both_routes,
    cpu_only,
    normal,
)

METHODS = "nearest", "box", "linear", "cubic", "lanczos"
HUGE = 2**31 - 1


def random_crops(count, height, width, seed=0):
    """Most lie on the canvas. Some reach past it, and a few are several times its size."""
    rng = np.random.default_rng([seed, count])
    sizes = rng.integers(1, [height + 1, width + 1], (count, 2)) * rng.choice(
        [1] * 7 + [4], (count, 2)
    )
    return np.c_[rng.uniform(-0.2, 1.2, (count, 2)) * ([height, width] - sizes), sizes].astype(int)


def assert_equals_reference(x, size, route, **options):
    y = resize_image(x, size, implementation=route, **options)
    np.testing.assert_array_equal(y, reference.resize_image(x, size, **options), strict=True)


def check_step(x, size, route, **options):
    """Outside its crop each image is NaN. The gradient is checked by <Ax, c> = <x, A'c>."""
    cotangent, inside = normal(len(x), *size, x.shape[-1]), np.zeros(x.shape, bool)
    for n, (top, left, height, width) in enumerate(options["crop"]):
        inside[n, max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)] = True

    @jax.jit
    def step(x, crop):
        resize = partial(resize_image, size=size, implementation=route, **options | {"crop": crop})
        y, pull_back = jax.vjp(resize, x)
        return y, *pull_back(cotangent)

    y, gradient = map(np.asarray, step(np.where(inside, x, np.nan), options["crop"]))
    expected = reference.resize_image(x, size, **options)
    assert_close(y, expected)
    assert not gradient[~inside].any()
    assert_close((x * gradient).sum((1, 2), float), (expected * cotangent).sum((1, 2)), np.float32)


def cases(*usual):
    """Every method on each route. Only the `usual` ones are not exhaustive."""
    routes = {"xla": "xla", "host": GuardedCpu(HOST, 3)}
    routes |= {name: GuardedCpu(llvm.host_target(name), 3) for name in ("avx2", "sse4.2")}
    return pytest.mark.parametrize(
        ("route", "method"),
        [
            pytest.param(
                route,
                method,
                id=f"{name}-{method}",
                marks=[cpu_only] * (name != "xla")
                + [pytest.mark.exhaustive] * (f"{name}-{method}" not in usual),
            )
            for name, route in routes.items()
            for method in METHODS
        ],
    )


@cases("xla-nearest", "xla-box", "host-nearest", "host-cubic")
def test_uint8_crops_bit_for_bit(route, method):
    x = random_bytes(24, 70, 45, 3)
    x[::2] = 255 * (x[::2] > 127)  # So that filters overshoot.
    for seed in range(3):
        assert_equals_reference(
            x, (36, 22), route, method=method, crop=random_crops(24, 70, 45, seed)
        )


@cases("xla-cubic", "sse4.2-linear")
def test_float_crops_and_their_gradient(route, method):
    crop = random_crops(12, 21, 30)
    check_step(normal(12, 21, 30, 2), (19, 11), route, method=method, crop=crop)


@cpu_only
@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(3, 1, 1, 1), (3, 9, 5, 37), (3, 200, 3, 1), (1, 2, 300, 4)])
@pytest.mark.parametrize("size", [(1, 1), (150, 7)])
def test_extreme_shapes(shape, size):
    crop, cpu = random_crops(*shape[:3]), GuardedCpu(HOST, 64)
    assert_equals_reference(random_bytes(*shape), size, cpu, crop=crop, method="lanczos")
    check_step(normal(*shape), size, cpu, crop=crop)


@cpu_only
@pytest.mark.exhaustive
def test_in_the_interpreter():
    crop = random_crops(4, 20, 9)
    assert_equals_reference(random_bytes(4, 20, 9, 3), (6, 7), InterpretedCpu(HOST, 2), crop=crop)


@both_routes
def test_width_first_and_no_crop(route):
    x = random_bytes(2, 40, 9, 1)
    assert (reference.resize_image(x, 8) != reference.resize_image(x, 8, width_first=True)).any()
    assert_equals_reference(x, 8, route, width_first=True)


@both_routes
def test_crops_that_give_zeros(route):
    sizes = [[0, 0, *sides] for sides in ([0, 3], [3, -1], [HUGE, 3], [3, 2**22 + 1], [-HUGE] * 2)]
    places = [[*corner, 3, 3] for corner in ([5, 0], [0, -3], [HUGE, 0], [0, -HUGE - 1])]
    y = resize_image(np.full((9, 5, 5, 1), np.nan), 2, crop=sizes + places, implementation=route)
    np.testing.assert_array_equal(y, np.zeros((9, 2, 2, 1)))


def test_an_unchanged_axis_spreads_no_nan():
    x = normal(1, 9, 20, 1)
    x[0, 4, 0] = np.nan
    assert_close(
        resize_image(x, (9, 7), method="lanczos"),
        reference.resize_image(x, (9, 7), method="lanczos"),
    )


@pytest.mark.parametrize("dtype", [np.int32, bool, jnp.bfloat16])
def test_nearest_copies_any_type(dtype):
    labels = np.array([2**24 + 1, 0, HUGE, -77]).astype(dtype).reshape(1, 2, 2, 1)
    y = resize_image(labels, 4, method="nearest", crop=np.uint8([0, 0, 2, 2]))
    np.testing.assert_array_equal(y, labels.repeat(2, 1).repeat(2, 2), strict=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"crop": [[0.0, 0, 2, 2]] * 2}, TypeError, "crop has type float32"),
        (
            {"crop": [[0, 0, 2, 2]] * 3},
            ValueError,
            r"crop has shape \(3, 4\), but must be \[2, 4\]",
        ),
        ({"method": "hamming"}, ValueError, "method is 'hamming'"),
        ({"size": (0, 3)}, ValueError, "size has the value 0"),
        ({"size": (3, 3, 3)}, ValueError, "size is"),
        ({"x": random_bytes(4, 4, 3)}, ValueError, "lack its batch axis"),
        ({"x": random_bytes(1, 0, 4, 3)}, ValueError, "at least a pixel"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        resize_image(**{"x": random_bytes(2, 4, 4, 3), "size": 3} | options)


@cpu_only
@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(9, 1, 1, 3), (9, 4, 2, 5), (9, 3, 6, 37), (9, 2, 9, 601)])
def test_nearest_at_any_size_of_pixel(shape):
    for width in (1, 13):
        options = {"crop": random_crops(*shape[:3]), "method": "nearest"}
        assert_equals_reference(random_bytes(*shape), (3, width), GuardedCpu(HOST, 3), **options)
