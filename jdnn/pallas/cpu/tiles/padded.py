"""An array with margins that repeat its pixels. They take no memory: `read_run` looks them up."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from jdnn.geometry.margins import Margins, PaddingMode, repeated_pixel
from jdnn.pallas.cpu.tiles.runs import Run
from jdnn.pallas.loops import each, within
from jdnn.typing import Index, Shape


def margin_place(k: Index, low: int, size: int) -> Array:
    """Where the k-th pixel of an axis's two margins is, counted from the start of the low one."""
    return jnp.where(k < low, k, k + size).astype(jnp.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Padded:
    """Pixels count from the corner of the margins, and those beyond the margins are outside.

    It stands in for `data`, whose shape and type it has, on the way to `read_run`.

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

    def locate(self, run: Run) -> Run:
        """The same run, counted in `data`. Pixels in the margins of its row are then outside."""
        depth, row = self._pixel(0, run.depth), self._pixel(1, run.row)
        return Run(run.image, depth, row, run.start - self.margins[2][0], run.length)

    def each_in_margins(
        self, run: Run, located: Run
    ) -> Callable[[Callable[[Array, Array], None]], None]:
        """For each pixel of a run that is in a margin: its place in the run, and its column."""
        (low, high), (depths, rows, width) = self.margins[2], self.sizes

        def count_before(place: Index) -> Array:
            count = jnp.clip(place, 0, low) + jnp.clip(place - low - width, 0, high)
            return count.astype(jnp.int32)

        def visit_all(body: Callable[[Array, Array], None]) -> None:
            first = count_before(run.start)

            @each(count_before(run.start + run.length) - first, first)
            def visit(k: Index) -> None:
                place = margin_place(k, low, width)
                body(place - run.start, repeated_pixel(self.mode, place - low, width))

        has_row = pl.when(within(located.depth, depths, 0) & within(located.row, rows, 0))
        return lambda body: has_row(lambda: visit_all(body))

    def _pixel(self, axis: int, place: Index) -> Index:
        (low, high), size = self.margins[axis], self.sizes[axis]
        if low == high == 0:
            return place
        pixel = repeated_pixel(self.mode, jnp.asarray(place, jnp.int32) - low, size)
        return jnp.where(within(place, low + size + high, 0), pixel, size)
