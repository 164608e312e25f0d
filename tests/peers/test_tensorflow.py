"""TensorFlow and Keras."""

import numpy as np
import pytest
import tensorflow as tf

from tests.peers.data import detections, pixels, rois_of_all_sizes
from tests.peers.page import Each, Section, assert_one_neighbour, assert_padded, ramp, resizes
from tests.support import assert_close, normal

section = Section("TensorFlow", {"tf": tf})


@section.recipes("Conv2DTranspose")
@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(("kernel", "strides"), [((3, 4), (2, 3)), ((2, 3), (3, 1))])
def test_conv_transpose_recipe(row, kernel, strides, padding):
    x, layer = normal(2, 5, 6, 4), tf.keras.layers.Conv2DTranspose(4, kernel, strides, padding)
    layer.build(x.shape)
    layer.set_weights([normal(*kernel, 4, 4), normal(4)])
    row.check(x=x, layer=layer)


@section.recipes(".resize")
@section.pins("1/1024 of a pixel")
@resizes
def test_resize_recipes(row, before, size, scale):
    def compare(ours, theirs):
        assert ours.dtype == theirs.dtype
        if "bicubic" in row.text:
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=0.002 * 255)
        else:
            assert_close(ours, theirs)

    x = pixels(2, *before, 3)
    row.check(compare, x=Each(x, x.astype(np.float32)), size=size)


@section.recipes("crop_and_resize")
def test_crop_and_resize_recipe(row):
    rois = rois_of_all_sizes(30, 40)
    boxes, index = rois[:, 1:] / 40, rois[:, 0].astype(np.int32)
    row.check(x=normal(2, 15, 20, 3), boxes=boxes, index=index, size=Each((3, 7), (1, 24)))


@section.pins("4 to 41")
def test_nearest_ties():
    assert_one_neighbour(section.row('"nearest"'), x=ramp(4), size=(1, 41))


@section.pins("8 pixels to 14")
def test_the_last_sample_of_a_whole_box():
    row = section.row("crop_and_resize")
    given = {"x": ramp(8), "boxes": np.float32([[0, 0, 1, 1]]), "index": [0], "size": (1, 14)}
    assert row.theirs(**given)[0, 0, -1, 0] == 0 and row.ours(**given)[0, 0, -1, 0] == 7


@section.recipes("non_max_suppression")
def test_nms_recipe(row):
    boxes, scores = detections()
    row.check(assert_padded, boxes=boxes, scores=scores, k=Each(3, 60), t=0.4, s=0.25)


@section.recipes("Pooling2D")
@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(("size", "strides"), [(2, None), ((3, 4), (2, 1))])
def test_pooling_recipes(row, size, strides, padding):
    layer = getattr(tf.keras.layers, row.text.split("`")[3])(size, strides, padding)
    row.check(x=-1 - abs(normal(2, 7, 8, 3)), layer=layer)
