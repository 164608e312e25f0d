"""What a thread of an ROI kernel knows of its bin, and its loops over the bin's samples."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jdnn.geometry.roi_bins import axis_names, rows_and_columns
from jdnn.geometry.roi_search import Steps
from jdnn.pallas.gpu.channels import Channels, Split
from jdnn.pallas.gpu.device import Gpu
from jdnn.pallas.loops import Carry, fold, fold_nested, unsigned
from jdnn.typing import GridPoint, Ref, Refs, Shape, Shaped


def split_for_loads(gpu: Gpu, x: Shaped) -> Split:
    return Split.for_loads(gpu, x.shape[2], x.shape[-1], x.dtype)


def grid_of_bins(out: Shaped, stacks: int, threads: int) -> Shape:
    """For each stack of blocks, so many threads to a bin. They lie in the order of `out`."""
    sets, boxes, _, *bins, _ = out.shape
    return sets, boxes, stacks, *bins, threads


class ThreadBin:
    """A point of a `grid_of_bins`. `refs` are the operands, and `place` is the bin's in its box."""

    def __init__(self, ids: GridPoint, refs: Refs):
        self.refs, self.box, self.place = refs, ids[:2], ids[3:-1]
        self.stack, self.member = ids[2], ids[-1]
        self.axes = axis_names(len(self.place))
        self.image = unsigned(refs["image"][self.box])
        self.runs = self.triples("runs")
        self.counts = [run[2].astype(jnp.int32) for run in self.runs]

    def triple(self, name: str, axis: str) -> list[Array]:
        ref, number = self.refs[f"{name}_{axis}"], self.place[self.axes.index(axis)]
        return list(jnp.unstack(ref[*self.box, number]))

    def triples(self, name: str) -> list[list[Array]]:
        """The "runs" or the "terms" of every axis."""
        return [self.triple(name, axis) for axis in self.axes]

    def load(self, name: str, channels: Channels) -> Array:
        """From an operand that is shaped like `out`."""
        return channels.load(self.refs[name].at[self.box], *self.place)

    def store(self, ref: Ref, channels: Channels, value: Array) -> None:
        channels.store(ref.at[self.box], *self.place, value=value.astype(ref.dtype))

    def read(self, x: Ref, channels: Channels, dtype: np.dtype, row: Array, column: Array) -> Array:
        """A pixel of the box's image."""
        return channels.load(self._rows(x), unsigned(row), unsigned(column)).astype(dtype)

    def add(self, x: Ref, channels: Channels, row: Array, column: Array, value: Array) -> None:
        """Atomically, to a pixel of the box's image."""
        channels.add(self._rows(x), unsigned(row), unsigned(column), value=value)

    def _rows(self, x: Ref) -> Ref:
        tall = x.reshape(*x.shape[:3], *rows_and_columns(x.shape), x.shape[-1])
        return tall.at[self.box[0], self.image]

    def fold_samples(self, step: Callable[[Steps, Carry], Carry], carry: Carry) -> Carry:
        """In row-major order. The runs hold only samples on the map, so no box costs more."""
        return fold_nested([functools.partial(fold, count) for count in self.counts], step, carry)
