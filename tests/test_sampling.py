"""grid_sample and deform_attention."""

from functools import partial

import chex
import jax
import numpy as np
import pytest

import jdnn
from tests import reference
from tests.guarded import GuardedCpu
from tests.support import (
    HOST,
    all_routes,
    assert_close,
    assert_matches_reference,
    both_routes,
    cpu_only,
    moving,
    normal,
    step,
)

ROW = np.float32([10, 20, 40]).reshape(1, 1, 3, 1)
MODES = ["zeros", "border", "reflection"]


def along_row(positions, x=ROW, **options):
    """With aligned corners, position p of three pixels is the grid value p - 1."""
    values = jax.numpy.asarray(positions, np.float32) - 1
    grid = jax.numpy.stack([values, 0 * jax.numpy.ones_like(values)], -1)[None, None]
    return jdnn.grid_sample(x, grid, align_corners=True, **options).ravel()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("rank", "method", "aligned"),
    [(2, "cubic", False), (2, "cubic", True), (2, "nearest", True), (3, "linear", False)],
)
def test_values_and_gradients(rank, method, aligned, mode):
    options = {"method": method, "padding_mode": mode, "align_corners": aligned}
    arrays = [normal(2, *(4, 5, 1)[:rank], 3), 1.5 * normal(2, *(3, 2, 2)[:rank], rank)]
    functions = (partial(module.grid_sample, **options) for module in (jdnn, reference))
    assert_matches_reference(*functions, arrays, range(2))


def test_nearest_rounds_halves_to_even():
    assert along_row([0.5, 1.5, 2.5, -0.5], method="nearest").tolist() == [10, 40, 40, 10]


def test_border_has_no_slope_on_its_edges():
    slopes = jax.grad(lambda p: along_row(p, padding_mode="border").sum())(
        np.float32([-1, 0, 1, 2, 3])
    )
    assert slopes.tolist() == [0, 0, 20, 0, 0]


@all_routes
@pytest.mark.parametrize("method", ["nearest", "cubic"])
def test_hostile_grids(method, route):
    hostile = [np.nan, np.inf, -np.inf, 1e30, 1]
    run = partial(along_row, hostile, method=method, implementation=route)
    np.testing.assert_array_equal(
        run(ROW * np.float32([[np.nan], [1], [np.inf]])[None, None]), [np.nan, 0, 0, 0, 20]
    )
    assert_close(run(padding_mode="border"), [np.nan, 40, 10, 40, 20])
    assert_close(run(padding_mode="reflection")[:3], [np.nan, 0, 0])


@all_routes
def test_attention_keeps_levels_and_heads_apart(route):
    """Just below the first level is outside it, not the second level; a NaN stays in its head."""
    value = np.ones((1, 8, 2, 1), np.float32)
    value[:, 4:] = np.nan
    locations = np.zeros((1, 1, 2, 2, 1, 2), np.float32) + np.float32([[[0.5, 1.0]], [[9, 9]]])
    locations[0, 0, 1, 0, 0, 0] = np.nan
    call = partial(jdnn.deform_attention, value, np.array([[2, 2], [2, 2]]), implementation=route)
    y, _, (of_locations, _) = step(
        call, [locations, np.ones((1, 1, 2, 2, 1), np.float32)], range(2)
    )
    np.testing.assert_array_equal(y.ravel(), [0.5, np.nan])
    assert np.isfinite(of_locations).all()


def attention_on(module, **options):
    def call(value, locations, weights):
        return module.deform_attention(
            value, [(5, 4), (2, 3), (1, 2)], locations, weights, **options
        )

    return call


# Several tiles of samples, which end inside a query and inside a vector.
ATTENTION = [normal(1, 28, 6, 3), 0.5 + 0.4 * normal(1, 11, 6, 3, 3, 2), normal(1, 11, 6, 3, 3)]


@both_routes
@pytest.mark.parametrize("wrt", [(0,), (1,), (2,), (1, 2), (0, 1)])
def test_any_subset_of_attention_gradients(wrt, route):
    call = attention_on(jdnn, implementation=route)
    assert_matches_reference(call, attention_on(reference), ATTENTION, wrt)


@cpu_only
@pytest.mark.parametrize(
    ("threads", "wrt"), [(1, (0, 1, 2)), (4, (0, 1, 2)), (20, (0, 1, 2)), (20, (1, 2))]
)
def test_attention_has_the_same_bits_in_any_blocks_of_heads_and_bands(threads, wrt):
    machines = None, GuardedCpu(HOST, threads)
    results = (step(attention_on(jdnn, implementation=m), ATTENTION, wrt) for m in machines)
    chex.assert_trees_all_equal(*results)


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
def test_linear_transpose_gives_the_gradient(route):
    call = moving(attention_on(jdnn, implementation=route), ATTENTION, [0])
    _, cotangent, gradients = step(call, ATTENTION[:1], [0])
    assert_close(jax.linear_transpose(call, ATTENTION[0])(cotangent)[0], gradients[0])


@cpu_only
def test_attention_never_stores_the_samples():
    shapes = [(1, 500, 8, 128), (1, 2000, 8, 2, 4, 2), (1, 2000, 8, 2, 4)]

    def loss(value, locations, weights):
        return jdnn.deform_attention(value, [(20, 20), (10, 10)], locations, weights).sum()

    likes = (jax.ShapeDtypeStruct(shape, "f") for shape in shapes)
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(*likes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * np.prod(shapes[2]) * 128 / 2
    # Nor its taps, which would take 32 bytes a sample.
    forward = jax.jit(attention_on(jdnn)).lower(*ATTENTION).compile()
    assert forward.memory_analysis().temp_size_in_bytes < ATTENTION[2].size
