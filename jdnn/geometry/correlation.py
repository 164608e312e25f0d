"""The displacements of a cost volume."""

import dataclasses

import numpy as np

from jdnn.typing import Shape


@dataclasses.dataclass(frozen=True)
class Displacements:
    """Along y and along x, every multiple of the dilation from -radius to radius times it."""

    radii: Shape
    dilations: Shape

    @property
    def counts(self) -> Shape:
        return tuple(2 * radius + 1 for radius in self.radii)

    def listed(self, sizes: Shape) -> np.ndarray:
        """int32 [2, displacements], with y slowest. One that passes the map's size stops there."""
        axes = zip(self.radii, self.dilations, sizes, strict=True)
        steps = [
            np.clip(np.arange(-r, r + 1) * dilation, -size, size) for r, dilation, size in axes
        ]
        return np.reshape(np.meshgrid(*steps, indexing="ij"), (2, -1)).astype(np.int32)
