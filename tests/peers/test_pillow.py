"""Pillow's `Image.resize`."""

import numpy as np
import pytest
from PIL import Image

from jdnn.ops.resize_image import resize_image
from tests.ops.test_resize_image import random_crops
from tests.peers.data import pixels
from tests.peers.page import (
    Section,
    assert_close_or_within_one,
    assert_one_neighbour,
    ramp,
    resizes,
)
from tests.support import assert_close, both_routes, normal

section = Section("Pillow", {"Image": Image})
FILTERS = {
    "nearest": Image.NEAREST,
    "box": Image.BOX,
    "linear": Image.BILINEAR,
    "cubic": Image.BICUBIC,
    "lanczos": Image.LANCZOS,
}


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


def cropped_and_resized(image, size, method, crop):
    top, left, height, width = crop
    cut = Image.fromarray(image).crop((left, top, left + width, top + height))
    return np.asarray(cut.resize(size[::-1], FILTERS[method]))


@pytest.mark.parametrize("route", [None, pytest.param("xla", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("method", FILTERS)
def test_resize_image_bit_for_bit_at_many_sizes(method, route):
    x, size = pixels(32, 200, 130, 3), (60, 42)
    for seed in range(4):
        crops = random_crops(32, 200, 130, seed)
        crops[:4] = [0, 0, *size], [3, 1, 60, 90], [3, 1, 190, 42], [0, 0, 200, 1]
        y = np.asarray(resize_image(x, size, method=method, crop=crops, implementation=route))
        for image, crop, got in zip(x, crops, y, strict=True):
            np.testing.assert_array_equal(got, cropped_and_resized(image, size, method, crop))


@both_routes
@pytest.mark.parametrize("method", ["nearest", "box"])
def test_resize_image_breaks_ties_alike_with_no_crop(method, route, optimised):
    """XLA then knows the sizes, and would like to regroup the arithmetic."""
    x, size = pixels(1, 28, 26, 1), (42, 39)
    y = resize_image(x, size, method=method, implementation=route)
    expected = cropped_and_resized(x[0, ..., 0], size, method, (0, 0, 28, 26))
    np.testing.assert_array_equal(y[0, ..., 0], expected)


def test_resize_image_of_floats():
    x = normal(1, 50, 21, 1)
    expected = cropped_and_resized(x[0, ..., 0], (17, 40), "lanczos", (0, 0, 50, 21))
    assert_close(resize_image(x, (17, 40), method="lanczos")[0, ..., 0], expected)
