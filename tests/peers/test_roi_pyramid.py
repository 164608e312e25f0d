"""`multiscale_roi_align` against torchvision's `MultiScaleRoIAlign`."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
from torchvision.ops.poolers import LevelMapper, MultiScaleRoIAlign

from jdnn import multiscale_roi_align
from jdnn.geometry.roi_levels import choose_levels
from tests.rounding import assert_same_up_to_rounding
from tests.support import normal, step


def correctly_rounded(function, x):
    return torch.from_numpy(function(x.double().numpy())).to(x.dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("size", "level"), [(224, 4), (100, 2), (57, 6)])
def test_every_area_near_a_boundary_gets_torchvisions_level(size, level, dtype, monkeypatch):
    numbers, bits = range(9), f"i{np.dtype(dtype).itemsize}"
    edges = dtype([(size * 2.0 ** (k - level - 1e-6)) ** 2 for k in numbers])
    areas = (edges.view(bits)[:, None] + np.arange(-200, 200, dtype=bits)).view(dtype).ravel()
    corners = np.zeros((len(areas), 4), dtype)
    corners[:, 2], corners[:, 3] = areas, 1
    with jax.enable_x64(dtype == np.float64):
        got, _ = jax.jit(lambda c: choose_levels(c[:, 2:], numbers, size, level))(corners)
    got, mapper = np.ravel(got), LevelMapper(0, 8, size, level)
    boxes = [torch.from_numpy(corners)]

    # PyTorch's last bit depends on the processor: on Zen 5, one float32 root in six is off.
    boundaries = areas[1:][np.diff(got) > 0]
    for area in areas[got != mapper(boxes).numpy()]:
        assert np.abs(area / boundaries - 1).min() < 1e-6

    monkeypatch.setattr(torch, "sqrt", partial(correctly_rounded, np.sqrt))
    monkeypatch.setattr(torch, "log2", partial(correctly_rounded, np.log2))
    np.testing.assert_array_equal(got, mapper(boxes))


@pytest.mark.parametrize("sampling_ratio", [2, pytest.param(0, marks=pytest.mark.exhaustive)])
def test_values_and_gradients(sampling_ratio):
    strides, rng = (4, 8, 16, 32), np.random.default_rng(0)
    levels = [normal(2, 5, 512 // stride, 640 // stride) for stride in strides]
    start = rng.uniform(-20, 400, (2, 40, 2))
    sides = 2 ** rng.uniform(4, 9.5, (2, 40, 1)) * rng.uniform(0.7, 1.4, (2, 40, 2))
    sides[0, :5] = [(112, 112), (224, 224), (448, 448), (0, 30), (-30, 30)]
    corners = list(np.concatenate([start.round(), start.round() + sides], -1, dtype=np.float32))

    align = partial(
        multiscale_roi_align,
        spatial_scales=[1 / stride for stride in strides],
        sampling_ratio=sampling_ratio,
        layout="channels_first",
    )
    y, cotangent, gradients = step(lambda *maps: align(maps, corners, 7), levels, range(4))

    def theirs(corners, cotangent, *levels):
        maps = {str(k): torch.tensor(x, requires_grad=True) for k, x in enumerate(levels)}
        pooler = MultiScaleRoIAlign(list(maps), 7, sampling_ratio)
        y = pooler(maps, list(torch.from_numpy(corners)), [(512, 640)] * 2)
        y.backward(torch.tensor(cotangent))
        return [y.detach(), *(x.grad for x in maps.values())]

    arrays, scales = [np.stack(corners), np.asarray(cotangent), *levels], np.abs(corners)
    scales[0, :3] = 0  # These lie on the edges between levels, and must get the same ones.
    dtypes = [np.float32] * 5
    played = {"values": range(1, 6), "nudges": {0: scales}}
    assert_same_up_to_rounding([y, *gradients], theirs(*arrays), dtypes, theirs, arrays, **played)
