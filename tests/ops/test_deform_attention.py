from functools import partial

import numpy as np

import jdnn
from tests.support import all_routes, step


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
