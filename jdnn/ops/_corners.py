"""The argument that `nms`, `box_iou` and `paste_masks` share."""

from jax import Array

from jdnn import checks


def read_corners(name: str, value: object) -> Array:
    """Floats [N, 4]. An empty list has no boxes."""
    boxes = checks.real(name, value)
    boxes = boxes.reshape(0, 4) if boxes.shape == (0,) else boxes
    if boxes.shape[1:] != (4,):
        hint = "; jax.vmap takes a batch" if boxes.ndim > 2 else ""
        raise ValueError(
            f"{name} has shape {boxes.shape}, but must be [N, 4]: x1, y1, x2, y2{hint}"
        )
    return boxes
