"""Sums of integers are exact, whatever the precision allows for floats."""

import re
from functools import partial

import jax
import numpy as np
import pytest

import jdnn
from jdnn.primitive.form import Accelerator
from tests import reference

every_route = pytest.mark.parametrize(
    "route", [None, "xla", Accelerator()], ids=["default", "xla", "accelerator"]
)


@every_route
def test_the_largest_uint8_by_int8(route):
    x, weight = np.full((1, 32, 32, 128), 255, np.uint8), np.full((3, 3, 128, 64), 51, np.int8)
    y = jdnn.conv(x, weight, padding=1, dtype="int32", implementation=route)
    np.testing.assert_array_equal(y[:, 1:-1, 1:-1], 14981760)


@every_route
@pytest.mark.parametrize(
    ("name", "taps", "weight_type"), [("conv_transpose", 4, np.int8), ("conv", 6, np.float32)]
)
@pytest.mark.slow
def test_layers_of_stride_2(name, taps, weight_type, route):
    rng, options = np.random.default_rng(0), {"stride": 2, "padding": 1}
    x = rng.integers(0, 256, (2, 24, 24, 64), np.uint8)
    weight = rng.integers(-20, 21, (taps, taps, 64, 64)).astype(weight_type)
    y = getattr(jdnn, name)(x, weight, precision="bfloat16", implementation=route, **options)
    np.testing.assert_array_equal(y, getattr(reference, name)(x, weight, **options))


def deform_conv(x, weight, **options):
    return jdnn.deform_conv(x, np.zeros((1, 2, 2, 18), np.float32), weight, **options)


@pytest.mark.parametrize("function", [jdnn.conv, jdnn.conv_transpose, deform_conv])
@pytest.mark.parametrize("types", [("int16", "int8"), ("int16", "bfloat16"), ("float32", "int16")])
def test_no_accelerator_may_round_integers_or_transform_their_products(function, types):
    """A CPU ignores these precisions, so this reads the program."""
    arrays = map(jax.ShapeDtypeStruct, [(1, 4, 4, 8), (3, 3, 8, 8)], types)
    call = jax.jit(partial(function, precision="tensorfloat32", implementation=Accelerator()))
    text = call.lower(*arrays).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert products
    assert all(product.count("HIGHEST") == 2 and "bf16" not in product for product in products)
    assert types[1] != "int8" or "stablehlo.convolution" not in text
