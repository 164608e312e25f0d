"""Files that a released jdnn wrote open whole, and mean what they meant."""

import operator
import pathlib
import pickle

import chex
import jax
import numpy as np
import pytest

import jdnn
from tests import reference
from tests.post_ops.apply import apply
from tests.post_ops.test_eltwise import ELTWISE
from tests.released import write
from tests.released.write import PER_CHANNEL, WEIGHT, X
from tests.support import assert_close, both_routes

FILES = pathlib.Path(__file__).parent / "files"


def unpickled(name):
    return pickle.loads((FILES / f"{name}.pickle").read_bytes())


@both_routes
def test_packed_bits(route):
    x = np.fromfile(FILES / "x.bits", np.uint8).reshape(2, 3, 2, 2)
    weight = np.fromfile(FILES / "weight.bits", np.uint8).reshape(2, 2, 2, 5)
    np.testing.assert_array_equal(jdnn.unpack_bits(x, 11), X > 0)
    np.testing.assert_array_equal(jdnn.unpack_bits(weight, 11, axis=-2), WEIGHT > 0)
    np.testing.assert_array_equal(jdnn.binarize(X, implementation=route), x)
    np.testing.assert_array_equal(
        jdnn.binary_conv(x, weight, channels=11, implementation=route),
        reference.convolve(np.where(X > 0, 1, -1), np.where(WEIGHT > 0, 1, -1)),
    )


@pytest.mark.parametrize(
    ("name", "plain", "tag", "shape", "channels"),
    [("x", X, "nChw8c", (2, 11, 3, 2), 11), ("weight", WEIGHT, "OIhw4i4o", (5, 11, 2, 2), 5)],
    ids=["activations", "weights"],
)
def test_a_blocked_array_and_its_raw_buffer(name, plain, tag, shape, channels):
    stored = unpickled("blocked")[name]
    assert type(stored) is jdnn.Blocked
    assert (stored.tag, stored.shape, stored.channels) == (tag, shape, channels)
    assert stored.dtype == np.float32
    np.testing.assert_array_equal(jdnn.from_blocked(stored), plain)
    wrapped = jdnn.Blocked(np.fromfile(FILES / f"{name}.{tag}", "<f4"), tag, shape)
    chex.assert_trees_all_equal(stored, wrapped, jdnn.to_blocked(plain, tag))


def test_operators_take_the_stored_blocked_arrays():
    stored, offset = unpickled("blocked"), np.zeros((2, 2, 1, 8), np.float32)
    y = jdnn.deform_conv(stored["x"], np.moveaxis(offset, -1, 1), stored["weight"])
    assert_close(jdnn.from_blocked(y), reference.convolve(X, WEIGHT))


@both_routes
def test_a_chain_of_post_ops(route):
    stored = unpickled("chain")
    chex.assert_trees_all_equal(stored, write.chain())
    v = X * PER_CHANNEL + 0.5 * (X - 1)
    v = np.where(X[:, :, :1, :1] < 1, np.where(v >= 0, v, v * PER_CHANNEL / 4), -3)
    run = jax.jit(lambda steps: jdnn.resample(X, scale=1, post_ops=steps, implementation=route))
    np.testing.assert_array_equal(run(stored), 2 * v + 0.25)


def test_each_named_post_op(subtests):
    formulas = {"div": operator.truediv, "min": np.minimum, "max": np.maximum}
    stored, v = unpickled("steps"), np.array([-4, -0.75, 0.25, 0.5, 2.5])
    assert list(stored) == write.ELTWISE + write.BINARY
    results = jax.jit(lambda steps: {name: apply(v, [steps[name]]) for name in steps})(stored)
    for name, got in results.items():
        with subtests.test(name), np.errstate(invalid="ignore"):
            if name in write.BINARY:
                assert_close(got, (formulas.get(name) or getattr(operator, name))(v, 0.5))
            else:
                formula, defaults = ELTWISE[name]
                assert_close(got, formula(v, *defaults))
