"""`nms`, `box_iou` and `paste_masks` against torchvision, where it has an answer."""

import numpy as np
import pytest
import torch
from torchvision import ops
from torchvision.models.detection.roi_heads import paste_masks_in_image

import jdnn
from tests.reference import crowd
from tests.support import assert_close, both_routes, normal, step

# A fused product and sum would change a last bit, and only the optimiser fuses them.
pytestmark = pytest.mark.usefixtures("optimised")
tensor = torch.from_numpy


def test_box_iou_has_the_same_bits_and_gradients():
    arrays = [crowd(300), crowd(211)]
    tensors = [tensor(array).requires_grad_() for array in arrays]
    expected = ops.box_iou(*tensors)
    np.testing.assert_array_equal(jdnn.box_iou(*arrays), expected.detach())
    _, cotangent, gradients = step(jdnn.box_iou, arrays, (0, 1))
    expected.backward(tensor(np.array(cotangent)))
    for gradient, each in zip(gradients, tensors, strict=True):
        assert_close(gradient, each.grad)


@both_routes
def test_nms_and_batched_nms(route):
    count = 1100  # With fewer, batched_nms moves each class's boxes apart, which rounds them.

    def kept(*arguments, classes):
        got = jdnn.nms(*arguments, max_output=count, classes=classes, implementation=route)
        return [index for index in got.tolist() if index >= 0]

    for seed, threshold in enumerate([0.0, 0.1, 0.2, 0.3, 1 / 3, 0.4, 0.5, 0.6, 0.7, 1.0] * 2):
        boxes, rng = crowd(count, seed, extent=20, whole=seed < 10), np.random.default_rng(seed)
        scores, classes = np.float32(rng.permutation(count)), rng.integers(0, 5, count)
        expected = ops.batched_nms(*map(tensor, (boxes, scores, classes)), threshold)
        assert kept(boxes, scores, threshold, classes=classes) == expected.tolist()
        scores //= 9  # Ties.
        expected = ops.nms(tensor(boxes), tensor(scores), threshold)
        assert kept(boxes, scores, threshold, classes=0 * classes) == expected.tolist()


@both_routes
def test_nms_decides_on_the_same_last_bit(route):
    pairs, scores = crowd(600, extent=1).reshape(-1, 2, 4), np.float32([2, 1])
    for pair in pairs:
        iou = ops.box_iou(tensor(pair), tensor(pair))[0, 1].item()
        for threshold in (iou, iou * (1 - 1e-12)):
            expected = ops.nms(tensor(pair), tensor(scores), threshold).tolist()
            got = jdnn.nms(pair, scores, threshold, max_output=2, implementation=route)
            assert got.tolist() == [*expected, -1][:2]


@both_routes
@pytest.mark.parametrize("padding", [1, pytest.param(0, marks=pytest.mark.exhaustive)])
def test_paste_masks(route, padding):
    """Boxes of 28·k pixels grow by whole pixels, so that a last bit decides their edges."""
    rng, size, masks = np.random.default_rng(0), (150, 210), normal(200, 28, 28)
    start = rng.integers(-5, 140, (200, 2))
    boxes = np.float32(np.hstack([start, start + 28 * rng.integers(1, 9, (200, 2))]))
    boxes[:80] = 3 * crowd(80) + 6

    def paste(masks):
        return jdnn.paste_masks(masks, boxes, size, padding=padding, implementation=route)

    y, cotangent, (gradient,) = step(paste, [masks], [0])
    theirs = tensor(masks).requires_grad_()
    expected = paste_masks_in_image(theirs[:, None], tensor(boxes), size, padding)[:, 0]
    expected.backward(tensor(np.array(cotangent)))
    assert_close(y, expected.detach())
    assert_close(gradient, theirs.grad)
