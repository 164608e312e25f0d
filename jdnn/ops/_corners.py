"""Boxes as arguments: their formats, and what the forms take in their place."""

from typing import get_args

import jax.numpy as jnp
from jax import Array

from jdnn import checks, foreign
from jdnn.geometry.rotated_overlap import RotatedBox
from jdnn.typing import BoxFormat

ROTATED: BoxFormat = "cxcywhr"
COLUMNS = {
    "xyxy": ("x1", "y1", "x2", "y2"),
    "xywh": ("x1", "y1", "w", "h"),
    "cxcywh": ("cx", "cy", "w", "h"),
    ROTATED: ("cx", "cy", "w", "h", "degrees"),
}
VOLUME_COLUMNS = "x1", "y1", "z1", "x2", "y2", "z2"
ROTATED_HINT = f'; rotated boxes need fmt="{ROTATED}"'


def read_format(fmt: object) -> BoxFormat:
    """In any case, or as a member of torchvision's `BoundingBoxFormat`."""
    formats, names = get_args(BoxFormat), foreign.method_names(fmt)
    found = next((name for name in formats if name in names), fmt)
    checks.choice("fmt", found, formats)
    return found  # type: ignore[return-value]


def read_list(
    name: str, value: object, fmt: BoxFormat, *, batches: bool = False, volumes: bool = True
) -> Array:
    """Floats [N, columns], perhaps after the axes of `batches`. An empty list has no boxes."""
    boxes, lead = checks.real(name, value), "..., N" if batches else "N"
    kinds = [COLUMNS[fmt], *[VOLUME_COLUMNS] * (volumes and fmt == "xyxy")]
    boxes = boxes.reshape(0, len(kinds[0])) if boxes.shape == (0,) else boxes
    is_stack = boxes.ndim > 2 and not batches
    if is_stack or boxes.ndim < 2 or boxes.shape[-1] not in map(len, kinds):
        needs = "; or ".join(f"[{lead}, {len(kind)}]: {', '.join(kind)}" for kind in kinds)
        is_turned = volumes and fmt != ROTATED and boxes.shape[-1:] == (len(COLUMNS[ROTATED]),)
        hint = "; jax.vmap takes a batch" if is_stack else ROTATED_HINT * is_turned
        raise ValueError(f"{name} has shape {boxes.shape}, but must be {needs}{hint}")
    return boxes


def read_corners(name: str, value: object) -> Array:
    """Floats [N, 4]."""
    return read_list(name, value, "xyxy", volumes=False)


def as_corners(boxes: Array, fmt: BoxFormat) -> Array:
    """Upright boxes as "xyxy", rounded as by torchvision's `box_convert`."""
    if fmt == "xyxy":
        return boxes
    point, size = jnp.split(boxes, 2, axis=-1)
    ends = (point, point + size) if fmt == "xywh" else (point - size / 2, point + size / 2)
    return jnp.concatenate(ends, axis=-1)


def as_fields(boxes: Array, fmt: BoxFormat) -> Array:
    """Boxes as `geometry.overlap` takes them."""
    return jnp.stack(RotatedBox.of(boxes), -1) if fmt == ROTATED else as_corners(boxes, fmt)
