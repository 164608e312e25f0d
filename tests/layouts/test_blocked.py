import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jdnn
from tests.support import normal

# Each tag's element offset as oneDNN defines it, for the logical shape given.
OFFSETS = {
    "nCw4c": ((2, 6, 3), lambda n, c, w: ((n * 2 + c // 4) * 3 + w) * 4 + c % 4),
    "nChw8c": ((2, 11, 3, 2), lambda n, c, h, w: (((n * 2 + c // 8) * 3 + h) * 2 + w) * 8 + c % 8),
    "nCdhw16c": (
        (1, 17, 2, 3, 2),
        lambda n, c, d, h, w: ((((n * 2 + c // 16) * 2 + d) * 3 + h) * 2 + w) * 16 + c % 16,
    ),
    "nhwc": ((2, 3, 2, 4), lambda n, c, h, w: ((n * 2 + h) * 4 + w) * 3 + c),
    "OIhw8i8o": (
        (9, 17, 2, 3),
        lambda o, i, h, w: (((o // 8 * 3 + i // 8) * 2 + h) * 3 + w) * 64 + i % 8 * 8 + o % 8,
    ),
    "IOhw16o16i": (
        (17, 33, 1, 2),
        lambda o, i, h, w: ((i // 16 * 2 + o // 16 + h) * 2 + w) * 256 + o % 16 * 16 + i % 16,
    ),
    "Ohwi8o": ((9, 3, 2, 2), lambda o, i, h, w: (((o // 8 * 2 + h) * 2 + w) * 3 + i) * 8 + o % 8),
    "gOIhw16i16o": (
        (2, 17, 3, 1, 2),
        lambda g, o, i, h, w: ((g * 2 + o // 16 + h) * 2 + w) * 256 + i * 16 + o % 16,
    ),
    "Goihw8g": ((9, 1, 2, 2, 1), lambda g, o, i, h, w: ((g // 8 * 2 + i) * 2 + h) * 8 + g % 8),
    "OIhw4i16o4i": (
        (17, 19, 1, 2),
        lambda o, i, h, w: (
            ((o // 16 * 2 + i // 16) * 2 + w) * 256 + i % 16 // 4 * 64 + o % 16 * 4 + i % 4
        ),
    ),
    "OIw8i16o2i": (
        (3, 19, 2),
        lambda o, i, w: (i // 16 * 2 + w) * 256 + i % 16 // 2 * 32 + o * 2 + i % 2,
    ),
}


@pytest.mark.parametrize("tag", OFFSETS)
def test_buffers_follow_the_offset_formula(tag):
    shape, offset = OFFSETS[tag]
    x = normal(*shape)
    blocked = jdnn.to_blocked(x, tag, layout="channels_first")
    buffer = np.zeros(blocked.data.size, np.float32)
    buffer[offset(*np.indices(shape))] = x
    np.testing.assert_array_equal(blocked.data.ravel(), buffer)

    wrapped = jdnn.Blocked(np.where(buffer == 0, np.nan, buffer), tag, shape)
    assert (wrapped.shape, wrapped.dtype) == (shape, np.float32)
    np.testing.assert_array_equal(jdnn.from_blocked(wrapped, layout="channels_first"), x)
    lead = int("g" in tag.lower())
    last = np.moveaxis(x, 1, -1) if tag[0] == "n" else np.moveaxis(x, (lead, lead + 1), (-1, -2))
    np.testing.assert_array_equal(jdnn.from_blocked(wrapped), last)
    np.testing.assert_array_equal(jdnn.to_blocked(last, tag).data, blocked.data)


def test_the_stored_format():
    """Users keep the data, the tag and the shape. They must mean the same in every release."""
    stored = b"\x01\x02\x03\x04\x06\x07\x08\x09\x05\x00\x00\x00\x0a\x00\x00\x00"
    x = np.arange(1, 11, dtype=np.uint8).reshape(1, 2, 5)
    blocked = jdnn.to_blocked(x, "nCw4c")
    assert (np.asarray(blocked.data).tobytes(), blocked.shape, blocked.channels) == (
        stored,
        (1, 5, 2),
        5,
    )
    reopened = jdnn.Blocked(np.frombuffer(stored, np.uint8), "nCw4c", [1, 5, 2])
    np.testing.assert_array_equal(jdnn.from_blocked(reopened), x)


def test_it_passes_through_jit_vmap_and_grad():
    x = normal(3, 2, 4, 4, 5)
    stack = jax.jit(jax.vmap(lambda x: jdnn.to_blocked(x, "nChw4c")))(x)
    assert (stack.data.shape, stack.channels) == ((3, 2, 2, 4, 4, 4), 5)
    np.testing.assert_array_equal(jax.vmap(jdnn.from_blocked)(stack), x)

    dirty = jax.tree.map(lambda data: data[0].at[:, 1, ..., 1:].set(np.nan), stack)
    gradient = jax.grad(lambda blocked: jdnn.resample(blocked, 4).data.sum())(dirty)
    chex.assert_trees_all_equal(gradient, jdnn.to_blocked(np.ones_like(x[0]), "nChw4c"))


def test_padding_lanes_stay_zero_after_post_ops():
    x = jdnn.to_blocked(np.zeros((1, 2, 3), np.float32), "nCw8c")
    steps = [jdnn.post_ops.eltwise("linear", 1, 5), jdnn.post_ops.sum(x)]
    assert jdnn.resample(x, 2, post_ops=steps).data[0, 0, 0].tolist() == [5, 5, 5, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("tag", "shape"),
    [("nChw4c", (2, 5, 5, 1)), ("nCw8c", (2, 9, 3)), ("nChw16c", (2, 17, 1, 3))],
)
def test_a_lone_channel_in_the_second_block_stays_in_its_place(optimised, tag, shape):
    def function(x):
        blocked = jdnn.to_blocked(x, tag, layout="channels_first")
        steps = [jdnn.post_ops.eltwise("linear", 2, 1)]
        y = jdnn.resample(blocked, shape[2:], post_ops=steps, implementation="xla")
        return jdnn.from_blocked(y, layout="channels_first")

    x = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    np.testing.assert_array_equal(jax.jit(function)(x), 2 * x + 1)
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda v: jnp.vdot(function(v), x)))(x), 2 * x)


def test_blocked_arrays_take_a_symbolic_batch():
    def function(x):
        return jdnn.from_blocked(jdnn.bias_add(jdnn.to_blocked(x, "nCw8c"), np.ones(3)))

    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2, 3"), np.float32)
    assert jax.export.export(jax.jit(function))(like).call(np.ones((5, 2, 3), "f")).sum() == 60


@given(tag=st.sampled_from(list(OFFSETS)), data=st.data())
def test_any_sizes_are_padded_with_zeros_and_come_back(tag, data):
    shape = data.draw(st.tuples(*(st.integers(1, 2 * size) for size in OFFSETS[tag][0])))
    x = np.arange(1, math.prod(shape) + 1, dtype=np.int32).reshape(shape)
    blocked = jdnn.to_blocked(x, tag, layout="channels_first")
    assert np.count_nonzero(np.asarray(blocked.data)) == x.size
    reopened = jdnn.Blocked(np.ravel(blocked.data), tag, shape)
    np.testing.assert_array_equal(jdnn.from_blocked(reopened, layout="channels_first"), x)
