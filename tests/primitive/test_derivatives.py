"""The primitive's differentiation rules, on cases with known answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests import reference
from tests.examples import ATTENTION, attention_on
from tests.support import (
    all_routes,
    assert_close,
    assert_matches_reference,
    both_routes,
    moving,
    normal,
    step,
)


@all_routes
@pytest.mark.slow
def test_hessian_of_a_box(route):
    """At one sample of x = row·column, the mixed derivative is 1 and the others are 0."""
    x = np.multiply.outer(np.arange(6.0), np.arange(6.0)).reshape(1, 6, 6, 1).astype(np.float32)

    def value(centre):
        box = jnp.concatenate([jnp.zeros(1), centre - 1, centre + 1])[None]
        return jdnn.roi_align(x, box, 1, sampling_ratio=1, implementation=route).sum()

    assert_close(jax.hessian(value)(jnp.array([2.3, 3.4])), [[0, 1], [1, 0]])


@both_routes
def test_the_mixed_third_derivative(route):
    """A trilinear sample of x = depth·row·column has one, and it is 1."""
    x = np.indices((3, 3, 3)).prod(0).reshape(1, 3, 3, 3, 1).astype(np.float32)

    def value(point):
        grid = point.reshape(1, 1, 1, 1, 3)
        return jdnn.grid_sample(x, grid, align_corners=True, implementation=route).sum()

    third = jax.jit(jax.jacrev(jax.hessian(value)))(np.float32([0.25, -0.5, 0.75]))
    i, j, k = np.indices((3, 3, 3))
    assert_close(third, (i != j) & (j != k) & (i != k))


@both_routes
@pytest.mark.parametrize("wrt", [(0,), (1,), (2,), (1, 2), (0, 1)])
def test_any_subset_of_attention_gradients(wrt, route):
    call = attention_on(jdnn, implementation=route)
    assert_matches_reference(call, attention_on(reference), ATTENTION, wrt)


@both_routes
def test_linear_transpose_gives_the_gradient(route):
    call = moving(attention_on(jdnn, implementation=route), ATTENTION, [0])
    _, cotangent, gradients = step(call, ATTENTION[:1], [0])
    assert_close(jax.linear_transpose(call, ATTENTION[0])(cotangent)[0], gradients[0])


def test_a_call_with_several_results_transposes_back():
    """The transpose of the pull-back is the push-forward."""
    call = attention_on(jdnn, implementation="xla")
    tangents = tuple(normal(*array.shape, seed=3) for array in ATTENTION)

    @jax.jit
    def both():
        y, pull_back = jax.vjp(call, *ATTENTION)
        (twice,) = jax.linear_transpose(pull_back, y)(tangents)
        return twice, jax.jvp(call, tuple(ATTENTION), tangents)[1]

    assert_close(*both())
