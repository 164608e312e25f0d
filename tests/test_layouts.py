"""Blocked layouts, and bias_add."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests.support import assert_close, normal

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


def test_the_bit_functions_take_blocked_arrays():
    x = normal(1, 3, 11)
    blocked = jdnn.to_blocked(x, "nCw4c")
    np.testing.assert_array_equal(
        jdnn.from_blocked(jdnn.unpack_bits(jdnn.binarize(blocked), 11)), x > 0
    )
    chex.assert_trees_all_equal(jdnn.sign_ste(blocked), jdnn.to_blocked(np.sign(x), "nCw4c"))


@pytest.mark.parametrize("tag", ["nCw4c", "nChw8c", "nCdhw16c"])
def test_bias_add(tag):
    x, bias = normal(2, *[3] * (tag.index("w") - 1), 5), normal(5)
    expected = x + bias
    assert_close(jdnn.bias_add(x, bias), expected)
    assert_close(
        jdnn.bias_add(np.moveaxis(x, -1, 1), bias, layout="channels_first"),
        np.moveaxis(expected, -1, 1),
    )
    blocked = jdnn.to_blocked(x, tag)
    assert_close(jdnn.bias_add(blocked, bias).data, jdnn.to_blocked(expected, tag).data)
    gradient = jax.grad(lambda bias: jdnn.bias_add(blocked, bias).data.sum())(bias)
    assert gradient.tolist() == [x.size / 5] * 5


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
@pytest.mark.parametrize("layout", ["channels_last", "channels_first", "blocked"])
def test_the_bias_gradient_over_ten_million_positions(layout, dtype):
    """A serial float32 sum of these would be off by several percent."""
    values = np.array([0.1, 0.7, 1.3]).astype(dtype)

    @jax.jit
    def gradient(cotangent):
        options = {} if layout == "blocked" else {"layout": layout}
        _, pull_back = jax.vjp(lambda bias: jdnn.bias_add(cotangent, bias, **options), jnp.zeros(3))
        return pull_back(cotangent)[0]

    cotangent = jnp.tile(values, (10, 1000, 1000, 1))
    if layout != "channels_last":
        cotangent = (
            jdnn.to_blocked(cotangent, "nChw4c")
            if layout == "blocked"
            else jnp.moveaxis(cotangent, -1, 1)
        )
    np.testing.assert_allclose(gradient(cotangent), 1e7 * values.astype(np.float64), rtol=1e-5)
