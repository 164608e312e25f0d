"""What holds of boxes in every mode of the ROI operators."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests.support import (
    all_routes,
    assert_close,
    both_routes,
    boxes,
    cpu_only,
    normal,
    random_boxes,
)

MODES = {
    "align": partial(jdnn.roi_align, sampling_ratio=2),
    "adaptive": partial(jdnn.roi_align, aligned=True),
    "align max": partial(jdnn.roi_align, reduce="max"),
    "max": jdnn.roi_pool,
    "bilinear": partial(jdnn.roi_pool, method="bilinear"),
}


every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES.keys())


@all_routes
@every_mode
@pytest.mark.slow
def test_image_indices_and_hostile_boxes(mode, route):
    x = np.stack([np.full((6, 6, 3), value, np.float32) for value in (1, 2)])
    x[:, 5, 5] = np.nan  # No good box reaches it.
    good, nan, inf = [0.1, 0.1, 0.6, 0.6], np.nan, np.inf
    rois = boxes(
        *([index, *good] for index in (1, 0, 1, 2, -1, nan, 1e30, -0.5)),
        [2, nan, nan, inf, 1e30],
        [0, 0, nan, 1, 1],
        [0, inf, inf, inf, inf],
        [1, 1e30, 1e30, 3e38, 3e38],
        [0, -inf, -inf, -1e30, -1e30],
    )
    y, pull_back = jax.vjp(lambda *arrays: mode(*arrays, 2, implementation=route), x, rois)
    expected = np.float32([2, 1, 2, 0, 0, 0, 0, 0, 0, nan, 0, 0, 0])[:, None, None, None]
    assert_close(y, np.broadcast_to(expected, y.shape))
    of_x, of_rois = pull_back(jnp.ones_like(y))
    assert_close(of_x.sum((1, 2, 3)), [12, 24])
    assert not np.asarray(of_rois)[3:].any()


@both_routes
@every_mode
@pytest.mark.slow
def test_a_huge_box_among_good_ones(mode, route):
    """If its samples were all visited, this would never end."""
    x, good = normal(1, 9, 8, 2), random_boxes(3, 1, 2, 2, margin=0)
    huge = boxes([0, -1e30, -1e30, 1e30, 1e30], [0, 0, 0, 1e9, 1e9], [0, -np.inf, 0, np.inf, 3])
    run = partial(mode, x, output_size=3, implementation=route)
    y = run(np.r_[huge, good])
    assert np.isfinite(y).all()
    np.testing.assert_array_equal(y[3:], run(np.r_[good, good])[3:])


@cpu_only
@every_mode
def test_the_gradient_of_overlapping_boxes_has_the_same_bits_each_time(mode):
    x, rois = normal(1, 12, 12, 35), random_boxes(300, 1, 12, 12, margin=0)
    gradient = jax.jit(jax.grad(lambda x: jnp.sin(mode(x, rois / 4, 3)).sum()))
    assert len({np.asarray(gradient(x)).tobytes() for _ in range(20)}) == 1
