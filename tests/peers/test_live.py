"""Values and gradients on seeded random shapes, against the libraries that users port from."""

import ctypes
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.ops

import jdnn
from benchmarks.peers import openvino_runner, to_numpy, torch_runner
from benchmarks.sampling import torch_attention
from tests import random_calls
from tests.examples import channels_first
from tests.random_calls import Chooser, Data
from tests.support import assert_close, step

seeds = pytest.mark.parametrize("seed", range(8))
FIRST = {"layout": "channels_first"}


def draw(maker, seed, dtype=np.float32):
    """A random call's options, and its arrays as the peers hold them."""
    call = maker(Chooser([seed, 5]))
    return call.options, list(map(channels_first, call.draw(Data(seed, dtype)), call.kinds))


def assert_matches_torch(ours, theirs, arrays, wrt):
    y, cotangent, gradients = step(ours, arrays, wrt)
    expected = torch_runner(theirs, arrays, gradients=wrt, cotangent=np.asarray(cotangent))()
    for got, want in zip([y, *gradients], map(to_numpy, expected), strict=True):
        # PyTorch's own rounding can leave a speck where the exact gradient is 0.
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-10 * max(np.abs(want).max(), 1))


@seeds
def test_deform_conv_with_torchvision(seed, x64):
    options, arrays = draw(random_calls.deform_conv, seed, np.float64)
    (top, bottom), (left, right) = options["padding"]
    steps = {key: options[key] for key in ("stride", "dilation")}

    def theirs(x, offset, weight, bias, mask):
        padded = F.pad(x, (left, right, top, bottom))
        return torchvision.ops.deform_conv2d(padded, offset, weight, bias, mask=mask, **steps)

    def ours(*arrays):
        return jdnn.deform_conv(
            *arrays[:4], mask=arrays[4], padding=options["padding"], **steps, **FIRST
        )

    assert_matches_torch(ours, theirs, arrays, range(5))


@seeds
def test_deform_conv_with_openvino(seed):
    options, (x, offset, weight, _, mask) = draw(random_calls.deform_conv, seed)

    def graph(opset, x, offset, weight, mask):
        begin, end = np.transpose(options["padding"]).tolist()
        return opset.deformable_convolution(
            *(x, offset, weight, options["stride"], begin, end, options["dilation"], mask),
            group=x.shape[1] // weight.shape[1],
            deformable_group=mask.shape[1] // (weight.shape[2] * weight.shape[3]),
            bilinear_interpolation_pad=options["border"] == "zeros",
        )

    (expected,) = openvino_runner(graph, (x, offset, weight, mask))()
    assert_close(jdnn.deform_conv(x, offset, weight, mask=mask, **options, **FIRST), expected)


def upright(rois):
    """The peers refuse some inverted boxes."""
    return np.c_[
        rois[:, :1], np.minimum(rois[:, 1:3], rois[:, 3:]), np.maximum(rois[:, 1:3], rois[:, 3:])
    ]


@seeds
def test_roi_align_with_torchvision(seed, x64):
    options, (x, rois) = draw(random_calls.roi_align, seed, np.float64)
    del options["reduce"]
    ours, theirs = (
        partial(jdnn.roi_align, **options, **FIRST),
        partial(torchvision.ops.roi_align, **options),
    )
    assert_matches_torch(ours, theirs, [x, upright(rois)], [0])


@seeds
def test_roi_align_with_openvino(seed):
    options, (x, rois) = draw(random_calls.roi_align, seed)
    # OpenVINO's maximum never goes below 0.
    x, rois, ratio = np.abs(x), upright(rois), max(options["sampling_ratio"], 0)
    modes = (
        {"mean": "avg", "max": "max"}[options["reduce"]],
        ("asymmetric", "half_pixel_for_nn")[options["aligned"]],
    )

    def graph(opset, *inputs):
        return opset.roi_align(
            *inputs, *options["output_size"], ratio, options["spatial_scale"], *modes
        )

    (expected,) = openvino_runner(graph, (x, rois[:, 1:], rois[:, 0].astype(np.int32)))()
    assert_close(jdnn.roi_align(x, rois, **options, **FIRST), expected)


@seeds
def test_roi_pool_with_torchvision(seed):
    choose = Chooser(seed)
    x = np.round(Data(seed).finite(2, choose.channels(), 130, 70))  # Full of ties.
    rois = np.float32([[choose(0, 1), *choose.between(-40, 280, 4)] for _ in range(40)])
    options = {"output_size": (7, choose.between(1, 7)), "spatial_scale": 0.5}
    y, cotangent, (gradient,) = step(
        partial(jdnn.roi_pool, bin_edges="float32", **options, **FIRST), [x, rois], [0]
    )
    theirs = partial(torchvision.ops.roi_pool, **options)
    expected = torch_runner(theirs, [x, rois], gradients=[0], cotangent=np.asarray(cotangent))()
    np.testing.assert_array_equal(y, expected[0])
    assert_close(gradient, expected[1])


@seeds
def test_roi_pool_with_openvino(seed):
    options, (x, rois) = draw(random_calls.roi_pool, seed)
    options.pop("bin_edges", None)
    rois[len(rois) // 2 + 1 :: 2, 0] = -1

    def graph(opset, x, rois):
        settings = (
            options["output_size"],
            options.get("spatial_scale", 1.0),
            options.get("method", "max"),
        )
        return opset.roi_pooling(x, rois, *settings)

    (expected,) = openvino_runner(graph, (x, rois))()
    assert_close(jdnn.roi_pool(x, rois, end_marker=True, **options, **FIRST), expected)


@seeds
@pytest.mark.parametrize("route", [None, "xla"])
def test_conv_transpose_with_pytorch(seed, route, x64):
    options, arrays = draw(random_calls.conv_transpose, seed, np.float64)
    options["padding"] = [low for low, _ in options["padding"]]
    theirs = partial(getattr(F, f"conv_transpose{arrays[0].ndim - 2}d"), **options)
    assert_matches_torch(
        partial(jdnn.conv_transpose, implementation=route, **options, **FIRST),
        theirs,
        arrays,
        range(3),
    )


ANTIALIASED = {"antialias": True, "exclude_outside": True, "cubic_a": -0.5}
# PyTorch's rank and options, and jdnn's: the rows of docs/porting.md.
INTERPOLATE = [
    (
        1,
        {"mode": "nearest"},
        {"method": "nearest", "coordinates": "asymmetric", "rounding": "floor"},
    ),
    (3, {"mode": "nearest-exact"}, {"method": "nearest"}),
    (1, {"mode": "linear"}, {}),
    (2, {"mode": "bilinear", "align_corners": True}, {"coordinates": "align_corners"}),
    (3, {"mode": "trilinear"}, {}),
    (2, {"mode": "bicubic"}, {"method": "cubic"}),
    (2, {"mode": "bilinear", "antialias": True}, ANTIALIASED),
    (2, {"mode": "bicubic", "antialias": True}, {"method": "cubic", **ANTIALIASED}),
]


@pytest.mark.parametrize("scale", [None, 1.7, 0.4])
@pytest.mark.parametrize(("rank", "theirs", "ours"), INTERPOLATE)
def test_resample_with_pytorch(rank, theirs, ours, scale, x64):
    choose = Chooser([rank, len(str(theirs))])
    x = Data(rank, np.float64).finite(2, 3, *choose.between(5, 13, rank))
    size = None if scale else choose.between(2, 19, rank)
    ours = partial(jdnn.resample, size=size, scale=scale, **ours, **FIRST)
    assert_matches_torch(
        ours, partial(F.interpolate, size=size, scale_factor=scale, **theirs), [x], [0]
    )


@pytest.mark.parametrize("seed", range(20))
def test_grid_sample_with_pytorch(seed, x64):
    options, arrays = draw(random_calls.grid_sample, seed, np.float64)
    ours = partial(jdnn.grid_sample, **options, **FIRST)
    mode = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}[options.pop("method")]
    assert_matches_torch(ours, partial(F.grid_sample, mode=mode, **options), arrays, range(2))


@seeds
def test_deform_attention_with_pytorch(seed, x64):
    options, arrays = draw(random_calls.deform_attention, seed, np.float64)
    ours, theirs = (
        lambda value, *rest, f=f: f(value, options["spatial_shapes"], *rest)
        for f in (jdnn.deform_attention, torch_attention)
    )
    assert_matches_torch(ours, theirs, arrays, range(3))


def test_a_buffer_that_onednn_wrote():
    """PyTorch hands out the address of weights that oneDNN has reordered for its own kernels."""
    weight = torch.arange(32 * 48 * 9, dtype=torch.float32).reshape(32, 48, 3, 3)
    reordered = torch._C._nn.mkldnn_reorder_conv2d_weight(weight.to_mkldnn())
    written = ctypes.string_at(torch.ops.mkldnn.data_ptr(reordered), weight.nbytes)
    tags = [f"OIhw{n}i{n}o" for n in (4, 8, 16)] + [f"Ohwi{n}o" for n in (8, 16, 32)]
    opened = (jdnn.Blocked(np.frombuffer(written, np.float32), tag, weight.shape) for tag in tags)
    assert sum(np.array_equal(jdnn.from_blocked(b, **FIRST), weight) for b in opened) == 1
