"""What the tests of the ROI operators share."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn

exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


def random_rotated_boxes(count, images, height, width, *, seed=0):
    """Some reach past the map, and a few have a negative side."""
    rng, longest = np.random.default_rng([seed, count]), max(height, width)
    low, high = (-1, -1, -0.1 * longest, 0, -400), (width, height, longest, longest, 400)
    return np.float32(np.c_[rng.integers(0, images, count), rng.uniform(low, high, (count, 5))])


def random_volume_boxes(count, images, sizes):
    """Some reach past the volume, and some are inverted."""
    rng, span = np.random.default_rng([count, *sizes]), np.array(sizes[::-1])
    start = rng.uniform(-2, 0.8 * span, (count, 3))
    end = start + rng.uniform(-0.05, 0.9, (count, 3)) * span
    return np.c_[rng.integers(0, images, count), start, end].astype(np.float32)


def stored(x, layout):
    return jnp.moveaxis(x, -1, 1) if layout == "channels_first" else jdnn.to_blocked(x, layout)


def in_layout(operator, layout):
    """Takes and returns channels-last maps, and calls the operator in the layout or the tag."""

    def call(maps, rois):
        y = operator(jax.tree.map(lambda x: stored(x, layout), maps), rois, layout="channels_first")
        return jnp.moveaxis(y, 1, -1) if layout == "channels_first" else jdnn.from_blocked(y)

    return operator if layout == "channels_last" else call
