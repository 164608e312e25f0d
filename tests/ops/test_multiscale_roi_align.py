from functools import partial

import jax
import numpy as np
import pytest

import jdnn
from jdnn import multiscale_roi_align
from tests import reference
from tests.roi_support import exhaustive, in_layout
from tests.support import (
    HOST,
    GuardedCpu,
    assert_close,
    assert_matches_reference,
    both_routes,
    boxes,
    cpu_only,
    normal,
    random_boxes,
)

SIZES = (24, 18), (12, 9), (6, 5)
OPTIONS = {"output_size": (2, 3), "spatial_scales": (1 / 2, 1 / 4, 1 / 8), "canonical_size": 50}
# Each level has some. One box has no area, one a negative area, and one is padding.
ROIS = np.r_[
    random_boxes(9, 2, 48, 36),
    boxes([1, 1.2, 2.3, 33.1, 45.4], [0, 3.1, 4.2, 17.3, 20.4], [1, 9.1, 3.2, 12.3, 8.4]),
    boxes([0, 9.1, 3.2, 2.3, 8.4], [2, 1, 1, 9, 9]),
]


def pyramid(channels):
    return [normal(2, *size, channels) for size in SIZES]


def check(route, layout, channels, wrt, **options):
    align = partial(multiscale_roi_align, implementation=route, **OPTIONS, **options)

    def call(rois, *levels):
        return in_layout(align, layout)(levels, rois)

    def expected(rois, *levels):
        return reference.multiscale_roi_align(levels, rois, **OPTIONS, **options)

    assert_matches_reference(call, expected, [ROIS, *pyramid(channels)], wrt)


@pytest.mark.exhaustive
@both_routes
def test_gradients_with_adaptive_sampling(route):
    """tests/rules has fixed sampling."""
    check(route, "channels_last", 19, range(4))


@cpu_only
@pytest.mark.parametrize(
    ("schedule", "layout", "channels"),
    [
        exhaustive("roi_direct", "nChw8c", 11),
        ("roi_packed", "channels_first", 19),
        ("roi_lines", "channels_last", 3),
    ],
)
def test_schedules_between_guard_pages(schedule, layout, channels):
    check(GuardedCpu(HOST, 5, (schedule,)), layout, channels, (), aligned=True)


@pytest.mark.parametrize("route", [None, exhaustive("xla")])
def test_hostile_boxes(route):
    rois = boxes(
        [0, np.nan, 0, 5, 5],
        [5, np.nan, 0, 5, 5],
        [0, 9, 2, 2, 9],
        [0, 3, 3, np.inf, 3],
        [1, 1e30, 1e30, 3e38, 3e38],
        [1, 3, 3, 3, 3],
        [1, 30, 40, 3, 3],
    )
    levels = [np.full((2, *size, 9), k + 1, np.float32) for k, size in enumerate(SIZES)]
    y = multiscale_roi_align(levels, rois, implementation=route, **OPTIONS)
    assert_close(y, np.ones(y.shape) * np.reshape([np.nan, 0, 0, 0, 0, 1, 3], (-1, 1, 1, 1)))


def test_one_level_is_roi_align_and_boxes_may_be_listed():
    x, corners = pyramid(9)[0], [ROIS[:3, 1:], ROIS[-5:, 1:]]
    y = multiscale_roi_align([x], corners, 2, spatial_scales=np.float32([0.5]))
    assert_close(y, jdnn.roi_align(x, corners, 2, spatial_scale=0.5))


@pytest.mark.exhaustive
def test_levels_may_differ_in_type_and_tag():
    fine, middle, coarse = (x.astype(np.float16) for x in pyramid(9))
    tagged = [jdnn.to_blocked(fine, "nChw8c"), jdnn.to_blocked(middle, "nChw16c")]
    y = multiscale_roi_align([*tagged, np.moveaxis(np.float32(coarse), -1, 1)], ROIS, **OPTIONS)
    assert (y.tag, y.dtype) == ("nChw8c", np.float32)
    expected = reference.multiscale_roi_align([fine, middle, coarse], ROIS, **OPTIONS)
    assert_close(jdnn.from_blocked(y), expected)


@cpu_only
def test_no_temporary_is_as_large_as_a_level_or_the_result():
    levels = [jax.ShapeDtypeStruct((1, 200 >> k, 304 >> k, 256), np.float32) for k in range(4)]
    scales = [1 / 4, 1 / 8, 1 / 16, 1 / 32]
    call = partial(multiscale_roi_align, output_size=7, spatial_scales=scales, sampling_ratio=2)
    compiled = jax.jit(call).lower(levels, np.zeros((1000, 5), np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 25 * 38 * 256 * 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"levels": []}, "levels is empty"),
        ({"levels": dict(enumerate(pyramid(1)))}, "levels is a dict, but must be a list"),
        ({"levels": pyramid(1)[0]}, "levels is a ndarray, but must be a list"),
        ({"levels": pyramid(1)[:2] + pyramid(2)[2:]}, r"levels\[2\] has shape .* 1 channels"),
        ({"levels": [np.moveaxis(x, -1, 1) for x in pyramid(1)]}, 'fit layout="channels_first"'),
        ({"spatial_scales": (1 / 2, 1 / 4)}, "one for each of 3 levels"),
        ({"spatial_scales": (2, 4, 8)}, "a stride of 4 is a scale of 1/4"),
        ({"spatial_scales": (1 / 2, 1 / 4, 0)}, "spatial_scales has the value 0"),
        ({"canonical_size": -1}, "canonical_size has the value -1"),
        ({"canonical_level": 2.5}, "canonical_level has the value 2.5"),
    ],
)
def test_errors(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        multiscale_roi_align(**{"levels": pyramid(1), "rois": ROIS, **OPTIONS, **changes})
