"""One exported program resamples images of every height and width."""

import math
from functools import partial

import jax
import numpy as np
import pytest

import jdnn
from jdnn import post_ops, resize_image
from tests import reference
from tests.examples import random_bytes
from tests.support import assert_close, normal

SIZES = [(12, 5), (1, 21)]


def exported(function, dtype=np.float32):
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, h, w, 2"), dtype)
    program = jax.export.export(jax.jit(partial(function, implementation="xla")))(like)
    return jax.export.deserialize(program.serialize(vjp_order=int(dtype == np.float32))).call


def matrix(size, output, method="linear", **options):
    if method == "area":
        return reference.area_matrix(size, output)
    return reference.resample(np.eye(size)[None], output, method=method, **options)[0]


def check_step(call, sizes, down, across):
    x, cotangent = normal(2, *sizes, 2), normal(2, len(down), len(across), 2)

    @jax.jit
    def step(x):
        y, pull_back = jax.vjp(call, x)
        return y, *pull_back(cotangent)

    y, gradient = step(x)
    assert_close(y, np.einsum("iy,jx,nyxc->nijc", down, across, x))
    assert_close(gradient, np.einsum("iy,jx,nijc->nyxc", down, across, cotangent))


def later(options):
    return pytest.param(options, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    "options",
    [
        {"size": (4, 9), "method": "cubic", "antialias": True, "exclude_outside": True},
        {"scale": 1.5, "coordinates": "half_pixel_symmetric"},
        later({"size": (5, 8), "method": "area"}),
        later({"scale": 5 / 4, "method": "area"}),
        later({"size": (1, 7), "coordinates": "pytorch_half_pixel"}),
        later({"size": (1, 7), "coordinates": "align_corners", "antialias": True}),
        later({"size": (9, 30), "scale": 1 / 3, "method": "cubic", "antialias": True}),
        later({"size": (8, 14), "method": "nearest"}),
        later({"scale": 2, "method": "nearest", "coordinates": "asymmetric", "rounding": "ceil"}),
    ],
    ids=str,
)
def test_values_and_gradients(options):
    call = exported(partial(jdnn.resample, **options))
    rest = {name: value for name, value in options.items() if name != "size"}
    for sizes in SIZES:
        outputs = options.get("size") or [math.floor(n * options["scale"]) for n in sizes]
        check_step(call, sizes, *map(partial(matrix, **rest), sizes, outputs))


def test_a_symbolic_size_and_post_ops():
    def transposed_shape(x, **options):
        steps = [post_ops.eltwise("relu")]
        return jdnn.resample(
            x, x.shape[2:0:-1], coordinates="align_corners", post_ops=steps, **options
        )

    call = exported(transposed_shape)
    for sizes in SIZES:
        x = normal(1, *sizes, 2)
        assert_close(
            call(x), reference.resample(x, sizes[::-1], coordinates="align_corners").clip(0)
        )


def test_a_scale_whose_products_round_down_is_refused():
    assert math.floor(90 * 0.7) == 62
    with pytest.raises(ValueError, match=r"scale is 0\.7, but with a symbolic size"):
        exported(partial(jdnn.resample, scale=0.7))


@pytest.mark.exhaustive
def test_resize_image():
    resize = partial(resize_image, size=(4, 9), method="linear")
    for_bytes, for_floats = exported(resize, np.uint8), exported(resize)
    for sizes in SIZES:
        x = random_bytes(2, *sizes, 2)
        np.testing.assert_array_equal(
            for_bytes(x), reference.resize_image(x, (4, 9), method="linear")
        )
        matrices = map(partial(matrix, antialias=True, exclude_outside=True), sizes, (4, 9))
        check_step(for_floats, sizes, *matrices)
