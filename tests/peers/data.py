"""Inputs that several peers' tests share."""

import numpy as np

from tests import random_calls
from tests.examples import channels_first
from tests.support import random_boxes


def draw(maker, seed, dtype=np.float32, **limits):
    """A random call's options, and its arrays channels-first."""
    call = maker(random_calls.Chooser([seed, 5]), **limits)
    arrays = call.draw(random_calls.Data(seed, dtype))
    return call.options, list(map(channels_first, arrays, call.kinds))


def upright(rois):
    """The peers refuse some inverted boxes."""
    starts, ends = rois[:, 1:3], rois[:, 3:]
    return np.c_[rois[:, :1], np.minimum(starts, ends), np.maximum(starts, ends)]


def rois_of_all_sizes(height, width):
    """Boxes on two images, from a fraction of a pixel to past the map, sorted by image."""
    rois = upright(random_boxes(24, 2, height, width))
    return rois[np.argsort(rois[:, 0], kind="stable")]


def detections(count=60):
    """Boxes that overlap a lot, and scores between 0 and 1."""
    rng = np.random.default_rng(count)
    start = rng.uniform(0, 12, (count, 2))
    return np.float32(np.c_[start, start + rng.uniform(8, 20, (count, 2))]), rng.random(count, "f")


def pixels(*shape, low=0, high=256):
    return np.random.default_rng(shape).integers(low, high, shape, dtype=np.uint8)
