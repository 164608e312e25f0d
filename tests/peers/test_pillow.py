"""Pillow's `Image.resize`."""

from functools import partial

import jax
import numpy as np
import pytest
from PIL import Image

from jdnn import resize_image
from tests.ops.test_resize_image import random_crops
from tests.peers.data import pixels
from tests.peers.page import Section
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


def assert_same_image(ours, theirs):
    np.testing.assert_array_equal(ours[0], theirs, strict=True)


@section.recipes("image.")
def test_recipes(row):
    crop = {"top": 2, "left": 1, "height": 9, "width": 6}
    row.check(assert_same_image, **variables(pixels(24, 9, 3), (5, 13)), **crop)


@section.pins("alpha")
def test_alpha():
    row, given = section.row("LANCZOS"), variables(pixels(24, 9, 4), (5, 13))
    ours, theirs = np.asarray(row.ours(**given))[0], np.asarray(row.theirs(**given))
    np.testing.assert_array_equal(ours[..., 3], theirs[..., 3])
    assert (ours != theirs).any()


@section.pins("width_first")
def test_width_first_is_one_axis_after_the_other():
    x = pixels(1, 24, 9, 3)
    expected = Image.fromarray(x[0]).resize((13, 24)).resize((13, 5))
    np.testing.assert_array_equal(resize_image(x, (5, 13), width_first=True)[0], expected)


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


@both_routes
@pytest.mark.parametrize(
    ("dtype", "method"),
    [("uint16", "linear"), ("uint16", "cubic"), ("uint16", "lanczos"), ("int32", "box")],
)
def test_resize_image_of_wider_integers(dtype, method, route, optimised):
    """Black and white overshoot, and their sums often lie on a half."""
    x, size = np.random.default_rng(0).integers(0, 65536, (32, 50, 60, 1)), (21, 15)
    x[::2] = 65535 * (x[::2] > 32767)
    x = (x if dtype == "uint16" else (x - 30000) * 30011).astype(dtype)
    crops = random_crops(32, 50, 60)
    crops[:4] = [0, 0, 42, 45], [0, 0, 28, 20], [0, 0, 14, 10], [0, 0, 7, 30]
    y = resize_image(x, size, method=method, crop=crops, dtype=dtype, implementation=route)
    expected = [cropped_and_resized(x[n, ..., 0], size, method, crops[n]) for n in range(32)]
    assert y.dtype == dtype
    np.testing.assert_allclose(np.int64(y)[..., 0], expected, rtol=0, atol=method == "lanczos")


@pytest.mark.parametrize("mode", ["RGB", "L", "I;16B"])
def test_resize_image_of_a_pil_image(mode):
    channels = {"RGB": 3, "L": 1, "I;16B": 2}[mode]
    image = Image.frombytes(mode, (9, 24), pixels(24, 9, channels).tobytes())
    values = np.asarray(image)
    native = Image.fromarray(values.astype(values.dtype.newbyteorder("=")))
    y = resize_image(image, (5, 13), method=Image.BICUBIC, dtype=values.dtype)
    np.testing.assert_array_equal(y, np.asarray(native.resize((13, 5))), strict=True)


def test_resize_image_refuses_a_palette():
    with pytest.raises(TypeError, match=r'x is a PIL image with a palette.*convert\("RGB"\)'):
        resize_image(Image.fromarray(pixels(4, 4, 3)).convert("P"), 2)


@pytest.mark.parametrize("method", FILTERS)
def test_resize_image_takes_pillows_constants(method):
    def program(method):
        resize = partial(resize_image, size=3, method=method, implementation="xla")
        return jax.jit(resize).lower(pixels(4, 4, 3)).as_text()

    assert program(FILTERS[method]) == program(Image.Resampling(FILTERS[method])) == program(method)


def test_resize_image_of_floats():
    x = normal(1, 50, 21, 1)
    expected = cropped_and_resized(x[0, ..., 0], (17, 40), "lanczos", (0, 0, 50, 21))
    assert_close(resize_image(x, (17, 40), method="lanczos")[0, ..., 0], expected)
