"""Kernels that are ready to run, so that one call can run those of all the levels of a pyramid."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.device import Varying
from jdnn.pallas.loops import unravel, within
from jdnn.typing import GridPoint, Index, Ref, Refs, Shape


class Launch(NamedTuple):
    """The arguments of `Cpu.run`."""

    kernel: Callable[..., None]
    results: Mapping[str, object]
    grid: Shape
    arrays: Sequence[object]
    scratch: Sequence[object]


def per_box(arrays: Mapping[str, object], **numbers: int) -> dict[str, object]:
    """Lets one kernel serve any number of boxes, which is axis 1 of every array but x.

    The kernel finds each of `numbers`, which follow from that one, as a ref of one element.
    """
    marked = {name: a if name == "x" else Varying(a, 1) for name, a in arrays.items()}
    return marked | {name: np.array([number], np.int32) for name, number in numbers.items()}


def end_to_end(launches: Sequence[Launch]) -> Launch:
    """One launch with the grid points of all. Each writes its own part of the same results."""

    def run_point(launch: Launch, grid: Sequence[Index], index: Index, *refs: object) -> None:
        def with_scratch(*buffers: Ref) -> None:
            launch.kernel(tuple(unravel(index, grid)), *refs, *buffers)

        pl.run_scoped(with_scratch, *launch.scratch)

    def kernel(
        ids: GridPoint, grids: Sequence[Ref], inputs: Sequence[Sequence[object]], outputs: Refs
    ) -> None:
        start: Index = 0
        for launch, sizes, refs in zip(launches, grids, inputs, strict=True):
            grid = [sizes[axis] for axis in range(len(launch.grid))]
            mine = functools.partial(run_point, launch, grid, ids[0] - start, *refs, outputs)
            pl.when(within(ids[0], math.prod(grid), start))(mine)
            start += math.prod(grid)

    first, points = launches[0], sum(math.prod(launch.grid) for launch in launches)
    kernel.__name__ = f"{first.kernel.__name__}_levels"
    arrays = (
        [np.array(each.grid, np.int32) for each in launches],
        [each.arrays for each in launches],
    )
    return Launch(kernel, first.results, (points,), arrays, ())
