from functools import partial

import numpy as np
import pytest

import jdnn
from tests import reference
from tests.support import all_routes, assert_close, boxes, step


@all_routes
def test_bin_edges(route):
    x = np.zeros((1, 60, 1, 1), np.float32)
    x[0, 57] = 9
    pool = partial(jdnn.roi_pool, x, boxes([0, 0, 0, 0, 56]), (7, 1), implementation=route)
    assert pool()[0, -1].item() == 0
    assert pool(bin_edges="float32")[0, -1].item() == 9


@pytest.mark.parametrize("bin_edges", ["exact", "float32"])
def test_bin_edges_for_every_length(bin_edges):
    x = np.stack([np.arange(200), -np.arange(200)], -1).astype(np.float32)[None, :, None]
    rois = boxes(*([0, 0, -2.5, 0, end + 0.5] for end in range(-5, 190)))
    options = {"output_size": (7, 1), "bin_edges": bin_edges}
    np.testing.assert_array_equal(
        jdnn.roi_pool(x, rois, **options), reference.roi_pool(x, rois, **options)
    )


@all_routes
def test_the_first_maximum_takes_the_gradient_and_nan_spreads(route):
    x = np.float32(
        [[[-1, -np.inf, 0], [5, -np.inf, 1]], [[5, -np.inf, np.nan], [5, -np.inf, np.nan]]]
    )[None]
    pool = partial(jdnn.roi_pool, rois=boxes([0, 0, 0, 1, 1]), output_size=1, implementation=route)
    y, cotangent, (gradient,) = step(pool, [x], [0])
    np.testing.assert_array_equal(y.ravel(), [5, -np.inf, np.nan])
    expected = np.zeros((4, 3), np.float32)
    expected[[1, 0, 2], [0, 1, 2]] = cotangent.ravel()
    np.testing.assert_array_equal(gradient.reshape(4, 3), expected)


@pytest.mark.parametrize("method", ["max", "bilinear"])
def test_end_marker(method):
    rois = np.int32([[index, 0, 0, 1, 1] for index in (0, 5, 0, -1, 0)])
    pool = partial(jdnn.roi_pool, np.ones((1, 3, 3, 1), np.uint8), rois, 1, method=method)
    assert pool().ravel().tolist() == [1, 0, 1, 0, 1]
    assert pool(end_marker=True).ravel().tolist() == [1, 0, 1, 0, 0]


@all_routes
def test_bilinear_pins_the_last_sample_and_mirrors(route):
    x = np.arange(8, dtype=np.float32).reshape(1, 1, 8, 1)
    rois = boxes([0, 0, 0, 1, 1], [0, 1, 0, 0, 1])
    y = jdnn.roi_pool(x, rois, (1, 14), method="bilinear", spatial_scale=0.1, implementation=route)
    assert_close(y[:, 0, :, 0], [np.linspace(0, 7, 14), np.linspace(7, 0, 14)])
