import itertools
from functools import partial

import jax
import numpy as np
import pytest

import jdnn
from tests import reference
from tests.support import all_routes, assert_close, assert_matches_reference, normal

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


@pytest.mark.parametrize(
    ("method", "mode"),
    [
        pytest.param(*case, marks=[pytest.mark.exhaustive] * (case != ("linear", "reflection")))
        for case in itertools.product(["nearest", "linear", "cubic"], MODES)
    ],
)
@pytest.mark.slow
def test_export_with_symbolic_sizes(method, mode):
    options = {"method": method, "padding_mode": mode, "align_corners": mode != "border"}
    options["fill"] = 2.0 * (mode == "zeros")
    n, h, w, oh, ow = jax.export.symbolic_shape("n, h, w, oh, ow")
    likes = (jax.ShapeDtypeStruct(shape, "f") for shape in [(n, h, w, 3), (n, oh, ow, 2)])
    export = jax.export.export(jax.jit(partial(jdnn.grid_sample, implementation="xla", **options)))
    exported, expected = export(*likes), partial(reference.grid_sample, **options)
    for x, grid in [((2, 4, 5, 3), (2, 3, 2, 2)), ((1, 1, 7, 3), (1, 2, 5, 2))]:
        assert_matches_reference(exported.call, expected, [normal(*x), normal(*grid)], range(2))
