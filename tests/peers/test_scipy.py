"""SciPy's `map_coordinates`."""

import jax.scipy.ndimage
import numpy as np
import pytest
from scipy.ndimage import map_coordinates

import jdnn
from tests.peers.data import pixels
from tests.peers.page import Section, assert_row
from tests.support import assert_close, normal

section = Section("SciPy", {"map_coordinates": map_coordinates})
ROW = np.float32([[10, 20, 40]])


def variables(volume, positions):
    grid = np.stack(positions[::-1], -1)[None]
    return {"volume": volume, "positions": positions, "x": volume[None, ..., None], "grid": grid}


def assert_same_volume(ours, theirs):
    assert ours.dtype == theirs.dtype
    assert_close(ours[0, ..., 0], theirs)


@section.recipes("map_coordinates")
@pytest.mark.parametrize("sizes", [(5, 6), (4, 5, 3)])
def test_recipes(row, sizes):
    volume = pixels(*sizes) if "order=0" in row.text else normal(*sizes)
    given = variables(volume, 2 + 2 * normal(len(sizes), *sizes))
    row.check(assert_same_volume, v=255, **given)


def test_mirror():
    given = variables(normal(5, 6), 2 + 4 * normal(2, 5, 6))
    options = {"coordinates": "pixels", "padding_mode": "reflection", "align_corners": True}
    theirs = map_coordinates(given["volume"], given["positions"], order=1, mode="mirror")
    assert_same_volume(jdnn.grid_sample(given["x"], given["grid"], **options), theirs)


@section.pins('default `mode="constant"`')
def test_constant_does_not_blend():
    positions = np.float32([[[0]], [[-0.25]]])
    assert_row(map_coordinates(ROW, positions, order=1, cval=2), [2])
    assert_row(jax.scipy.ndimage.map_coordinates(ROW, positions, order=1, cval=2), [8])
    assert_row(section.row('order=1, mode="grid').ours(v=2, **variables(ROW, positions)), [8])


@section.pins("rounds halves up")
def test_ties():
    row, given = section.row("order=0"), variables(ROW, np.float32([[[0, 0]], [[0.5, 1.5]]]))
    assert_row(row.theirs(v=0, **given), [20, 40])
    assert_row(row.ours(v=0, **given), [10, 40])
