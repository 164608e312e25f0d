"""Overlap, suppression and mask pasting."""

import itertools
import math

import numpy as np


def crowd(count, seed=0, extent=40, whole=False):
    """Boxes that overlap a lot. With `whole` corners many IoUs are equal, and some boxes empty."""
    rng = np.random.default_rng([seed, count])
    start = rng.uniform(-2, extent, (count, 2))
    boxes = np.hstack([start, start + rng.uniform(0.3, 12, (count, 2))])
    return (boxes.round() if whole else boxes).astype(np.float32)


def _iou(a, b):
    if any(map(math.isnan, a + b)):
        return math.nan
    width, height = (min(a[k + 2], b[k + 2]) - max(a[k], b[k]) for k in range(2))
    if width <= 0 or height <= 0:
        return 0.0
    areas = sum((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in (a, b))
    return width * height / (areas - width * height)


def _floats(array):
    return np.asarray(array).astype(np.float64).tolist()


def box_iou(a, b):
    pairs = itertools.product(_floats(a), _floats(b))
    return np.reshape(list(itertools.starmap(_iou, pairs)), (len(a), len(b)))


def nms(boxes, scores, iou_threshold, *, max_output, classes=None, score_threshold=-math.inf):
    boxes, scores, kept = _floats(boxes), _floats(scores), []
    classes = [0] * len(boxes) if classes is None else np.asarray(classes).tolist()
    candidates = [k for k, score in enumerate(scores) if score > score_threshold]
    for k in sorted(candidates, key=lambda k: -scores[k]):
        rivals = (boxes[j] for j in kept if classes[j] == classes[k])
        if not any(_iou(rival, boxes[k]) > iou_threshold for rival in rivals):
            kept.append(k)
    return np.int32((kept + [-1] * max_output)[:max_output])


def _stretch(low, high, side, padding, pixels):
    """[pixels, side]: the weight of each pixel of a mask in each pixel of the image."""
    padded = side + 2 * padding
    centre, reach = (low + high) / 2, (high - low) / 2 * (padded / side)
    first, last = int(centre - reach), int(centre + reach)
    weights = np.zeros((pixels, padded))
    for pixel in range(max(first, 0), min(last + 1, pixels)):
        position = min(
            max((pixel - first + 0.5) * padded / (last - first + 1) - 0.5, 0), padded - 1
        )
        weights[pixel] = np.maximum(1 - abs(np.arange(padded) - position), 0)
    return weights[:, padding : padding + side]


def paste_masks(masks, boxes, size, *, padding=1):
    out = np.full((len(masks), *size), np.nan)
    for image, mask, box in zip(out, _floats(masks), _floats(boxes), strict=True):
        if np.isfinite(box).all():
            rows, columns = (_stretch(*box[k::2], len(mask), padding, size[1 - k]) for k in (1, 0))
            image[...] = rows @ mask @ columns.T
    return out
