import math

import jax
import numpy as np
import pytest

from jdnn import post_ops
from tests.post_ops.apply import apply
from tests.support import assert_close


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
