"""An array with margins that repeat its pixels. They take no memory: row readers look them up."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jdnn.geometry.margins import Margins, PaddingMode, repeated_pixel
from jdnn.pallas.loops import each, within
from jdnn.typing import Index, Shape


def margin_place(k: Index, low: int, size: int) -> Array:
    """Where the k-th pixel of an axis's two margins is, counted from the start of the low one."""
    return jnp.where(k < low, k, k + size).astype(jnp.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Padded:
    """Pixels count from the corner of the margins, and those beyond the margins are outside.

    It stands in for `data`, whose shape and type it has, on the way to a row reader.

    Attributes:
      data: An array, or in a kernel its ref.
      sizes: Its depth, height and width. `margins` has a pair for each.
    """

    data: Any
    mode: PaddingMode = dataclasses.field(metadata={"static": True})
    sizes: Shape = dataclasses.field(metadata={"static": True})
    margins: Margins = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *shape: int | Shape) -> "Padded":
        return dataclasses.replace(self, data=self.data.reshape(*shape))

    def locate(self, depth: Index, row: Index, start: Index) -> tuple[Index, Index, Index]:
        """The row of `data` that holds a run of pixels, and where the run would start in it."""
        return self._pixel(0, depth), self._pixel(1, row), start - self.margins[2][0]

    def each_in_margins(
        self, start: Index, length: int
    ) -> Callable[[Callable[[Array, Array], None]], None]:
        """For each pixel of a run that is in a margin: its place in the run, and its column."""
        (low, high), width = self.margins[2], self.sizes[2]

        def count_before(place: Index) -> Array:
            return jnp.clip(place, 0, low) + jnp.clip(place - low - width, 0, high)

        def decorate(body: Callable[[Array, Array], None]) -> None:
            first = count_before(start).astype(jnp.int32)

            @each(count_before(start + length).astype(jnp.int32) - first, first)
            def visit(k: Index) -> None:
                place = margin_place(k, low, width)
                body(place - start, repeated_pixel(self.mode, place - low, width))

        return decorate

    def _pixel(self, axis: int, place: Index) -> Index:
        (low, high), size = self.margins[axis], self.sizes[axis]
        if low == high == 0:
            return place
        pixel = repeated_pixel(self.mode, jnp.asarray(place, jnp.int32) - low, size)
        return jnp.where(within(place, low + size + high, 0), pixel, size)
