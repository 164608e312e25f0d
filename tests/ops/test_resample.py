from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests import reference
from tests.support import (
    assert_close,
    assert_matches_reference,
    both_routes,
    normal,
)


def row(values, *args, **options):
    return jdnn.resample(np.reshape(values, (1, -1, 1)), *args, **options).ravel().tolist()


@both_routes
def test_known_values(route):
    nearest = partial(row, np.arange(5.0), 3, method="nearest", implementation=route)
    assert nearest() == [0, 2, 4]
    assert nearest(coordinates="asymmetric", rounding="floor") == [0, 1, 3]
    assert row([0.0, 1, 2], 5, coordinates="align_corners", implementation=route) == [
        0,
        0.5,
        1,
        1.5,
        2,
    ]


def test_a_scale_gives_the_size_and_is_the_ratio():
    assert len(row(np.zeros(10), scale=0.7)) == 7
    options = {"method": "nearest", "coordinates": "asymmetric", "rounding": "floor"}
    for scale in (0.1, np.float32(0.1)):
        assert row(np.arange(39), scale=scale, **options) == [0, 10, 20]
    assert row(np.arange(39), 2, scale=0.25, **options) == [0, 4]


@both_routes
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int8, bool])
def test_nearest_copies_integers_exactly(dtype, route):
    labels = np.array([2**24 + 1, 0, 2**31 - 1, -77]).astype(dtype)
    y = jdnn.resample(labels.reshape(1, 2, 2, 1), scale=2, method="nearest", implementation=route)
    assert y.dtype == dtype
    np.testing.assert_array_equal(y[0, ..., 0], labels.reshape(2, 2).repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize(
    "source", [np.float32, jnp.bfloat16, np.float16, np.int32, np.int8, np.uint8]
)
def test_source_and_destination_types_are_independent(source):
    x = np.array([1, 3, 9, 127]).astype(source).reshape(1, 4, 1)
    exact = reference.resample(x, 8)
    assert jdnn.resample(x, (8,)).dtype == source
    for dtype in (np.float32, jnp.bfloat16, np.float16, np.int32, np.int8, np.uint8):
        expected = (exact if jnp.issubdtype(dtype, jnp.floating) else exact.round()).astype(dtype)
        y = jdnn.resample(x, (8,), dtype=dtype)
        assert y.dtype == dtype
        np.testing.assert_array_equal(y, expected)


@both_routes
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 28, 3), {"size": (2,), "method": "nearest"}),
        (
            (1, 40, 33, 3),
            {"size": (7, 9), "method": "cubic", "antialias": True, "exclude_outside": True},
        ),
        ((1, 3, 4, 2, 70), {"size": (7, 3, 30), "coordinates": "align_corners"}),
    ],
    ids=["nearest", "antialias", "3-D"],
)
def test_the_gradient_is_the_transpose(shape, options, route):
    call = partial(jdnn.resample, implementation=route, **options)
    assert_matches_reference(call, partial(reference.resample, **options), [normal(*shape)], [0])


@both_routes
def test_a_nan_stays_local(route):
    x = np.float32([0, 0, np.nan, 0, 0])
    assert np.isnan(row(x, 10, implementation=route)).nonzero()[0].tolist() == [3, 4, 5, 6]
    assert np.isnan(row(x, 5, method="cubic", implementation=route)).nonzero()[0].tolist() == [2]


def test_the_xla_gradient_has_no_scatter_and_a_short_result_is_cheap():
    gradient = jax.grad(
        lambda x: jdnn.resample(x, (9, 3), method="cubic", implementation="xla").sum()
    )
    assert "scatter" not in jax.jit(gradient).lower(normal(1, 4, 8, 2)).as_text()
    long = jax.ShapeDtypeStruct((1, 10**8, 2), np.uint8)
    for route in (None, "xla"):
        compiled = (
            jax.jit(partial(jdnn.resample, size=(5,), implementation=route)).lower(long).compile()
        )
        assert compiled.memory_analysis().temp_size_in_bytes < 10_000


def test_it_equals_jax_image_resize():
    x = normal(1, 12, 5, 2)
    y = jdnn.resample(x, (5, 9), method="cubic", cubic_a=-0.5, antialias=True, exclude_outside=True)
    assert_close(y, jax.image.resize(x, y.shape, "cubic"))
