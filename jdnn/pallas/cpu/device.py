"""What a CPU kernel knows of its device, and how it is launched there."""

import dataclasses
import functools
import importlib
import os
import pkgutil
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jdnn.pallas import llvm
from jdnn.pallas.llvm import origin, staging
from jdnn.pallas.loops import cdiv
from jdnn.typing import Ref, Result, Shape


def scratch(dtype: DTypeLike, *shape: int) -> Ref:
    """Memory that a grid point has to itself. A kernel gets it as a ref, with any contents."""
    return cast(Ref, pl.MemorySpace.ANY(shape, np.dtype(dtype)))


@dataclasses.dataclass(frozen=True)
class Varying:
    """Marks an array or a result for `Cpu.run`: the kernel reads this axis's length as it runs.

    It then reads its grid likewise, so other lengths, such as of boxes, compile no new code. It may
    only index the axis, and must take any number that follows from the length as an argument.
    """

    array: Any
    axis: int


@functools.cache
def all_schedules() -> tuple[str, ...]:
    """The names of the schedules that this package's operators list."""
    package = importlib.import_module(__name__.rpartition(".")[0])
    found = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    modules = (importlib.import_module(module.name) for module in found)
    listed = (each for module in modules for each in getattr(module, "SCHEDULES", ()))
    return tuple(sorted({each.name for each in listed}))


@dataclasses.dataclass(frozen=True)
class Cpu:
    """`threads` may decide how work is shared out, but never the order of a sum.

    Tests set `forced` to the names of schedules that are to be taken wherever they can run.
    """

    target: llvm.Target
    threads: int
    forced: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in self.forced:
            if name not in all_schedules():
                raise ValueError(f"no schedule is called {name!r}; there are {all_schedules()}")

    @classmethod
    def host(cls) -> "Cpu":
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        return cls(llvm.host_target(), len(allowed) if allowed else os.cpu_count() or 1)

    def choose(self, best: str, possible: Collection[str]) -> str:
        """The schedule to take: the best, unless a test forces another that is possible."""
        schedule = next((name for name in self.forced if name in possible), best)
        origin.note_schedule(schedule)
        return schedule

    def lanes(self, dtype: DTypeLike) -> int:
        """The number of elements in one vector register."""
        return self.target.vector_bytes // np.dtype(dtype).itemsize

    def vector_block(self, dtype: DTypeLike, accumulators: int = 1) -> int:
        """Elements per loop step, so that so many accumulators use at most half of the registers.

        One accumulator takes at most 8 registers, which is enough to hide any latency.
        """
        return self.lanes(dtype) * max(1, min(self.target.registers // 2 // accumulators, 8))

    def chunk_size(self, size: int, *, among: int = 1, per_thread: int = 16) -> int:
        """A length to cut an axis into, so that each thread gets `per_thread` grid points.

        The grid's other axes already give `among` points for each chunk.
        """
        chunks = cdiv(self.threads * per_thread, among) if self.threads > 1 else 1
        return cdiv(size, chunks)

    def run(
        self,
        kernel: Callable[..., None],
        result: object,
        grid: tuple[int, ...],
        arrays: Sequence[object],
        scratch: Sequence[object] = (),
    ) -> Any:
        """Calls `kernel(ids, *arrays, result, *scratch)` on whole-array refs, at each grid point.

        `ids` is the point. The rest may be pytrees. Any array or result may be `Varying`.
        """
        marked, tree = jax.tree.flatten((*arrays, result))
        axes = tuple(x.axis if isinstance(x, Varying) else None for x in marked)
        likes = [x.array if isinstance(x, Varying) else x for x in marked]
        count = len(jax.tree.leaves(arrays))

        def scoped(*refs: Ref) -> None:
            # The interpreter knows no `program_id` inside `run_scoped`.
            ids = tuple(map(pl.program_id, range(len(grid))))

            def with_scratch(*buffers: Ref) -> None:
                given = *jax.tree.unflatten(tree, refs), *buffers
                staging.inlined(lambda ids: kernel(ids, *given), ids)

            pl.run_scoped(with_scratch, *scratch)

        launched: Callable[..., None] = scoped
        inputs, outputs = likes[:count], likes[count:]
        if any(axis is not None for axis in axes):
            launched = llvm.Resizable(scoped, axes)
            inputs.insert(0, launched.sizes(grid, likes))
        results = self.compile(launched, outputs, grid, kernel.__name__)(*inputs)
        return jax.tree.unflatten(jax.tree.structure(result), results)

    def compile(
        self, kernel: Callable[..., None], results: list[Result], grid: Shape, name: str
    ) -> Callable[..., list[Array]]:
        """The kernel as a function of arrays. Tests replace this with Pallas's interpreter."""
        return llvm.compiled_call(kernel, results, grid=grid, target=self.target, name=name)
