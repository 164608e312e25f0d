from functools import partial

import jax
import numpy as np
import pytest
from jax import lax

import jdnn
from tests import reference
from tests.support import (
    assert_close,
    assert_exact_in_bfloat16,
    assert_matches_reference,
    both_routes,
    normal,
)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_named_padding_is_that_of_lax(padding):
    x, weight = normal(1, 6, 7, 5, 2), normal(4, 2, 3, 2, 3)
    steps = {"window_strides": (2, 3, 1), "rhs_dilation": (1, 1, 2)}
    numbers = "NDHWC", "DHWIO", "NDHWC"
    expected = lax.conv_general_dilated(
        x, weight, padding=padding, dimension_numbers=numbers, **steps
    )
    y = jdnn.conv(x, weight, stride=(2, 3, 1), dilation=(1, 1, 2), padding=padding)
    assert_close(y, expected)


@both_routes
@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((3, 70, 33), (5, 33, 7), {"stride": 3, "padding": [(6, 1)]}),
        ((2, 9, 7, 21), (4, 3, 1, 21), {"stride": 2, "dilation": (1, 2), "groups": 21}),
        ((1, 8, 3, 5, 4), (2, 1, 3, 2, 6), {"stride": (3, 2, 1), "dilation": 2, "groups": 2}),
    ],
    ids=["1-D", "depthwise", "3-D"],
)
def test_values_and_gradients(x, weight, options, route):
    arrays = [normal(*x), normal(*weight), normal(weight[-1])]
    call = partial(jdnn.conv, implementation=route, **options)
    assert_matches_reference(call, partial(reference.conv, **options), arrays, range(3))


def test_its_transpose_is_conv_transpose():
    x, weight, cotangent = normal(2, 8, 7, 4), normal(3, 3, 2, 6), normal(2, 4, 4, 6)
    options = {"stride": 2, "padding": 1, "groups": 2}
    (gradient,) = jax.linear_transpose(partial(jdnn.conv, weight=weight, **options), x)(cotangent)
    expected = reference.conv_transpose(cotangent, weight, output_padding=(1, 0), **options)
    assert_close(gradient, expected)


@both_routes
def test_a_nan_reaches_only_the_outputs_that_read_it(route):
    x = np.float32([1, 1, np.nan, 1, 1, np.nan, 1, 1]).reshape(1, 8, 1).repeat(2, -1)
    y = jdnn.conv(x, np.ones((2, 2, 1)), [5], stride=3, padding=[(1, 0)], implementation=route)
    np.testing.assert_array_equal(y.ravel(), [7, np.nan, np.nan])
    y = jdnn.conv(x, np.ones((2, 2, 1)), [5], stride=3, implementation=route)
    np.testing.assert_array_equal(y.ravel(), [9, 9, 9])


@pytest.mark.parametrize(("tag", "groups"), [("Ohwi16o", 1), ("Ohwi4o", 2), ("gOhwi8o", 2)])
def test_blocked_weights_and_their_gradient(tag, groups):
    x, weight = normal(1, 5, 4, 3 * groups), normal(2, 3, 3, 19 * groups)

    def blocked(x, weight):
        grouped = weight.reshape(2, 3, 3, groups, 19).transpose(3, 0, 1, 2, 4)
        weight = jdnn.to_blocked(grouped if tag[0] == "g" else weight, tag)
        return jdnn.conv(x, weight, groups=groups)

    assert_matches_reference(blocked, partial(reference.conv, groups=groups), [x, weight], (0, 1))


def test_no_input_channels_leave_the_bias():
    steps = [jdnn.post_ops.eltwise("relu")]
    y = jdnn.conv(np.ones((1, 2, 0)), np.ones((1, 0, 2)), [3, -4], post_ops=steps)
    assert y.tolist() == [[[3, 0], [3, 0]]]


@both_routes
def test_bfloat16_sums_in_float32_and_rounds_once(route):
    arrays = [np.round(8 * normal(*shape)) for shape in [(2, 5, 6, 37), (3, 2, 37, 19), (19,)]]
    call = partial(jdnn.conv, padding=1, implementation=route)
    assert_exact_in_bfloat16(call, partial(reference.conv, padding=1), arrays)
