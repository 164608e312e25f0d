"""Holds a pool's values, indices and gradient to the float64 loops, element by element."""

import functools

import jax
import numpy as np

import jdnn
from tests import reference
from tests.support import assert_close, f64, normal


def awkward(*shape, dtype=np.float32):
    """Mostly negative and full of ties, with NaN, -inf and both zeros. One image is all -inf."""
    rng = np.random.default_rng(shape)
    values = [-3, -2, -1, -0.0, 0, 1, -np.inf, np.nan, np.inf]
    x = rng.choice(values, shape, p=[0.3, 0.3, 0.2, 0.03, 0.03, 0.02, 0.09, 0.02, 0.01])
    x[1:2] = -np.inf
    return x.astype(dtype)


def _in_layout(function, layout, route, options):
    """The function of channels-last arrays, through a call in this layout."""
    call = functools.partial(function, **options, layout=layout, implementation=route)
    if layout == "channels_last":
        return call
    last = functools.partial(jax.tree.map, lambda y: jax.numpy.moveaxis(y, 1, -1))
    return lambda x: last(call(jax.numpy.moveaxis(x, -1, 1)))


def check_max_pool(x, route=None, layout="channels_last", **options):
    expected, places = reference.max_pool(x, **options, return_indices=True)
    cotangent = np.round(4 * normal(*expected.shape)).astype(x.dtype)
    plain = _in_layout(jdnn.max_pool, layout, route, options)
    both = _in_layout(jdnn.max_pool, layout, route, options | {"return_indices": True})

    def step(x, cotangent):
        y, pull_back, indices = jax.vjp(both, x, has_aux=True)
        return plain(x), y, indices, *pull_back(cotangent)

    alone, y, indices, gradient = jax.jit(step)(x, cotangent)
    assert (alone.dtype, y.dtype, indices.dtype) == (x.dtype, x.dtype, np.int32)
    np.testing.assert_array_equal(f64(alone), expected, strict=True)
    np.testing.assert_array_equal(f64(y), expected)
    np.testing.assert_array_equal(indices, places)
    wanted = reference.max_pool_gradient(x, cotangent, **options)
    np.testing.assert_array_equal(gradient, wanted.astype(x.dtype), strict=True)


def check_avg_pool(x, route=None, layout="channels_last", **options):
    expected = reference.avg_pool(x, **options)
    cotangent = normal(*expected.shape, dtype=x.dtype)

    def step(x, cotangent):
        y, pull_back = jax.vjp(_in_layout(jdnn.avg_pool, layout, route, options), x)
        return y, *pull_back(cotangent)

    y, gradient = jax.jit(step)(x, cotangent)
    assert_close(y, expected, terms=reference.avg_pool(abs(x), **options))
    wanted, terms = (
        reference.avg_pool_gradient(x, c, **options) for c in (cotangent, abs(cotangent))
    )
    assert_close(gradient, wanted, terms=terms)
