"""`grid_sample` with one grid for every image."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jdnn
from tests import reference
from tests.shards import MODES, check_sharded
from tests.support import (
    all_routes,
    assert_close,
    assert_matches_reference,
    cpu_only,
    normal,
    step,
)

X, SMALL, LARGE = normal(4, 5, 6, 3), normal(1, 3, 4, 2), normal(1, 64, 64, 2)


def with_copies(x, grid):
    return jdnn.grid_sample(x, jnp.repeat(grid, len(x), axis=0))


def test_a_small_grid():
    assert_matches_reference(jdnn.grid_sample, reference.grid_sample, [X, SMALL], [0, 1])


@all_routes
def test_a_large_grid(route):
    functions = partial(jdnn.grid_sample, implementation=route), with_copies
    jax.tree.map(assert_close, *(step(function, [X, LARGE], [0, 1]) for function in functions))


def test_a_large_grid_with_a_fill():
    fill = normal(1, 1, 1, 3)
    expected = jdnn.grid_sample(X - fill, LARGE) + fill
    assert_close(jdnn.grid_sample(X, LARGE, fill=fill.ravel()), expected)


@cpu_only
def test_a_large_grid_is_not_copied():
    compiled = jax.jit(jdnn.grid_sample).lower(X, LARGE).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < LARGE.nbytes


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_vmap(axes):
    pairs = [(X, LARGE), (-X if axes[0] == 0 else X, -LARGE if axes[1] == 0 else LARGE)]
    given = [np.stack(a) if k == 0 else a[0] for *a, k in zip(*pairs, axes, strict=True)]
    expected = np.stack([jdnn.grid_sample(x, grid.repeat(4, axis=0)) for x, grid in pairs])
    assert_close(jax.vmap(jdnn.grid_sample, axes)(*given), expected)


@cpu_only
@pytest.mark.parametrize(
    ("grid", "mode"),
    [
        pytest.param(
            grid, mode, id=f"{name}-{mode}", marks=[pytest.mark.exhaustive] * (mode != "automatic")
        )
        for name, grid in {"small": SMALL, "large": LARGE}.items()
        for mode in MODES
    ],
)
def test_the_images_may_be_sharded(grid, mode):
    check_sharded(jdnn.grid_sample, [X, grid], [P("data"), P()], (0, 1), mode)


@pytest.mark.parametrize("grid", [SMALL, LARGE], ids=["small", "large"])
def test_any_batch_size(grid):
    assert jdnn.grid_sample(X[:0], grid).shape == (0, *grid.shape[1:3], 3)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 5, 6, 3"), X.dtype)
    exported = jax.export.export(jax.jit(partial(jdnn.grid_sample, implementation="xla")))(
        batch, grid
    )
    assert_close(exported.call(X, grid), with_copies(X, grid))


def test_other_batches_are_refused():
    with pytest.raises(ValueError, match=r"grid has shape .* batch 4 or 1"):
        jdnn.grid_sample(X, normal(2, 3, 4, 2))
