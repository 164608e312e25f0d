"""OpenVINO's CPU plugin: the page's recipes, and seeded random shapes."""

import numpy as np
import openvino
import pytest
from openvino import opset15

import jdnn
from benchmarks.peers import openvino_binary_conv, openvino_runner
from tests import random_calls
from tests.peers.data import draw, rois_of_all_sizes, upright
from tests.peers.page import Each, Section, assert_padded, resizes
from tests.reference import rotated_crowd
from tests.roi_support import random_rotated_boxes
from tests.support import HOST, assert_close, normal

seeds = pytest.mark.parametrize("seed", range(5))
FIRST = {"layout": "channels_first"}
ONES, ZEROS = [1, 1], [0, 0]


def run(operation, arrays, *settings, **named):
    def graph(opset, *inputs):
        return getattr(opset, operation)(*inputs, *settings, **named)

    return openvino_runner(graph, arrays)()[0].copy()


def deformable_convolution(x, offset, w, mask, **named):
    def graph(opset, x, offset, w, mask):
        return opset.deformable_convolution(x, offset, w, ONES, ZEROS, ZEROS, ONES, mask, **named)

    return openvino_runner(graph, (x, offset, w, mask))()[0].copy()


def roi_align(x, boxes, index, size, mode, aligned_mode, sampling_ratio, spatial_scale):
    settings = *size, sampling_ratio, spatial_scale, mode, aligned_mode
    return run("roi_align", (x, boxes, index), *settings)


def roi_align_rotated(x, boxes, index, size, **named):
    def graph(_, *inputs):
        return opset15.roi_align_rotated(*inputs, *size, **named)

    return openvino_runner(graph, (x, boxes, index))()[0].copy()


def nms_rotated(boxes, scores, count, *thresholds, clockwise):
    def graph(opset, *inputs):
        limits = np.int32(count), *np.float32(thresholds)
        return opset.nms_rotated(*inputs, *limits, clockwise=clockwise).output(0)

    return openvino_runner(graph, (boxes, scores))()[0].copy()


def interpolate(x, size, mode, **named):
    return run("interpolate", [x], np.array(size), mode, "sizes", axes=np.array([2, 3]), **named)


def fake_quantize(x, low, high, *outputs, levels):
    """The plugin crashes on this layer alone, so its bits are read through a binary convolution."""
    assert low is high and outputs == (0, 1) and levels == 2
    mixing = 2 * np.eye(x.shape[1]) - 1
    y = binary_convolution(x, mixing[:, :, None, None], threshold=low)
    return np.einsum("co,nohw->nchw", np.linalg.inv(mixing), y) > 0


def binary_convolution(x, w, **options):
    return openvino_binary_conv(x, w, **options)()[0].copy()


names = {
    "DeformableConvolution": deformable_convolution,
    "ROIPooling": lambda x, rois, *settings: run("roi_pooling", (x, rois), *settings),
    "ROIAlign": roi_align,
    "ROIAlignRotated": roi_align_rotated,
    "NMSRotated": nms_rotated,
    "ConvolutionBackpropData": lambda *arrays, strides: run(
        "convolution_backprop_data", arrays, strides
    ),
    "GroupConvolutionBackpropData": lambda *arrays, strides: run(
        "group_convolution_backprop_data", arrays, strides
    ),
    "Interpolate": interpolate,
    "FakeQuantize": fake_quantize,
    "BinaryConvolution": binary_convolution,
}
section = Section("OpenVINO", names, channels_first=True)


@section.recipes("DeformableConvolution")
def test_deform_conv_recipes(row):
    offset, mask = 2 * normal(2, 18, 5, 7), normal(2, 9, 5, 7)
    row.check(x=normal(2, 4, 7, 9), offset=offset, w=normal(6, 4, 3, 3), mask=mask)


def test_deformable_convolution_v1():
    x, offset, w = normal(2, 4, 7, 9), 2 * normal(2, 18, 5, 7), normal(6, 4, 3, 3)

    def graph(_, *inputs):
        return openvino.opset1.deformable_convolution(*inputs, ONES, ZEROS, ZEROS, ONES)

    ours = section.row("v1").ours(x=x, offset=offset, w=w, mask=None)
    assert_close(ours, openvino_runner(graph, (x, offset, w))()[0])


@section.recipes("ROIPooling")
@pytest.mark.parametrize(("method", "unit"), [("max", 1), ("bilinear", 40)])
def test_roi_pool_recipe(row, method, unit):
    rois = rois_of_all_sizes(30, 40) / np.float32([1, *[unit] * 4])
    rois[-4, 0] = -1
    row.check(x=normal(2, 3, 15, 20), rois=rois, size=[3, 7], s=0.5, method=method)


@section.recipes("ROIAlignRotated")
@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_rotated_roi_align_recipe(row, sampling_ratio):
    rois = random_rotated_boxes(24, 2, 18, 22)
    boxes = np.c_[rois[:, 1:3], abs(rois[:, 3:5]), np.radians(rois[:, 5])]
    options = {"sampling_ratio": sampling_ratio, "spatial_scale": 0.5}
    given = {"boxes": boxes, "index": rois[:, 0].astype(np.int32), "size": (3, 2)}
    row.check(x=normal(2, 3, 9, 11), options=options, **given)


@section.recipes("NMSRotated")
def test_rotated_nms_recipe(row):
    boxes = rotated_crowd(200) * np.float32([1, 1, 1, 1, np.pi / 180])
    row.check(
        assert_padded, boxes=boxes, scores=normal(200), k=Each(9, 200), t=Each(0.1, 0.4), s=0.0
    )


@section.recipes("ROIAlign(")
def test_roi_align_recipes(row):
    rois = rois_of_all_sizes(30, 40)
    options = Each(*({"sampling_ratio": ratio, "spatial_scale": 0.5} for ratio in (0, 2)))
    index = rois[:, 0].astype(np.int32)
    row.check(x=normal(2, 3, 15, 20), boxes=rois[:, 1:], index=index, size=(3, 7), options=options)


@section.recipes("ConvolutionBackpropData")
def test_conv_transpose_recipes(row):
    w = normal(2, 2, 3, 3, 4) if "Group" in row.text else normal(4, 3, 3, 4)
    row.check(x=normal(2, 4, 5, 6), w=w, s=[2, 3])


@section.recipes("Interpolate")
@resizes
def test_interpolate_recipes(row, before, size, scale):
    coordinates = Each("half_pixel", "align_corners", "asymmetric")
    row.check(x=normal(2, 3, *before), size=size, c=coordinates, a=-0.6)


@section.recipes("FakeQuantize")
def test_binarize_recipe(row):
    x, threshold = normal(2, 16, 5, 6), normal(16)
    x[:, :, 0, 0] = threshold
    row.check(np.testing.assert_array_equal, x=x, t=threshold)


@section.recipes("BinaryConvolution")
def test_binary_conv_recipe(row):
    options = Each(*({"padding": 1, "pad_value": value} for value in (0, 1, -1)))
    row.check(x=normal(2, 16, 5, 6), w=normal(8, 16, 3, 3), options=options)


@section.pins("ignores `antialias=True`")
@pytest.mark.parametrize(("mode", "method"), [("linear_onnx", "linear"), ("cubic", "cubic")])
def test_antialias_is_ignored(mode, method):
    x = np.float32(np.arange(16) >= 6).reshape(1, 1, 1, 16)
    theirs = interpolate(x, (1, 5), mode, antialias=True)
    assert_close(jdnn.resample(x, (1, 5), method=method, **FIRST), theirs)
    error = np.abs(jdnn.resample(x, (1, 5), method=method, antialias=True, **FIRST) - theirs)
    assert round(float(error.max()), 1) == 0.2


@section.pins("1 for NaN")
def test_binarizing_nan():
    x, w = np.full((1, 16, 2, 2), np.nan, np.float32), np.ones((8, 16, 1, 1), np.float32)
    row, given = section.row("BinaryConvolution"), {"x": x, "w": w, "options": {}}
    theirs = 16 if HOST.vector_bytes == 64 else -16  # OpenVINO's AVX2 kernel compares otherwise.
    assert (row.theirs(**given) == theirs).all() and (row.ours(**given) == -16).all()


@seeds
def test_deform_conv_on_random_shapes(seed):
    options, (x, offset, weight, _, mask) = draw(random_calls.deform_conv, seed, ranks=[2])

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


@seeds
def test_roi_align_on_random_shapes(seed):
    options, (x, rois) = draw(random_calls.roi_align, seed, ranks=[2], rotated=[False])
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
def test_roi_pool_on_random_shapes(seed):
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
