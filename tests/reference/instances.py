"""Overlap, suppression and mask pasting."""

import cmath
import itertools
import math

import numpy as np


def crowd(count, seed=0, extent=40, whole=False):
    """Boxes that overlap a lot. With `whole` corners many IoUs are equal, and some boxes empty."""
    rng = np.random.default_rng([seed, count])
    start = rng.uniform(-2, extent, (count, 2))
    boxes = np.hstack([start, start + rng.uniform(0.3, 12, (count, 2))])
    return (boxes.round() if whole else boxes).astype(np.float32)


def rotated_crowd(count, seed=0, extent=40):
    """Centres, sizes and angles of boxes that overlap a lot."""
    rng = np.random.default_rng([seed, count])
    low, high = (0, 0, 0.3, 0.3, -360), (extent, extent, 14, 14, 360)
    return rng.uniform(low, high, (count, 5)).astype(np.float32)


def _iou(a, b):
    if any(map(math.isnan, a + b)):
        return math.nan
    if len(a) == 5:
        return _rotated_iou(a, b)
    rank = len(a) // 2
    shared = [min(a[k + rank], b[k + rank]) - max(a[k], b[k]) for k in range(rank)]
    if min(shared) <= 0:
        return 0.0
    areas = sum(math.prod(box[k + rank] - box[k] for k in range(rank)) for box in (a, b))
    return math.prod(shared) / (areas - math.prod(shared))


def outline(box, origin=0j):
    """A rotated box's corners as complex numbers, in the order that gives a positive area."""
    x, y, width, height, degrees = box
    turn, centre = cmath.rect(1, -math.radians(math.fmod(degrees, 360))), complex(x, y) - origin
    signs = (1, 1), (-1, 1), (-1, -1), (1, -1)
    return [centre + turn * complex(i * width, j * height) / 2 for i, j in signs]


def _edges(polygon):
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)


def _cross(a, b):
    return (a.conjugate() * b).imag


def _rotated_iou(a, b):
    """Sutherland and Hodgman's clipper, and the shoelace formula."""
    if not all(map(math.isfinite, a + b)):
        return math.nan
    if min(a[2:4] + b[2:4]) <= 0 or math.dist(a[:2], b[:2]) > sum(a[2:4] + b[2:4]):
        return 0.0
    polygon, window = (outline(box, complex(*a[:2])) for box in (a, b))
    for start, end in _edges(window):
        kept = []
        for p, q in _edges(polygon):
            at_p, at_q = (_cross(end - start, point - start) for point in (p, q))
            kept += [p] * (at_p >= 0)
            if (at_p >= 0) != (at_q >= 0):
                kept.append(p + (q - p) * (at_p / (at_p - at_q)))
        polygon = kept
    areas = a[2] * a[3], b[2] * b[3]
    shared = min(max(sum(_cross(p, q) for p, q in _edges(polygon)) / 2, 0), *areas)
    return shared / (sum(areas) - shared)


def to_corners(boxes, fmt):
    """Rotated boxes stay as they are."""
    boxes = np.asarray(boxes).astype(np.float64)
    if fmt in ("xyxy", "cxcywhr"):
        return boxes
    start = boxes[..., :2] - boxes[..., 2:] / 2 * (fmt == "cxcywh")
    return np.concatenate([start, start + boxes[..., 2:]], -1)


def _floats(array):
    return np.asarray(array).astype(np.float64).tolist()


def box_iou(a, b, *, fmt="xyxy"):
    if np.ndim(a) > 2:
        return np.stack([box_iou(*pair, fmt=fmt) for pair in zip(a, b, strict=True)])
    pairs = itertools.product(to_corners(a, fmt).tolist(), to_corners(b, fmt).tolist())
    return np.reshape(list(itertools.starmap(_iou, pairs)), (len(a), len(b)))


def nms(
    boxes, scores, iou_threshold, *, max_output, classes=None, score_threshold=-math.inf, fmt="xyxy"
):
    boxes, scores, kept = to_corners(boxes, fmt).tolist(), _floats(scores), []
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
