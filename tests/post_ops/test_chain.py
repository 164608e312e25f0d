import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import jdnn
from jdnn import post_ops
from tests.post_ops.apply import apply
from tests.support import assert_close, normal


def test_binary():
    names = {"div": operator.truediv, "min": np.minimum, "max": np.maximum}
    names |= {name: getattr(operator, name) for name in "add sub mul ge gt le lt eq ne".split()}
    v = np.array([1.0, 2, 4])
    for name, function in names.items():
        assert_close(apply(v, [post_ops.binary(name, 2)]), function(v, 2))
    assert apply(v, [post_ops.binary("select", 9, where=[[[1], [0], [-1]]])]).tolist() == [1, 9, 4]


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
def test_a_chain_runs_in_order_and_broadcasts(layout):
    x, old, rows, slope = (
        normal(2, 3, 3, 3),
        normal(2, 3, 3, 3, seed=1),
        normal(2, 3, 1, 1),
        normal(3),
    )
    v = x * rows + 0.5 * (old - 2)
    expected = np.where(v >= 0, v, slope * v) + old

    def place(array):
        return array if layout == "channels_last" else np.moveaxis(array, -1, 1)

    steps = [post_ops.binary("mul", place(rows)), post_ops.sum(place(old), scale=0.5, zero_point=2)]
    steps += [post_ops.prelu(slope), post_ops.sum(place(old))]
    assert_close(jdnn.resample(place(x), 3, post_ops=steps, layout=layout), place(expected))


def test_operands_are_traced_and_have_gradients():
    def total(alpha, other):
        return apply(
            [-2, 3], [post_ops.eltwise("relu", alpha), post_ops.binary("mul", other)]
        ).sum()

    assert jax.grad(total, (0, 1))(0.5, 4.0) == (-8, 2)
    total(0.25, 3.0)
    with jax.no_tracing():
        again = total(0.75, 2.0)
    assert again == 3


def test_the_chain_is_converted_once():
    """In bfloat16, 1 + 2**-9 would round back to 1."""
    steps = [post_ops.binary("add", 2.0**-9), post_ops.binary("sub", 1.0)]
    assert (
        jdnn.resample(jnp.ones((1, 1, 1), jnp.bfloat16), 2, post_ops=steps).ravel().tolist()
        == [2.0**-9] * 2
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32])
@example([0.5, 1.5, 2.5, -1.5, 300, -300, 2**31, 2**31 - 128, 2**32, np.inf, -np.inf, np.nan])
@given(st.lists(st.floats(width=32) | st.floats(-300, 300, width=16), min_size=12, max_size=12))
def test_integers_are_rounded_to_even_and_saturated(dtype, values):
    limits = np.iinfo(dtype)
    expected = np.nan_to_num(np.round(values)).clip(limits.min, limits.max).astype(dtype)
    np.testing.assert_array_equal(apply(values, [], dtype), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32])
@example(np.int32([[[-(2**31), 2**31 - 1, 5]]]))
@given(hnp.arrays(np.int32, (1, 1, 3)))
def test_copied_integers_are_saturated(dtype, labels):
    limits = np.iinfo(dtype)
    y = jdnn.resample(labels, (1,), method="nearest", dtype=dtype)
    np.testing.assert_array_equal(y, labels.astype(np.int64).clip(limits.min, limits.max))
