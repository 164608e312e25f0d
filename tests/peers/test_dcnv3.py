"""The page's DCNv3, DCNv4 and D-FINE, against their definitions in plain PyTorch."""

import itertools
import types

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.peers.page import Section
from tests.peers.test_pytorch import assert_matches_torch
from tests.support import normal


def read(image, x, y):
    """Bilinear samples of [N, H, W, D] at the pixel positions [N, A, B], as [N, A, B, D]."""
    _, height, width, _ = image.shape
    grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)
    return F.grid_sample(image.movedim(3, 1), grid, align_corners=False).movedim(1, 3)


def dcnv3(x, offset, mask, kh, kw, sh, sw, ph, pw, dh, dw, groups, depth, scale, remove_center):
    assert not remove_center
    offset = offset.unflatten(3, (groups, kw, kh, 2))
    mask, images = mask.unflatten(3, (groups, kw, kh)), x.split(depth, 3)
    ry, rx = dh * (kh - 1) // 2, dw * (kw - 1) // 2
    rows = torch.arange(offset.shape[1])[:, None] * sh - ph + ry
    columns = torch.arange(offset.shape[2]) * sw - pw + rx
    sums = [0] * groups
    for g, j, i in itertools.product(range(groups), range(kw), range(kh)):
        dx, dy = offset[..., g, j, i, :].unbind(3)
        at = columns + scale * (j * dw - rx + dx), rows + scale * (i * dh - ry + dy)
        sums[g] = sums[g] + mask[..., g, j, i, None] * read(images[g], *at)
    return torch.cat(sums, 3)


def dcnv4(x, offset_mask, kh, kw, *settings):
    """DCNv3, on one array in which group g starts at channel 3·taps·g."""
    *settings, groups, depth, scale, _, remove_center = settings
    starts, taps = range(0, 3 * kh * kw * groups, 3 * kh * kw), kh * kw
    offset = torch.cat([offset_mask[..., k : k + 2 * taps] for k in starts], 3)
    mask = torch.cat([offset_mask[..., k + 2 * taps : k + 3 * taps] for k in starts], 3)
    return dcnv3(x, offset, mask, kh, kw, *settings, groups, depth, scale, remove_center)


def uneven_attention(value, shapes, locations, weights, counts, method):
    levels = value.split([h * w for h, w in shapes], 1)
    level_of_point = np.repeat(range(len(shapes)), counts)
    sums = [0] * value.shape[2]
    for head, (point, level) in itertools.product(range(len(sums)), enumerate(level_of_point)):
        (h, w), (u, v) = shapes[level], locations[:, :, head, point, None].unbind(3)
        at = u * w - 0.5, v * h - 0.5
        if method == "discrete":
            at = (u * w + 0.5).trunc().clamp(0, w - 1), (v * h + 0.5).trunc().clamp(0, h - 1)
        sample = read(levels[level][:, :, head].unflatten(1, (h, w)), *at)[:, :, 0]
        sums[head] = sums[head] + weights[:, :, head, point, None] * sample
    return torch.cat(sums, 2)


names = {"dcnv3_core_pytorch": dcnv3, "deformable_attention_core_func_v2": uneven_attention}
names["DCNv4Function"] = types.SimpleNamespace(apply=dcnv4)
section = Section("DCNv3", names)
section.run_code()


def check_with_gradients(row, given, **options):
    """With JAX's default promotion, as a reader has it."""

    def on(side):
        return lambda *arrays: side(**dict(zip(given, arrays, strict=True)), **options)

    arrays = [normal(*shape, dtype=np.float64) for shape in given.values()]
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        assert_matches_torch(on(row.ours), on(row.theirs), arrays, range(len(arrays)))


@section.recipes("dcnv3")
@pytest.mark.parametrize(("s", "p", "d", "output"), [(1, 1, 1, (7, 9)), (2, 1, 2, (3, 4))])
def test_dcnv3_recipe(row, s, p, d, output, x64):
    shapes = {"x": (2, 7, 9, 8), "offset": (2, *output, 36), "mask": (2, *output, 18)}
    check_with_gradients(row, shapes, k=3, s=s, p=p, d=d, groups=2, depth=4, scale=1.5)


@section.recipes("DCNv4")
def test_dcnv4_recipe(row, x64):
    shapes = {"x": (2, 7, 9, 8), "offset_mask": (2, 7, 9, 56)}  # Padded to a multiple of 8.
    check_with_gradients(row, shapes, k=3, s=1, p=1, d=1, groups=2, depth=4, scale=1.5)


@section.recipes("D-FINE")
@pytest.mark.parametrize("method", ["default", "discrete"])
def test_uneven_attention_recipe(row, method, x64):
    arrays = {"value": (2, 30, 2, 4), "locations": (2, 19, 2, 12, 2), "weights": (2, 19, 2, 12)}
    options = {"shapes": [(4, 5), (2, 3), (2, 2)], "counts": [3, 6, 3], "method": method}
    check_with_gradients(row, arrays, **options)
