from functools import partial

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


@both_routes
def test_known_values(route):
    call = partial(jdnn.conv_transpose, implementation=route)
    assert call(normal(1, 2, 2, 1), normal(3, 3, 1, 1), padding=0).shape == (1, 4, 4, 1)
    call = partial(call, [[[1], [2]]], [[[1]], [[10]], [[100]]], stride=2)
    assert call(padding="SAME").ravel().tolist() == [1, 10, 102, 20]
    assert call(padding=1, output_padding=1).ravel().tolist() == [10, 102, 20, 200]


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_named_padding_is_that_of_lax(padding):
    x, weight = normal(1, 3, 4, 2, 2), normal(5, 2, 3, 3, 2)
    expected = lax.conv_transpose(x, weight, (2, 3, 1), padding, (1, 1, 2), transpose_kernel=True)
    y = jdnn.conv_transpose(x, weight, stride=(2, 3, 1), dilation=(1, 1, 2), padding=padding)
    assert_close(y, expected)


@both_routes
@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((3, 70, 330), (5, 7, 330), {"stride": 3, "padding": [(4, 1)], "output_padding": 2}),
        ((2, 9, 7, 21), (4, 3, 1, 21), {"stride": 2, "dilation": (1, 2), "groups": 21}),
        ((1, 2, 3, 2, 4), (2, 1, 3, 2, 4), {"stride": (3, 2, 1), "dilation": 2, "groups": 4}),
        ((1, 2, 2, 3), (32, 32, 2, 3), {"stride": 16, "padding": 8}),
    ],
    ids=["1-D", "depthwise", "3-D", "stride 16"],
)
def test_values_and_gradients(x, weight, options, route):
    arrays = [normal(*x), normal(*weight), normal(weight[-2] * options.get("groups", 1))]
    call = partial(jdnn.conv_transpose, implementation=route, **options)
    assert_matches_reference(call, partial(reference.conv_transpose, **options), arrays, range(3))


@both_routes
def test_a_nan_reaches_only_the_outputs_of_its_own_taps(route):
    x = np.float32([1, np.nan, 1]).reshape(1, 3, 1).repeat(2, -1)
    y = jdnn.conv_transpose(x, np.ones((3, 1, 2)), [5], stride=4, implementation=route)
    np.testing.assert_array_equal(y.ravel(), [7, 7, 7, 5, np.nan, np.nan, np.nan, 5, 7, 7, 7])


@pytest.mark.parametrize(("tag", "groups"), [("OIhw8i8o", 1), ("IOhw4o4i", 2), ("gOIhw16i16o", 2)])
def test_blocked_weights_name_this_output_o(tag, groups):
    x, weight = normal(1, 3, 3, 6), normal(2, 2, 5, 6)
    logical = weight.reshape(2, 2, 5, groups, -1).transpose(3, 2, 4, 0, 1)  # [G, OC/G, IC/G, K...]
    logical = logical if tag[0] == "g" else logical.reshape(-1, *logical.shape[2:])
    blocked = jdnn.to_blocked(logical, tag, layout="channels_first")
    y = jdnn.conv_transpose(x, blocked, stride=2, groups=groups)
    assert_close(y, reference.conv_transpose(x, weight, stride=2, groups=groups))


@both_routes
def test_the_padding_lanes_of_a_single_block_are_not_read(route):
    """With so few outputs, the CPU multiplies the pixels of x where they lie."""
    x, weight = normal(1, 9, 10, 3), normal(4, 4, 2, 3)
    lanes = np.pad(x, [(0, 0)] * 3 + [(0, 5)], constant_values=np.nan)
    blocked = jdnn.Blocked(lanes[:, None], "nChw8c", (1, 3, 9, 10))
    y = jdnn.conv_transpose(blocked, weight.transpose(3, 2, 0, 1), stride=2, implementation=route)
    assert_close(jdnn.from_blocked(y), reference.conv_transpose(x, weight, stride=2))


def test_int8_in_and_out_with_scales_and_zero_points():
    x, weight = (np.round(30 * normal(*s)).astype(np.int8) for s in [(1, 4, 4, 5), (3, 3, 2, 5)])
    scale, bias = np.float32([1 / 32, 1 / 64]), np.float32([3, -2])
    steps = [jdnn.post_ops.binary("mul", scale), jdnn.post_ops.binary("add", bias)]
    y = jdnn.conv_transpose(x, weight, stride=2, post_ops=steps, dtype=np.int8)
    exact = reference.conv_transpose(x, weight, stride=2) * scale + bias
    assert y.dtype == np.int8
    np.testing.assert_array_equal(y, np.round(exact).clip(-128, 127))


def test_no_input_channels_leave_the_bias():
    y = jdnn.conv_transpose(np.ones((1, 2, 0)), np.ones((1, 2, 0)), [3, 4])
    assert y.tolist() == [[[3, 4], [3, 4]]]


@both_routes
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(70, 37, 1), (5, 3, 2), (1, 1, 19)])
@pytest.mark.slow
def test_bfloat16_sums_in_float32_and_rounds_once(inputs, outputs, groups, route):
    shapes = (2, 5, 6, groups * inputs), (3, 4, outputs, groups * inputs), (groups * outputs,)
    options = {"stride": 2, "padding": 1, "groups": groups}
    call = partial(jdnn.conv_transpose, implementation=route, **options)
    arrays = [np.round(8 * normal(*shape)) for shape in shapes]
    assert_exact_in_bfloat16(call, partial(reference.conv_transpose, **options), arrays)
