"""The GPU's `resample`: every kind of axis, layout and epilogue."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn import post_ops
from jdnn.geometry import resize
from tests import reference
from tests.pallas.gpu.cuda import kernels_of, lower_for_cuda
from tests.support import GPU, GUARDED_GPU, assert_close, normal


def step(x, cotangent, route=GUARDED_GPU, **options):
    y, pull_back = jax.vjp(partial(jdnn.resample, implementation=route, **options), x)
    return y, *pull_back(cotangent)


def check_last_axis(size, /, **options):
    matrix = reference.resample(np.eye(size)[None], **options)[0]
    x, cotangent = normal(2, size, 6), normal(2, len(matrix), 6)
    x[0, 21, 0] = np.nan
    y, gradient = jax.jit(partial(step, **options))(x, cotangent)
    expected = matrix @ np.nan_to_num(x)
    expected[0, np.abs(matrix[:, 21]) > 1e-12, 0] = np.nan
    assert_close(y, expected)
    assert_close(gradient, matrix.T @ cotangent)


FILTERS = {
    "cubic": (47, {"size": 101, "method": "cubic", "exclude_outside": True}),
    "antialias": (141, {"size": 47, "method": "cubic", "antialias": True}),
    "past both edges": (47, {"size": 83, "scale": 0.7, "coordinates": "half_pixel_symmetric"}),
    "nearest": (47, {"size": 29, "method": "nearest", "rounding": "ceil"}),
}


@pytest.mark.parametrize("name", ["antialias", "past both edges", "nearest"])
def test_listed_taps(name):
    size, options = FILTERS[name]
    check_last_axis(size - 3, **options)


@pytest.mark.parametrize("name", FILTERS)
def test_computed_taps(name, monkeypatch):
    """No other test resamples these shapes, so JAX's caches hold nothing stale."""
    monkeypatch.setattr(resize, "MOST_LISTED_TAPS", 0)
    size, options = FILTERS[name]
    check_last_axis(size, **options)


def test_a_filter_of_a_million_taps():
    size, options = 10**6, {"size": 3, "antialias": True, "exclude_outside": True}
    distance = (np.arange(size) + 0.5) * 3 / size - 0.5 - np.arange(3)[:, None]
    matrix = np.maximum(1 - np.abs(distance), 0)
    matrix /= matrix.sum(1, keepdims=True)
    x, cotangent = 1 + normal(1, size, 1), normal(1, 3, 1)
    y, gradient = jax.jit(partial(step, route=GPU, **options))(x, cotangent)
    assert_close(y, matrix @ x)
    assert_close(gradient, matrix.T @ cotangent)


def test_nearest_copies_a_long_axis_of_integers():
    size, output = 3_000_017, 1_000_003
    x = np.arange(2**30, 2**30 + size, dtype=np.int32).reshape(1, -1, 1)
    y = jdnn.resample(x, output, method="nearest", implementation=GPU)
    np.testing.assert_array_equal(y[0], x[0, (2 * np.arange(output) + 1) * size // (2 * output)])


def test_wide_filters_take_an_axis_at_a_time():
    x, options = normal(1, 60, 3, 70, 2), {"size": (5, 3, 4), "antialias": True}
    y = jdnn.resample(x, implementation=GUARDED_GPU, **options)
    assert_close(y, reference.resample(x, **options))
    on_a_card = partial(jdnn.resample, implementation="pallas", **options)
    assert len(kernels_of(lower_for_cuda(on_a_card, x))) == 2


@pytest.mark.parametrize(
    ("layout", "source", "dtype"),
    [
        ("channels_last", jnp.bfloat16, jnp.float16),
        ("channels_first", jnp.uint8, jnp.int16),
        ("nChw4c", jnp.float16, jnp.float32),
        ("channels_last", jnp.float64, jnp.float64),
    ],
)
def test_post_ops_and_the_conversion_are_in_the_kernel(layout, source, dtype):
    x = np.abs(40 * normal(2, 4, 5, 6)).astype(source)
    gain, old, by_row = normal(6), normal(2, 7, 3, 6), normal(1, 7, 1, 1)
    first = layout != "channels_last"

    def placed(array):
        return jnp.moveaxis(array, -1, 1) if first else array

    def call(x, route):
        steps = [post_ops.binary("mul", gain), post_ops.sum(placed(old))]
        steps += [post_ops.binary("sub", placed(by_row)), post_ops.eltwise("elu")]
        options = {"post_ops": steps, "dtype": dtype, "implementation": route}
        if layout == "nChw4c":
            blocked = jdnn.resample(jdnn.to_blocked(x, layout), (7, 3), **options)
            return jdnn.from_blocked(blocked, layout="channels_first")
        return jdnn.resample(placed(x), (7, 3), layout=layout, **options)

    v = reference.resample(x, (7, 3)) * gain + old - by_row
    expected = np.where(v > 0, v, np.expm1(np.minimum(v, 0)))
    with jax.enable_x64(source == jnp.float64):
        y = call(x, GUARDED_GPU)
        assert y.dtype == dtype
        assert_close(y, placed(np.round(expected) if dtype == jnp.int16 else expected))
        lowered = lower_for_cuda(partial(call, route="pallas"), x)
    assert len(kernels_of(lowered)) == 1
    assert ("exponential" in lowered.as_text()) == (source == jnp.float64)


@pytest.mark.large
def test_more_than_2_to_the_32_threads_and_elements():
    x = np.arange(4, dtype=np.uint8).reshape(1, 2, 2, 1)
    y = np.asarray(jdnn.resample(x, 65_600, method="nearest", implementation=GPU))
    edges = [0, 32_799, 32_800, 65_599]
    np.testing.assert_array_equal(y[0, edges][:, edges], x[0].repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize(("size", "output"), [(23, 7), (300_007, 110_003)], ids=["short", "long"])
def test_area(size, output):
    ends = np.arange(output + 1) * size
    first, stop = ends[:-1] // output, -(-ends[1:] // output)
    x, cotangent = normal(1, size, 1), normal(1, output, 1)
    y, gradient = jax.jit(partial(step, size=output, method="area"))(x, cotangent)
    running = np.r_[0, x.cumsum(dtype=np.float64)]
    assert_close(y.ravel(), (running[stop] - running[first]) / (stop - first))
    share = cotangent.ravel() / (stop - first)
    changes = np.bincount(first, share, size + 1) - np.bincount(stop, share)
    assert_close(gradient.ravel(), changes.cumsum()[:-1])
