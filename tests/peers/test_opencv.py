"""OpenCV's `resize`, `remap`, `warpAffine` and `NMSBoxesRotated`."""

import cv2
import numpy as np
import pytest

import jdnn
from tests.peers.data import pixels
from tests.peers.page import (
    Section,
    assert_close_or_within_one,
    assert_one_neighbour,
    assert_padded,
    assert_row,
    ramp,
    resizes,
)
from tests.reference import rotated_crowd
from tests.support import normal


def letterbox(image, side):
    ratio = min(side / n for n in image.shape[:2])
    height, width = (round(n * ratio) for n in image.shape[:2])
    margins = [round((side - n) / 2 + nudge) for n in (height, width) for nudge in (-0.1, 0.1)]
    resized = cv2.resize(image, (width, height))
    return cv2.copyMakeBorder(resized, *margins, cv2.BORDER_CONSTANT, value=(114,) * 3)


section = Section("OpenCV", {"cv2": cv2, "letterbox": letterbox})
section.run_code()


@section.recipes("letterbox")
@pytest.mark.parametrize("size", [(48, 75), (21, 10)])
def test_letterbox_recipe(row, size):
    image = pixels(*size, 3)
    row.check(assert_close_or_within_one, image=image, x=image[None], side=32)


@section.recipes("NMSBoxesRotated")
def test_rotated_nms_recipe(row):
    boxes = rotated_crowd(200)
    boxes[:, 3] = 40 / boxes[:, 2]  # With one area, none is inside another.
    row.check(assert_padded, boxes=boxes, scores=normal(200), s=0.0, t=0.2, k=200)


@section.pins("inside another")
def test_a_box_inside_another():
    boxes, row = np.float32([[0, 0, 9, 9, 20], [0, 0, 1, 1, 5]]), section.row("NMSBoxesRotated")
    given = {"boxes": boxes, "scores": np.float32([2, 1]), "s": 0.0, "t": 0.9, "k": 2}
    assert (list(row.theirs(**given)), row.ours(**given).tolist()) == ([0], [0, 1])


@section.recipes("cv2.resize")
@section.pins("by up to 1")
@resizes
def test_resize_recipes(row, before, size, scale):
    before = (2 * size[0], 3 * size[1]) if "whole factors" in row.text else before
    for image in (normal(*before, 3), pixels(*before, 3)):
        given = {"image": image, "x": image[None], "h": size[0], "w": size[1], "s": scale}
        row.check(assert_close_or_within_one, **given)


@section.recipes("cv2.remap")
def test_remap_recipes(row):
    for image in (normal(6, 7, 3), pixels(6, 7, 3)):
        given = {"image": image, "x": image[None], "xy": 3 + 3 * normal(9, 4, 2)}
        row.check(assert_close_or_within_one, colour=(1, 2, 114), **given)


def test_unaligned_reflection():
    image, xy = normal(6, 7, 3), 3 + 3 * normal(9, 4, 2)
    ours = jdnn.grid_sample(image[None], xy[None], coordinates="pixels", padding_mode="reflection")
    theirs = cv2.remap(image, xy, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    assert_close_or_within_one(ours, theirs)


@section.recipes("cv2.warpAffine")
def test_warp_affine_recipe(row):
    image, m = normal(6, 7, 3), cv2.getRotationMatrix2D((3, 2), 25, 1.3)
    row.check(assert_close_or_within_one, image=image, x=image[None], m=m, h=9, w=4)


@section.pins("1/32 of a pixel")
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5])
def test_remap_rounds_positions(channels):
    row, image, xy = section.row("borderValue"), normal(6, 7, channels), 3 + 3 * normal(9, 4, 2)
    read = xy if channels in (1, 3, 4) else np.round(32 * xy) / 32
    ours = np.asarray(row.ours(x=image[None], xy=read, colour=0))
    assert_close_or_within_one(ours, row.theirs(image=image, xy=xy, colour=0))


@section.pins("ignores `fx`")
def test_scales_are_ignored_if_no_size_changes():
    row, given = section.row("fx=s"), {"image": ramp(10)[0], "x": ramp(10), "s": 1.04}
    assert_row(row.theirs(**given), range(10))
    assert_row(row.ours(**given), [0, 0.94, 1.9])


@section.pins("takes the neighbour")
@pytest.mark.parametrize(
    ("flag", "before", "after"), [("INTER_NEAREST)", 14, 18), ("INTER_NEAREST_EXACT", 4, 6)]
)
def test_nearest_ties(flag, before, after):
    assert_one_neighbour(section.row(flag), image=ramp(before)[0], x=ramp(before), h=1, w=after)


@section.pins("INTER_AREA")
def test_area_at_a_fractional_factor():
    row, image = section.row("INTER_AREA"), np.float32([0, 3, 0]).reshape(1, 3, 1)
    assert_row(row.theirs(image=image, h=1, w=2), [1, 1])
    assert_row(row.ours(x=image[None], h=1, w=2), [1.5, 1.5])
