from functools import partial

import jax
import numpy as np
import pytest

import jdnn
from tests import reference
from tests.support import (
    RAMP,
    all_routes,
    assert_close,
    assert_matches_reference,
    both_routes,
    boxes,
    normal,
    random_boxes,
)


@all_routes
def test_align_known_values(route):
    align = partial(jdnn.roi_align, aligned=True, implementation=route)
    assert align(RAMP, boxes([0, 1, 1, 3, 3]), 4)[0, 0, :, 0].tolist() == [8.25, 8.75, 9.25, 9.75]
    corner, whole = np.zeros((1, 4, 4, 1), np.float32), boxes([0, 0, 0, 4, 4])
    corner[0, 0, 0] = 16
    assert align(corner, whole, 1).item() == 1
    assert align(corner, whole, 1, sampling_ratio=1).item() == 0
    assert align(np.ones_like(corner), boxes([0, 0.5, 0.5, 2.5, 2.5]), 1, reduce="max").item() == 1


@all_routes
def test_align_counts_samples_exactly(route):
    """21 / 7 is 3, not a shade more; and a sample exactly at -1 or at the size is inside."""
    x = normal(1, 50, 50, 1)
    rois = boxes(*([0, 0, 0, n, n] for n in (21, 42, 49)), [0, -3, -3, 4, 4], [0, 46, 46, 53, 53])
    rois = np.r_[rois, boxes([0, 3, 3, 3, 9], [0, 9, 9, 2, 2], [0, 9, 2, 2, 9])]
    y = jdnn.roi_align(x, rois, 7, aligned=True, implementation=route)
    assert_close(y, reference.roi_align(x, rois, 7, aligned=True))
    assert not np.asarray(y)[5:].any()


@all_routes
def test_adaptive_sampling_has_no_cap(route):
    x, rois = normal(1, 70, 90, 2), boxes([0, -20.3, -7.1, 130.2, 95.4], [0, 3.2, 4.1, 5.3, 8.4])
    call = partial(jdnn.roi_align, output_size=(1, 2), implementation=route)
    assert_matches_reference(call, partial(reference.roi_align, output_size=(1, 2)), [x, rois], [0])


@both_routes
def test_a_nan_beside_a_box_stays_out_of_it(route):
    x = np.ones((1, 4, 40, 3), np.float32)
    x[:, :, :9] = x[:, :, 14:] = np.nan
    y = jdnn.roi_align(x, boxes([0, 10, 1, 12, 2]), 2, implementation=route)
    assert_close(y, np.ones((1, 2, 2, 3)))


@all_routes
def test_a_clamped_sample_has_no_slope_even_on_an_infinite_pixel(route):
    x = np.full((1, 1, 3, 1), np.inf, np.float32)
    align = partial(jdnn.roi_align, x, output_size=1, implementation=route)
    gradient = jax.grad(lambda rois: align(rois).sum())(boxes([0, 0, 0, 1, 1]))
    assert gradient[0, 2::2].tolist() == [0, 0]


def test_the_gradient_reaches_the_scale():
    def centre(scale):
        return jdnn.roi_align(RAMP, boxes([0, 2, 2, 6, 6]), 1, spatial_scale=scale).sum()

    assert_close(jax.grad(centre)(0.5), np.float32(44))


@pytest.mark.large
def test_a_result_of_more_than_2_to_the_31_elements():
    x, rois = normal(1, 40, 40, 256), random_boxes(172_000, 1, 12, 12, margin=0)
    call = partial(jdnn.roi_align, x, output_size=7, sampling_ratio=2)
    np.testing.assert_array_equal(np.asarray(call(rois))[-1:], call(rois[-1:]))
