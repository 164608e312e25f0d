"""What a CPU kernel knows of the machine, and how it is launched there."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl

from jdnn.pallas import llvm
from jdnn.pallas.machine import Machine


def scratch(dtype: Any, *shape: int) -> Any:
    """Memory that a grid point has to itself. It starts with arbitrary contents."""
    return pl.MemorySpace.ANY(shape, dtype)


@dataclasses.dataclass(frozen=True)
class Cpu(Machine):
    """`threads` may decide how work is shared out, but never the order of a sum."""

    platform = "cpu"
    target: llvm.Target
    threads: int

    @classmethod
    def host(cls) -> "Cpu":
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        return cls(llvm.host_target(), len(allowed) if allowed else os.cpu_count() or 1)

    def lanes(self, dtype: Any) -> int:
        """The number of elements in one vector register."""
        return self.target.vector_bytes // np.dtype(dtype).itemsize

    def width(self, dtype: Any, vectors: int = 1) -> int:
        """The length at which so many running vectors fill half of the registers, or 8 of them."""
        return self.lanes(dtype) * max(1, min(self.target.registers // 2 // vectors, 8))

    def share(self, size: int, *, among: int = 1, per_thread: int = 16) -> int:
        """The length of the pieces that keep all threads busy on `among` axes of this size."""
        pieces = pl.cdiv(self.threads * per_thread, among) if self.threads > 1 else 1
        return pl.cdiv(size, pieces)

    def run(
        self,
        kernel: Callable[..., None],
        result: Any,
        grid: tuple[int, ...],
        arrays: Sequence[Any],
        scratch: Sequence[Any] = (),
    ) -> Any:
        """Calls `kernel(ids, *arrays, result, *scratch)` on whole-array refs, at each grid point.

        `ids` is the point. The rest may be pytrees.
        """
        inputs, outputs = jax.tree.leaves(arrays), jax.tree.leaves(result)
        tree = jax.tree.structure((*arrays, result))

        def scoped(*refs: Any) -> None:
            ids = tuple(map(pl.program_id, range(len(grid))))
            pl.run_scoped(
                lambda *buffers: kernel(ids, *jax.tree.unflatten(tree, refs), *buffers), *scratch
            )

        results = self.compile(scoped, outputs, grid, kernel.__name__)(*inputs)
        return jax.tree.unflatten(jax.tree.structure(result), results)

    def compile(
        self, kernel: Callable[..., None], results: Any, grid: tuple[int, ...], name: str
    ) -> Callable[..., Any]:
        return llvm.compiled_call(kernel, results, grid=grid, target=self.target, name=name)
