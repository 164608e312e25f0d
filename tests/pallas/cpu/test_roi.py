from functools import partial

import chex
import numpy as np
import pytest

import jdnn
from tests import reference
from tests.support import (
    HOST,
    GuardedCpu,
    assert_matches_reference,
    boxes,
    cpu_only,
    normal,
    random_boxes,
    step,
)


@cpu_only
@pytest.mark.parametrize(("channels", "ratio"), [(1, 1), (3, 0), (4, 2)])
def test_few_channels_on_a_wide_map(channels, ratio):
    """A line is then several blocks, of which a box skips some and a mirrored one runs back."""
    x = normal(2, 9, 75, channels)
    rois = np.r_[random_boxes(6, 2, 9, 75), boxes([1, 73.7, 7.2, 1.4, 0.6], [0, 60, 1, 80, 5])]
    options = {"output_size": (3, 4), "sampling_ratio": ratio, "aligned": True}
    call = partial(jdnn.roi_align, **options)
    assert_matches_reference(call, partial(reference.roi_align, **options), [x, rois], [0])
    machines = None, GuardedCpu(HOST, threads=5)
    chex.assert_trees_all_equal(
        *(step(partial(call, implementation=m), [x, rois], [0]) for m in machines)
    )
