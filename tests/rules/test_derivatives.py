"""Derivatives nest with each other and with JAX's other transformations."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.examples import BOXES, over_examples, over_routes
from tests.support import assert_close, moving, normal


@over_routes(lambda name, example: example.wrt, routes=("cpu",))
@pytest.mark.slow
def test_derivatives_to_second_order(example, route, x64):
    check_second_order(example, route)


@pytest.mark.slow
@over_routes(lambda name, example: example.wrt, routes=("xla",), variants=False)
def test_the_xla_route_to_second_order(example, route, x64):
    check_second_order(example, route)


@pytest.mark.slow
@over_routes(lambda name, example: example.wrt, routes=("gpu",), variants=False)
def test_the_gpu_kernels_to_second_order(example, route, x64):
    check_second_order(example, route)


def check_second_order(example, route):
    """Forward and reverse over reverse, against differences of the first derivatives."""
    arrays = [a.astype(np.float64) if a.dtype.kind == "f" else a for a in example.arrays]
    at = tuple(arrays[k] for k in example.wrt)
    along = [normal(*a.shape, seed=3, dtype=np.float64) for a in at]
    if BOXES in example.kinds and len(along) > 1:
        along[1][:, 0] = 0

    function = moving(example.on(route), arrays, example.wrt)

    def loss(values):
        return jnp.sin(function(*values)).sum()

    def slope(values):
        return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, jax.grad(loss)(values), tuple(along))))

    @jax.jit
    def derivatives(values):
        gradient, forward = jax.jvp(jax.grad(loss), (values,), (tuple(along),))
        directional = jax.jvp(loss, (values,), (tuple(along),))[1]
        return gradient, forward, jax.value_and_grad(slope)(values), directional, function(*values)

    _, forward, (first, reverse), directional, y = derivatives(at)
    up, down = (
        derivatives(tuple(a + h * d for a, d in zip(at, along, strict=True)))[0]
        for h in (1e-7, -1e-7)
    )
    assert_close(y, example.reference(*arrays), np.float64)
    assert_close(directional, first)
    for f, r, u, d in zip(forward, reverse, up, down, strict=True):
        assert_close(f, r)
        assert_close(f, (np.asarray(u) - np.asarray(d)) / 2e-7, np.float32)


@over_examples(lambda name, example: example.wrt and not example.variant)
@pytest.mark.slow
def test_per_example_gradients_through_scan_and_checkpoint(example):
    def loss(x, *others):
        call = jax.checkpoint(lambda scale: jnp.sin(example.call(scale * x, *others)).sum())
        return jax.lax.scan(lambda total, s: (total + call(s), None), 0.0, jnp.ones(2))[0]

    x, *others = example.arrays
    stack = np.stack([x, x[::-1]])
    got = jax.jit(jax.vmap(lambda x: jax.grad(loss, example.wrt)(x, *others)))(stack)
    plain = jax.jit(jax.grad(lambda *arrays: 2 * jnp.sin(example.call(*arrays)).sum(), example.wrt))
    for n, k in itertools.product(range(2), range(len(example.wrt))):
        assert_close(got[k][n], plain(stack[n], *others)[k])
