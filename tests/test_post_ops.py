import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn import post_ops
from tests.support import assert_close, normal


def apply(values, steps, dtype=None):
    """Resampling to the same size changes nothing, and leaves the chain."""
    x = jnp.asarray(values, np.float32).reshape(1, -1, 1)
    return jdnn.resample(x, scale=1, post_ops=steps, dtype=dtype, implementation="xla").ravel()


def logistic(v):
    return 1 / (1 + np.exp(-v))


# The formula, and the parameters that make it the ordinary function.
ELTWISE = {
    "relu": (lambda v, a: np.where(v > 0, v, a * v), [0]),
    "elu": (lambda v, a: np.where(v > 0, v, a * np.expm1(v)), [1]),
    "linear": (lambda v, a, b: a * v + b, [1, 0]),
    "clip": (np.clip, [-np.inf, np.inf]),
    "clip_v2": (np.clip, [-np.inf, np.inf]),
    "pow": (lambda v, a, b: a * v**b, [1, 1]),
    "swish": (lambda v, a: v * logistic(a * v), [1]),
    "soft_relu": (lambda v, a: np.log1p(np.exp(a * v)) / a, [1]),
    "hardsigmoid": (lambda v, a, b: np.clip(a * v + b, 0, 1), [1 / 6, 0.5]),
    "hardswish": (lambda v, a, b: v * np.clip(a * v + b, 0, 1), [1 / 6, 0.5]),
    "mish": (lambda v: v * np.tanh(np.log1p(np.exp(v))), []),
    "gelu_erf": (lambda v: v / 2 * (1 + np.vectorize(math.erf)(v / 2**0.5)), []),
    "gelu_tanh": (lambda v: v / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (v + 0.044715 * v**3))), []),
    "logistic": (logistic, []),
    **{name: (getattr(np, name), []) for name in "round tanh exp log sqrt square abs".split()},
}


@pytest.mark.parametrize("name", ELTWISE)
def test_eltwise(name):
    formula, ordinary = ELTWISE[name]
    v = np.array([-7, -2.5, -1, -0.5, 0, 0.25, 0.5, 1.5, 3, 8, np.nan])
    chosen = [0.3, 2][: len(ordinary)]
    with np.errstate(all="ignore"):
        assert_close(apply(v, [post_ops.eltwise(name)]), formula(v, *ordinary))
        if chosen:
            assert_close(apply(v, [post_ops.eltwise(name, *chosen)]), formula(v, *chosen))


@pytest.mark.parametrize(
    ("step", "at", "slopes"),
    [
        (post_ops.eltwise("relu_use_dst_for_bwd", 0.25, 0), [-1, 0, 1], [0.25, 0.25, 1]),
        (post_ops.eltwise("abs"), [-1, 0, 1], [-1, 0, 1]),
        (post_ops.eltwise("clip", 0, 1), [0, 0.5, 1], [0, 1, 1]),
        (post_ops.eltwise("clip_v2", 0, 1), [0, 0.5, 1], [0, 1, 0]),
        (post_ops.eltwise("elu"), [-200, 0, 200], [0, 1, 1]),
        (post_ops.eltwise("pow", 1, 2), [-3, 0, 3], [-6, 0, 6]),
        (post_ops.prelu(0.25), [-1, 0, 1], [0.25, 1, 1]),
    ],
)
def test_slopes_at_kinks(step, at, slopes):
    assert_close(jax.grad(lambda v: apply(v, [step]).sum())(np.float32(at)), slopes)


def test_relu_of_infinities():
    assert apply([-np.inf, np.inf], [post_ops.eltwise("relu", 0.0)]).tolist() == [0, np.inf]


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
def test_integers_are_rounded_to_even_and_saturated(dtype):
    v = np.array(
        [0.5, 1.5, 2.5, -1.5, 300, -300, 2**31, 2**31 - 128, 2.0**32, np.inf, -np.inf, np.nan]
    )
    limits = np.iinfo(dtype)
    expected = np.nan_to_num(v.round()).clip(limits.min, limits.max).astype(dtype)
    np.testing.assert_array_equal(apply(v, [], dtype), expected)
    labels = np.int32([[[-(2**31), 2**31 - 1, 5]]])
    y = jdnn.resample(labels, 1, method="nearest", dtype=dtype)
    np.testing.assert_array_equal(y, labels.astype(np.int64).clip(limits.min, limits.max))
