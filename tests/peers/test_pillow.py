"""Pillow's `Image.resize`."""

import numpy as np
from PIL import Image

from tests.peers.data import pixels
from tests.peers.page import (
    Section,
    assert_close_or_within_one,
    assert_one_neighbour,
    ramp,
    resizes,
)
from tests.support import normal

section = Section("Pillow", {"Image": Image})


def variables(image, size):
    """Those of the page, for an RGB or a grey array."""
    x = image.reshape(1, *image.shape[:2], -1)
    return {"image": Image.fromarray(image), "x": x, "h": size[0], "w": size[1]}


@section.recipes("image.resize")
@section.pins("by up to 1")
@resizes
def test_resize_recipes(row, before, size, scale):
    # No cubic overshoots from these greys to black or white.
    for image in (normal(*before), pixels(*before, 3, low=32, high=224)):
        row.check(assert_close_or_within_one, **variables(image, size))


@section.pins("clips after each axis")
def test_cubic_overshoot():
    row, given = section.row("BICUBIC"), variables(255 * pixels(48, 48, 3, high=2), (240, 240))
    error = np.abs(np.asarray(row.ours(**given)[0], int) - np.asarray(row.theirs(**given)))
    assert error.max() == 29


@section.pins("takes the neighbour")
def test_nearest_ties():
    assert_one_neighbour(section.row("NEAREST"), **variables(ramp(4)[0, :, :, 0], (1, 6)))


def test_how_often_nearest_differs():
    """From the pixel that holds an output's centre, found in integers as jdnn finds it."""

    def differs(before, after):
        theirs = Image.fromarray(ramp(before)[0, :, :, 0]).resize((after, 1), Image.NEAREST)
        return (np.ravel(theirs) != (2 * np.arange(after) + 1) * before // (2 * after)).any()

    assert round(np.mean([differs(i + 1, o + 1) for i, o in np.ndindex(64, 64)]), 2) == 0.15
