"""The GPU's ROI kernels, at each way to share channels out among threads."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests import reference
from tests.roi_support import in_layout, random_volume_boxes
from tests.support import (
    GPU,
    GUARDED_GPU,
    assert_close,
    assert_matches_reference,
    boxes,
    normal,
    random_boxes,
)

slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "options", "sizes", "layout", "channels", "dtype"),
    [
        # More channels than a warp has threads, and samples that share pixels or skip some.
        ("roi_align", {"sampling_ratio": 3}, (9, 23), "channels_last", 44, "float32"),
        ("roi_align", {"aligned": True}, (5, 4, 6), "channels_first", 6, "float32"),
        ("roi_pool", {}, (9, 7), "channels_last", 24, "bfloat16"),
        # So few bins that the gradient is summed in planes.
        slow("roi_align", {}, (40, 30), "channels_first", 8, "float16"),
        slow("roi_align", {"sampling_ratio": 2}, (5, 4, 6), "channels_last", 80, "bfloat16"),
        slow("roi_align", {}, (9, 7), "nChw8c", 19, "float32"),
        slow("roi_align", {"reduce": "max"}, (5, 4, 6), "channels_first", 4, "float32"),
        slow("roi_align", {"reduce": "max"}, (9, 7), "nChw16c", 19, "float32"),
        slow("roi_pool", {}, (9, 7), "channels_first", 6, "float32"),
    ],
)
def test_channels_and_layouts(name, options, sizes, layout, channels, dtype):
    call = partial(getattr(jdnn, name), output_size=2, implementation=GUARDED_GPU, **options)
    expected = partial(getattr(reference, name), output_size=2, **options)
    rois = random_boxes(12, 2, *sizes) if len(sizes) == 2 else random_volume_boxes(6, 2, sizes)
    x = normal(2, *sizes, channels, dtype=jnp.dtype(dtype))
    if name == "roi_pool":  # A tie has no derivative to compare with.
        ranks = np.argsort(x.reshape(2, -1, channels).astype("f"), axis=1)
        x = (ranks.reshape(x.shape) - 20).astype(x.dtype)
    wrt = (0,) if name == "roi_pool" else (0, 1)
    assert_matches_reference(in_layout(call, layout), expected, [x, rois], wrt, jnp.dtype(dtype))


def test_every_bin_scatters_to_one_pixel():
    rois = np.tile(boxes([0, 1, 1, 1, 1]), (3000, 1))

    def total(x):
        return jdnn.roi_pool(x, rois, 5, implementation=GPU).sum()

    expected = np.zeros((1, 3, 3, 5))
    expected[0, 1, 1] = 3000 * 25
    np.testing.assert_array_equal(jax.grad(total)(jnp.ones((1, 3, 3, 5))), expected)


@pytest.mark.large
@pytest.mark.parametrize("name", ["roi_align", "roi_pool"])
def test_a_map_of_more_than_2_to_the_31_elements(name):
    corner = np.random.default_rng(0).integers(0, 256, (1, 4, 4, 128), np.uint8)
    x = np.zeros((1, 4200, 4200, 128), np.uint8)
    x[:, -4:, -4:] = corner
    y = getattr(jdnn, name)(x, boxes([0, 4196, 4196, 4199, 4199]), 2, implementation=GPU)
    assert_close(y, getattr(reference, name)(corner, boxes([0, 0, 0, 3, 3]), 2))


@pytest.mark.parametrize("layout", ["channels_last", slow("channels_first")])
def test_a_pyramid(layout):
    options = {"output_size": (2, 3), "spatial_scales": (1 / 2, 1 / 4), "canonical_size": 60}
    align = in_layout(
        partial(jdnn.multiscale_roi_align, implementation=GUARDED_GPU, **options), layout
    )
    assert_matches_reference(
        lambda rois, *levels: align(levels, rois),
        lambda rois, *levels: reference.multiscale_roi_align(levels, rois, **options),
        [random_boxes(12, 2, 48, 36), normal(2, 24, 18, 8), normal(2, 12, 9, 8)],
        (1, 2),
    )
