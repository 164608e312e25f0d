import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests.support import assert_close, normal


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


def test_blocks_are_added_to_where_they_lie_and_padding_lanes_are_ignored():
    x, bias = normal(2, 3, 3, 11), normal(11)
    data = jdnn.to_blocked(x, "nChw8c").data.at[:, -1, ..., 3:].set(np.nan)
    blocked = jdnn.Blocked(data, "nChw8c", (2, 11, 3, 3))
    assert_close(jdnn.bias_add(blocked, bias).data, jdnn.to_blocked(x + bias, "nChw8c").data)
    assert "2x11x3x3" not in jax.jit(jdnn.bias_add).lower(blocked, bias).as_text()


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
