"""binarize, unpack_bits and sign_ste."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import jdnn
from tests import reference
from tests.support import both_routes, normal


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


# Denormal numbers count as 0 on a CPU.
FLOATS = st.floats(width=32, allow_subnormal=False)


@pytest.mark.parametrize("channels", [0, 1, 8, 13, 35, 64])
@pytest.mark.parametrize("axis", [0, -1])
@given(data=st.data())
def test_unpacking_reverses_the_packing_of_any_floats(channels, axis, data):
    x = data.draw(hnp.arrays(np.float32, (channels, 3), elements=FLOATS))
    threshold = data.draw(hnp.arrays(np.float32, channels, elements=FLOATS))
    x, flags = (np.moveaxis(array, 0, axis) for array in (x, x > threshold[:, None]))
    bits = jdnn.binarize(x, threshold, axis=axis)
    np.testing.assert_array_equal(bits, reference.pack(flags, axis))
    np.testing.assert_array_equal(jdnn.unpack_bits(bits, channels, axis=axis), flags)


def test_the_straight_through_gradient():
    x, threshold = jnp.array([[-1.5, -1, 0, 1, 1.5, np.nan, np.inf]]).T, jnp.zeros(1)
    y, pull_back = jax.vjp(jdnn.sign_ste, x, threshold)
    assert y.ravel().tolist() == [-1, -1, -1, 1, 1, -1, 1]
    of_x, of_threshold = pull_back(jnp.ones_like(y))
    assert (of_x.ravel().tolist(), of_threshold.tolist()) == ([0, 1, 1, 1, 0, 0, 0], [-3])
    assert jax.hessian(jdnn.sign_ste)(0.5) == 0


def test_the_bit_functions_take_blocked_arrays():
    x = normal(1, 3, 11)
    blocked = jdnn.to_blocked(x, "nCw4c")
    np.testing.assert_array_equal(
        jdnn.from_blocked(jdnn.unpack_bits(jdnn.binarize(blocked), 11)), x > 0
    )
    chex.assert_trees_all_equal(jdnn.sign_ste(blocked), jdnn.to_blocked(np.sign(x), "nCw4c"))
