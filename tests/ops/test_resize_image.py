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
def test_one_picture_keeps_its_axes(route):
    x, resize = random_bytes(40, 9, 1), partial(resize_image, size=(8, 7), implementation=route)
    (expected,) = reference.resize_image(x[None], (8, 7))
    np.testing.assert_array_equal(resize(x), expected, strict=True)
    for layout in ("channels_last", "channels_first"):
        np.testing.assert_array_equal(
            resize(x[..., 0], layout=layout), expected[..., 0], strict=True
        )
    first = resize(x.transpose(2, 0, 1), layout="channels_first")
    np.testing.assert_array_equal(first, expected.transpose(2, 0, 1), strict=True)


def rounded_after_each_axis(x, size, method, crop):
    """From the float reference, an axis at a time. The height is first where Pillow's is."""
    limits, images = np.iinfo(x.dtype), []
    for image, box in zip(x, crop, strict=True):
        sides = list(box[2:])
        image = reference.resize_image(image[None], sides, method="nearest", crop=box)
        for axis in (0, 1) if sides[0] - size[0] > max(2 * (sides[1] - size[1]), 0) else (1, 0):
            sides[axis] = size[axis]
            exact = reference.resize_image(image, sides, method=method)
            image = np.trunc(exact + np.copysign(0.5, exact)).clip(limits.min, limits.max)
        images.append(image[0])
    return np.stack(images).astype(x.dtype)


@cases("xla-cubic", "host-cubic")
def test_wider_integers_are_rounded_and_clipped_after_each_axis(route, method):
    for dtype in (np.uint16, np.int8):
        limits, crop = np.iinfo(dtype), random_crops(12, 30, 21)
        x = (normal(12, 30, 21, 3) * limits.max).clip(limits.min, limits.max).astype(dtype)
        y = resize_image(x, (11, 19), method=method, crop=crop, dtype=dtype, implementation=route)
        expected = rounded_after_each_axis(x, (11, 19), method, crop)
        assert y.dtype == dtype
        # The reference adds in another order, and so may round a half the other way.
        error = np.abs(np.int64(y) - expected)
        assert error.max() <= 1 and error.mean() < 0.02


@both_routes
def test_a_step_of_uint16_does_not_overshoot(route):
    """The values are Pillow's."""
    step = np.uint16([[0, 0, 0, 65535, 65535, 65535]])
    y = resize_image(step, (1, 9), dtype="uint16", implementation=route)
    np.testing.assert_array_equal(y, np.uint16([[0, 0, 0, 0, 32768, *[65535] * 4]]), strict=True)


def test_dtype_converts_x_to_an_integer_first_and_to_a_float_last():
    x = random_bytes(2, 40, 9, 1)
    resize = partial(resize_image, size=8, width_first=True)
    beyond = np.select([x < 20, x > 235], [-300, 1e9], x + 0.3).astype(np.float32)
    clipped = np.select([x < 20, x > 235], [0, 255], np.int64(x)).astype(np.uint8)
    np.testing.assert_array_equal(resize(beyond, dtype="uint8"), resize(clipped), strict=True)
    for dtype in (np.float32, jnp.bfloat16):
        y = resize(x, dtype=dtype)
        assert y.dtype == dtype
        assert_close(y, reference.resize_image(np.float64(x), 8))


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
        ({"method": 5}, ValueError, "method is 'hamming'"),
        ({"dtype": "text"}, TypeError, "dtype is 'text'"),
        ({"x": random_bytes(4)}, ValueError, "must have 2, 3 or 4 axes"),
        ({"x": random_bytes(3, 8, 9)}, ValueError, '9 channels: pass layout="channels_first"'),
        (
            {"x": random_bytes(8, 9, 3), "layout": "channels_first"},
            ValueError,
            '8 channels: pass layout="channels_last"',
        ),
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
