from functools import partial

import numpy as np

import jdnn
from tests import reference
from tests.examples import ATTENTION, attention_on
from tests.support import all_routes, assert_matches_reference, step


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


@all_routes
def test_nearest_values_and_gradients(route):
    def expected(value, *rest):
        return reference.nearest_attention(value, [(5, 4), (2, 3), (1, 2)], *rest)

    call = attention_on(jdnn, method="nearest", implementation=route)
    assert_matches_reference(call, expected, ATTENTION, range(3))


@all_routes
def test_a_pixel_holds_its_left_edge_and_not_its_right(route):
    xs = np.float32([-1e-9, 0, 0.25, 0.49, 1 - 2**-24, 1, np.inf, np.nan])
    locations = np.stack([xs, np.zeros_like(xs)], -1).reshape(1, -1, 1, 1, 1, 2)
    value, weights = np.float32([1, 2, 3, 4]).reshape(1, 4, 1, 1), np.ones(locations.shape[:-1])
    call = partial(jdnn.deform_attention, method="nearest", implementation=route)
    y = call(value, [(1, 4)], locations, weights)
    np.testing.assert_array_equal(y.ravel(), [0, 1, 2, 2, 4, 0, 0, np.nan])
