import dataclasses

from jdnn.geometry.image_filters import Method


@dataclasses.dataclass(frozen=True)
class ResizeImageOptions:
    method: Method
    width_first: bool  # Whether uint8 takes that order at every shape.
