"""The post-ops and the final conversion compile unchanged inside a kernel, and agree with XLA."""

import inspect
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from jdnn.dtypes import convert
from jdnn.post_ops.chain import BINARY
from jdnn.post_ops.eltwise import ALGORITHMS
from tests.pallas.llvm.harness import HOST, check_rows, every_target
from tests.support import cpu_only

pytestmark = cpu_only
EDGES = [0.0, -0.0, 0.5, 1.5, -2.5, 127.5, 255.5, 1e5, 2**31, 5e9, -5e9, np.inf, -np.inf, np.nan]
X = np.float32([*EDGES, *np.linspace(-12, 12, 49)]).reshape(3, 21)
close = partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)


def check_against_xla(function, args, target, **options):
    expected = [np.asarray(result) for result in function(*map(jnp.asarray, args))]
    check_rows(function, args, expected, target, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_eltwise_function_with_default_and_traced_parameters(dtype, x64):
    def function(v, parameter):
        plain = [f for name, f in ALGORITHMS.items() if not name.endswith("_for_bwd")]
        counts = [len(inspect.signature(f).parameters) - 1 for f in plain]
        traced = [f(v, *[parameter] * n) for f, n in zip(plain, counts, strict=True) if n]
        return [*(f(v) for f in plain), *traced, ALGORITHMS["pow"](v, 2.0, -3)]

    parameters = np.broadcast_to(dtype([[2], [0.3], [-1]]), X.shape)
    check_against_xla(function, [X.astype(dtype), parameters], HOST, compare=close)


def test_every_binary_post_op():
    def function(a, b):
        operands = {name: (a, b, b) if name == "select" else (a, b) for name in BINARY}
        return [f(*operands[name]).astype(a.dtype) for name, f in BINARY.items()]

    check_against_xla(function, [X, X[::-1]], HOST, compare=close)


@every_target
def test_the_conversion_to_every_type(target):
    types = [np.dtype(t) for t in ("u1", "i1", "u2", "i2", "u4", "i4", "f2", jnp.bfloat16)]

    def function(v, whole):
        return [*(convert(v, t) for t in types), *(convert(whole, t) for t in types[:5])]

    check_against_xla(function, [X, np.int32(np.nan_to_num(X).clip(-1e9, 1e9))], target)
