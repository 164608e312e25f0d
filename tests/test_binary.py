from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests import reference
from tests.examples import random_bytes
from tests.guarded import GuardedCpu
from tests.support import CPU_MACHINES, both_routes, cpu_only, normal


@both_routes
def test_the_stored_bit_format(route):
    """Users keep these bytes. They must mean the same in every release."""
    flags = np.array([[1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1], [0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 0]])
    stored = b"\x01\x06\x96\x01"
    assert np.asarray(jdnn.binarize(flags, implementation=route)).tobytes() == stored
    assert (
        np.asarray(jdnn.binarize(flags.T, axis=0, implementation=route)).tobytes()
        == b"\x01\x96\x06\x01"
    )
    np.testing.assert_array_equal(
        jdnn.unpack_bits(np.frombuffer(stored, np.uint8).reshape(2, 2), 11), flags
    )


@both_routes
def test_equality_nan_and_inversion(route):
    x, threshold = np.float32([1, 2, np.nan, np.inf, 1, 2, np.nan, 0, 0]), np.ones(9)
    call = partial(jdnn.binarize, x, threshold, implementation=route)
    assert call().tolist() == [0b00101010, 0]
    assert call(invert=np.arange(9) >= 4).tolist() == [0b11011010, 1]
    assert call(invert=True).tolist() == [0b11010101, 1]


def test_a_threshold_is_not_rounded_to_the_type_of_x():
    x = jnp.array([1.0], jnp.bfloat16)
    assert jdnn.binarize(x, 0.999).tolist() == [1]
    assert jdnn.sign_ste(x, 0.999).tolist() == [1]


@pytest.mark.parametrize("channels", [0, 1, 8, 13, 35, 64])
def test_unpacking_reverses_packing(channels):
    x = normal(3, channels, 5)
    for array, axis in ((x, 1), (x.swapaxes(1, 2), -1)):
        bits = jdnn.binarize(array, axis=axis)
        np.testing.assert_array_equal(bits, reference.pack(array > 0, axis))
        np.testing.assert_array_equal(jdnn.unpack_bits(bits, channels, axis=axis), array > 0)


@both_routes
@pytest.mark.parametrize(("pad_value", "corner"), [(0, 132), (1, 297), (-1, -33)])
def test_pad_values(pad_value, corner, route):
    """Every unused bit is set as well."""
    x, weight = np.full((1, 3, 3, 5), 255, np.uint8), np.full((3, 3, 5, 1), 255, np.uint8)
    y = jdnn.binary_conv(
        x, weight, channels=33, padding=1, pad_value=pad_value, implementation=route
    )
    assert y.dtype == np.int32
    assert (y[0, 1, 1, 0], y[0, 0, 0, 0]) == (297, corner)


@both_routes
@pytest.mark.parametrize(("inputs", "groups"), [(11, 3), (16, 2), (1, 9), (1400, 1)])
def test_it_is_the_float_convolution_of_the_signs(inputs, groups, route):
    x = random_bytes(2, 11, 9, -(-inputs * groups // 8))
    weight = random_bytes(3, 2, -(-inputs // 8), 7 * groups)
    options = {"channels": inputs * groups, "groups": groups, "stride": (2, 1), "dilation": (1, 3)}
    options |= {"padding": [(2, 1), (0, 3)], "pad_value": groups % 3 - 1}
    y = jdnn.binary_conv(x, weight, implementation=route, **options)
    np.testing.assert_array_equal(y, reference.binary_conv(x, weight, **options))


# No x86 processor counts a vector's bits in SSE4.2, so these take the lookup tables.
TABLES = CPU_MACHINES["sse4.2"]


@cpu_only
@pytest.mark.parametrize(
    ("inputs", "outputs", "groups", "pad_value"),
    [(3, 24, 1, 0), (37, 70, 2, 1), (64, 129, 1, -1), (130, 300, 1, 0)],
)
def test_counts_from_tables(inputs, outputs, groups, pad_value):
    x = random_bytes(3, 11, 7, -(-inputs * groups // 8))
    weight = random_bytes(3, 2, -(-inputs // 8), outputs * groups)
    options = {"channels": inputs * groups, "groups": groups, "pad_value": pad_value, "padding": 1}
    expected = reference.binary_conv(x, weight, **options)
    for machine in (None, GuardedCpu(TABLES.target, threads=3)):
        y = jdnn.binary_conv(x, weight, implementation=machine, **options)
        np.testing.assert_array_equal(y, expected)


@cpu_only
@pytest.mark.parametrize("channels", [2**16 - 1, 2**16])
def test_no_count_overflows_when_every_bit_differs(channels):
    x, weight = np.zeros((1, 9, 2**13), np.uint8), np.full((1, 2**13, 32), 255, np.uint8)
    y = jdnn.binary_conv(x, weight, channels=channels, implementation=TABLES)
    np.testing.assert_array_equal(y, np.full((1, 9, 32), -channels))


def test_the_straight_through_gradient():
    x, threshold = jnp.array([[-1.5, -1, 0, 1, 1.5, np.nan, np.inf]]).T, jnp.zeros(1)
    y, pull_back = jax.vjp(jdnn.sign_ste, x, threshold)
    assert y.ravel().tolist() == [-1, -1, -1, 1, 1, -1, 1]
    of_x, of_threshold = pull_back(jnp.ones_like(y))
    assert (of_x.ravel().tolist(), of_threshold.tolist()) == ([0, 1, 1, 1, 0, 0, 0], [-3])
    assert jax.hessian(jdnn.sign_ste)(0.5) == 0


def test_a_network_trained_in_float_runs_packed_with_the_same_outputs():
    x = normal(32, 6, 6, 5)
    labels = np.sign(x[:, 2, 2, 0])
    start = [0.1 * normal(3, 3, 5, 19), normal(19), 0.1 * normal(6, 6, 19, 1)]

    def in_float(parameters):
        def convolve(x, weight, padding):
            layout = "NHWC", "HWIO", "NHWC"
            return jax.lax.conv_general_dilated(
                x, jdnn.sign_ste(weight), (1, 1), padding, None, None, layout
            )

        first, threshold, second = parameters
        hidden = convolve(jdnn.sign_ste(x), first, "SAME")
        return convolve(jdnn.sign_ste(hidden, threshold), second, "VALID").ravel()

    def loss(parameters):
        return jax.nn.softplus(-labels * in_float(parameters) / 10).mean()

    def update(_, parameters):
        return jax.tree.map(lambda p, g: p - 2 * g, parameters, jax.grad(loss)(parameters))

    first, threshold, second = trained = jax.lax.fori_loop(0, 60, update, start)
    assert loss(trained) < loss(start) / 4
    hidden = jdnn.binary_conv(
        jdnn.binarize(x), jdnn.binarize(first, axis=-2), channels=5, padding="SAME"
    )
    y = jdnn.binary_conv(
        jdnn.binarize(hidden, threshold), jdnn.binarize(second, axis=-2), channels=19
    )
    np.testing.assert_array_equal(y.ravel(), in_float(trained))
