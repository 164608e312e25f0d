import jax
import numpy as np
import pytest

import jdnn
from tests import reference
from tests.examples import random_bytes
from tests.support import both_routes, normal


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
