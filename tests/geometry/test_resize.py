import itertools
from fractions import Fraction
from typing import get_args

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jdnn.geometry.resize import Coordinates, Filter, Rounding, scaling_for


def assert_nearest_is_the_integer_formula(size, output):
    options = "half_pixel", Filter("nearest", "half_up", False, -0.75, False)
    pixels = scaling_for(size, output, Fraction(output, size), *options).stencil.pixels[:, 0]
    np.testing.assert_array_equal(pixels, (2 * np.arange(output) + 1) * size // (2 * output))


def test_nearest_at_every_small_size():
    for size, output in itertools.product(range(1, 49), repeat=2):
        assert_nearest_is_the_integer_formula(size, output)


@example(8191, 8190)
@example(48000, 44100)
@given(st.integers(1, 2**31 - 2), st.integers(1, 5000))
def test_nearest_on_long_axes(size, output):
    assert_nearest_is_the_integer_formula(size, output)


@st.composite
def scalings(draw):
    size, output = draw(st.integers(1, 60)), draw(st.integers(1, 60))
    ratio = draw(st.just(Fraction(output, size)) | st.fractions(0.125, 8, max_denominator=50))
    method = draw(st.sampled_from(["nearest", "linear", "cubic", "area"]))
    if method == "area":
        filter_ = Filter(method, "half_up", False, -0.75, False)
        return scaling_for(size, output, Fraction(output, size), "asymmetric", filter_)
    antialias = method != "nearest" and draw(st.booleans())
    rounding, coordinates = (draw(st.sampled_from(get_args(t))) for t in (Rounding, Coordinates))
    filter_ = Filter(method, rounding, antialias, -0.75, draw(st.booleans()))
    return scaling_for(size, output, ratio, coordinates, filter_)


def dense(stencil):
    matrix = np.zeros((stencil.targets, stencil.sources + 1))
    np.put_along_axis(matrix, stencil.pixels.astype(int), stencil.weights, 1)
    return matrix[:, :-1]


@settings(max_examples=200)
@given(scalings())
def test_every_view_of_an_axis_is_the_same_map(scaling):
    matrix = dense(scaling.stencil)
    np.testing.assert_allclose(matrix.sum(1), 1)
    np.testing.assert_array_equal(dense(scaling.stencil.transposed), matrix.T)
    assert not scaling.is_identity or (matrix == np.eye(scaling.sources)).all()
    for stencil in (scaling.stencil, scaling.stencil.transposed):
        first, weights = stencil.band
        banded = np.zeros((stencil.targets, stencil.sources))
        np.put_along_axis(banded, first[:, None] + np.arange(weights.shape[1]), weights, 1)
        np.testing.assert_array_equal(banded, dense(stencil))


@settings(max_examples=200)
@given(scalings())
def test_readers_miss_no_target(scaling):
    first, stop = scaling.readers(np.arange(scaling.sources), 1)
    target, pixel = np.nonzero(dense(scaling.stencil))
    assert ((first[pixel] <= target) & (target < stop[pixel])).all()
    assert np.bincount(pixel).max() <= scaling.most_readers


@given(st.integers(2**24, 2**31 - 9), st.integers(2**24, 2**31 - 9), st.floats(0.1, 0.9))
def test_positions_far_along_an_axis_are_exact(size, output, along):
    linear = Filter("linear", "half_up", False, -0.75, False)
    scaling, first = (
        scaling_for(size, output, Fraction(output, size), "half_pixel", linear),
        int(along * output),
    )
    floors, rests = scaling.locate(np.int32([first]), 5, np.asarray)
    for target, (floor, rest) in enumerate(
        zip(floors.tolist(), rests.tolist(), strict=True), first
    ):
        expected = Fraction((2 * target + 1) * size - output, 2 * output)
        assert (floor, Fraction(rest, scaling.denominator)) == divmod(expected, 1)
