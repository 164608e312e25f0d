from functools import partial

import chex
import jax
import numpy as np
import pytest

import jdnn
from tests import reference
from tests.roi_support import exhaustive, in_layout, random_volume_boxes
from tests.support import (
    HOST,
    Cpu,
    GuardedCpu,
    assert_close,
    assert_gradients_match,
    boxes,
    cpu_only,
    normal,
    step,
)

MODES = {
    "mean": {"sampling_ratio": 2, "aligned": True},
    "adaptive": {"spatial_scale": 0.9},
    "max": {"sampling_ratio": 2, "reduce": "max"},
    "adaptive max": {"reduce": "max", "aligned": True},
}
# Several bands deep. One box runs backwards, and one has bins of many samples. No sample is on a
# whole pixel, where it may take either slope.
SIZES, BINS = (13, 7, 9), (3, 2, 4)
GOOD = np.r_[
    random_volume_boxes(4, 2, SIZES),
    boxes([1, 7.7, 6.27, 11.3, 1.4, 0.6, 2.2], [0, -2.2, -1.7, -3.1, 12.4, 9.3, 15.2]),
]
HOSTILE = boxes([2, 0, 0, 0, 5, 5, 5], [0, 0, 0, np.nan, 5, 5, 5], [1, 0, 0, 1e30, 5, 5, np.inf])


def check(mode, route, layout, channels, wrt):
    x, options = normal(2, *SIZES, channels), MODES[mode] | {"output_size": BINS}
    align = partial(jdnn.roi_align, implementation=route, **options)
    y, cotangent, gradients = step(in_layout(align, layout), [x, np.r_[GOOD, HOSTILE]], wrt)
    good, expected = len(GOOD), partial(reference.roi_align, **options)
    assert_close(y[:good], expected(x, GOOD))
    np.testing.assert_array_equal(y[good:].T, np.broadcast_to([0, np.nan, 0], y[good:].T.shape))
    gradients = [g[:good] if k else g for k, g in zip(wrt, gradients, strict=True)]
    assert_gradients_match(gradients, cotangent[:good], expected, [x, GOOD], wrt)


@pytest.mark.parametrize(
    "mode", [exhaustive("mean"), exhaustive("adaptive"), "max", exhaustive("adaptive max")]
)
def test_the_xla_route(mode):
    check(mode, "xla", "channels_last", 3, [0, 1])


@cpu_only
@pytest.mark.parametrize(
    ("schedules", "mode", "layout", "channels", "wrt"),
    [
        exhaustive("roi_direct roi_bands", "adaptive", "channels_last", 19, [0, 1]),
        ("roi_lines", "mean", "channels_first", 3, [0]),
        ("roi_direct", "adaptive max", "channels_last", 3, [0]),
        exhaustive("roi_packed roi_bands", "mean", "channels_first", 19, [0, 1]),
        exhaustive("roi_packed", "max", "nCdhw8c", 11, [0, 1]),
        exhaustive("roi_lines", "adaptive", "channels_last", 1, [0]),
    ],
)
def test_schedules_between_guard_pages(schedules, mode, layout, channels, wrt):
    check(mode, GuardedCpu(HOST, 5, tuple(schedules.split())), layout, channels, wrt)


def test_z_runs_along_the_first_axis_and_boxes_may_be_listed():
    z, y, x = np.indices((4, 5, 6), np.float32)
    ramp = (100 * z + 10 * y + x)[None, ..., None]
    pooled = jdnn.roi_align(ramp, [boxes([3, 2, 0, 5, 3, 2])], (2, 1, 1))
    assert pooled.ravel().tolist() == [79, 179]


@cpu_only
@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", ["adaptive", "max"])
def test_bits_do_not_depend_on_the_threads(mode):
    arrays = [normal(1, 30, 4, 6, 19), random_volume_boxes(20, 1, (30, 4, 6))]
    align = partial(jdnn.roi_align, output_size=BINS, **MODES[mode])
    calls = (partial(align, implementation=Cpu(HOST, threads)) for threads in (1, 64))
    chex.assert_trees_all_equal(*(step(call, arrays, [0]) for call in calls))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rois": np.zeros((1, 5))}, r"must be \[R, 7\]: image, x1, y1, z1, x2, y2, z2"),
        ({"rois": [np.zeros((1, 4))]}, r"must be \[K, 6\]: x1, y1, z1, x2, y2, z2"),
        ({"x": np.zeros((*SIZES, 1))}, "x seems to lack its batch axis"),
        ({"output_size": (2, 2)}, "one entry for each of 3 axes"),
        ({"sampling_ratio": 1291}, "the number of samples that x and sampling_ratio allow a bin"),
    ],
)
def test_errors(changes, message):
    arguments = {"x": np.zeros((2, *SIZES, 1)), "rois": GOOD, "output_size": 2} | changes
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: jdnn.roi_align(**arguments))
