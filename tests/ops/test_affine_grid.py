import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jdnn import affine_grid
from tests import reference
from tests.shards import make_mesh
from tests.support import assert_close, assert_matches_reference, cpu_only, normal

THETA = normal(4, 2, 3)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("size", [(5, 4), (2, 1, 3)])
def test_values_and_gradients(size, aligned):
    functions = affine_grid, reference.affine_grid
    functions = (partial(f, size=size, align_corners=aligned) for f in functions)
    assert_matches_reference(*functions, [normal(2, len(size), len(size) + 1)], [0])


def test_aligned_corners_are_exact():
    grid = affine_grid(np.eye(2, 3)[None], (42, 48), align_corners=True)
    assert (grid[0, 0, 0].tolist(), grid[0, -1, -1].tolist()) == ([-1, -1], [1, 1])


def test_nothing_is_left_to_a_gpu_to_approximate():
    step = jax.jit(jax.value_and_grad(lambda theta: (affine_grid(theta, (5, 7)) ** 2).sum()))
    text = step.trace(THETA).lower(lowering_platforms=("cuda",)).as_text()
    assert "multiply" in text and not re.search("dot_general|divide|convolution", text)


@pytest.mark.parametrize("dtype", ["int32", jnp.bfloat16, "float32", "float64"])
def test_the_grid_is_at_least_float32(dtype, x64):
    theta = (3 * THETA).astype(dtype)
    grid = affine_grid(theta, np.array([3, 300]))
    assert grid.dtype == ("float64" if dtype == "float64" else "float32")
    assert_close(grid, reference.affine_grid(theta, (3, 300)))


def test_one_size_and_any_batch():
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2, 3"), THETA.dtype)
    exported = jax.export.export(jax.jit(partial(affine_grid, size=5)))(batch)
    assert_close(exported.call(THETA), reference.affine_grid(THETA, (5, 5)))
    assert affine_grid(THETA[:0], 5).shape == (0, 5, 5, 2)


@cpu_only
@pytest.mark.parametrize("mode", ["automatic", "explicit"])
def test_the_grid_is_sharded_as_theta(mode):
    sharding = NamedSharding(make_mesh(mode), P("data"))
    grid = affine_grid(jax.device_put(THETA, sharding), (3, 5))
    assert grid.sharding.is_equivalent_to(sharding, 4)
    assert_close(grid, reference.affine_grid(THETA, (3, 5)))


@pytest.mark.parametrize(
    ("theta", "size", "message"),
    [
        (THETA, (4, 3, 5, 5), "size .* must leave out the batch and the channels"),
        (THETA, (5, 5, 5), "size .* each of 2 axes"),
        (THETA, (5, 0), "size .* at least 1"),
        (THETA, (5, 2**22 + 1), "longest axis in size"),
        (THETA[0], (5, 5), "theta seems to lack its batch axis"),
        (normal(1, 3, 3), (5, 5), r"theta has shape .* \[N, 2, 3\]"),
    ],
)
def test_errors(theta, size, message):
    with pytest.raises(ValueError, match=message):
        affine_grid(theta, size)
