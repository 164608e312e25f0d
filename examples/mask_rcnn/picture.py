"""Draws detections on their photo."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .model import Detections

GOLDEN_RATIO = 1.618  # Hues this far apart stay distinct for longest.


def captions(found: Detections, names: Sequence[str] = ()) -> list[str]:
    """One for each detection, and none for the padding."""
    return [
        f"{names[label] if names else f'class {label}'} {score:.0%}"
        for label, score in zip(found.labels.tolist(), found.scores.tolist(), strict=True)
        if label > 0
    ]


def draw(photo: np.ndarray, found: Detections, texts: Sequence[str]) -> Image.Image:
    """Shows as many detections as there are texts, with the best on top."""
    picture, boxes, masks = Image.fromarray(photo), found.boxes.tolist(), np.asarray(found.masks)
    pen, line = ImageDraw.Draw(picture), max(1, max(picture.size) // 400)
    font = ImageFont.load_default(max(10, 8 * line))
    for k, text in reversed(list(enumerate(texts))):
        colour = tuple(int(255 * v) for v in colorsys.hsv_to_rgb(k * GOLDEN_RATIO % 1, 0.7, 1))
        picture.paste(colour, mask=Image.fromarray(np.uint8(masks[k] > 0.5) * 128))
        pen.rectangle(boxes[k], outline=colour, width=line)
        pen.rectangle(pen.textbbox(boxes[k][:2], text, font, "lt"), fill=colour)
        pen.text(boxes[k][:2], text, fill="black", font=font, anchor="lt")
    return picture
