"""The GPU's `resize_image`, on crops that test the room in its table of weights."""

import numpy as np
import pytest

from jdnn import resize_image
from tests.examples import random_bytes
from tests.ops.test_resize_image import assert_equals_reference, check_step, random_crops
from tests.support import GUARDED_GPU, ON_GPU, normal


def over_methods(*usual):
    """Without a card, only the `usual` ones are not slow."""
    methods = [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in usual and not ON_GPU))
        for name in ("nearest", "box", "linear", "cubic", "lanczos")
    ]
    return pytest.mark.parametrize("method", methods)


@over_methods("nearest", "lanczos")
def test_uint8_crops_bit_for_bit(method):
    x = random_bytes(24, 70, 16, 3)
    x[::2] = 255 * (x[::2] > 127)  # So that filters overshoot.
    for seed in range(3):
        crop = random_crops(24, 70, 16, seed)
        crop[:4] = [-300, -90, 700, 200], [0, 0, 70, 16], [69, 15, 1, 1], [80, 0, 5, 5]
        assert_equals_reference(x, (36, 22), GUARDED_GPU, method=method, crop=crop)


@over_methods("cubic")
def test_float_crops_and_their_gradient(method):
    crop = random_crops(12, 21, 30)
    check_step(normal(12, 21, 30, 2), (19, 11), GUARDED_GPU, method=method, crop=crop)


def test_uint16_is_rounded_as_on_the_xla_route():
    x = random_bytes(2, 40, 9, 2).view(np.uint16)
    y = [resize_image(x, (7, 20), dtype="uint16", implementation=r) for r in (GUARDED_GPU, "xla")]
    np.testing.assert_array_equal(*y, strict=True)
