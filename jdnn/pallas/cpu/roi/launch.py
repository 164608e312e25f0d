"""Kernels that are ready to run, so that one call can run those of all the levels of a pyramid."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax.experimental import pallas as pl

from jdnn.pallas.loops import unravel, within
from jdnn.typing import GridPoint, Index, Ref, Refs, Results, Shape


class Launch(NamedTuple):
    """The arguments of `Cpu.run`."""

    kernel: Callable[..., None]
    results: Results
    grid: Shape
    arrays: Sequence[object]
    scratch: Sequence[object]


def end_to_end(launches: Sequence[Launch]) -> Launch:
    """One launch with the grid points of all. Each writes its own part of the same results."""

    def run_point(launch: Launch, index: Index, *refs: object) -> None:
        def with_scratch(*buffers: Ref) -> None:
            launch.kernel(tuple(unravel(index, launch.grid)), *refs, *buffers)

        pl.run_scoped(with_scratch, *launch.scratch)

    def kernel(ids: GridPoint, inputs: Sequence[Sequence[object]], outputs: Refs) -> None:
        start = 0
        for launch, refs, count in zip(launches, inputs, counts, strict=True):
            mine = functools.partial(run_point, launch, ids[0] - start, *refs, outputs)
            pl.when(within(ids[0], count, start))(mine)
            start += count

    counts, first = [math.prod(launch.grid) for launch in launches], launches[0]
    kernel.__name__ = f"{first.kernel.__name__}_levels"
    return Launch(kernel, first.results, (sum(counts),), [[each.arrays for each in launches]], ())
