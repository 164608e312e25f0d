"""Asks for huge pages for all of a program's temporary memory, before anything touches it.

XLA maps that memory afresh on every call, and faulting it in by small pages can take a third of a
step. A kernel asks for huge pages under each of its large results, but too late where a small
array has been before. So a kernel that runs first has a result as large as all that is ever alive
at once. Nothing writes or reads that, and XLA lays the later arrays in the same place.
"""

from collections.abc import Sequence

import numpy as np
from jax import Array

from jdnn.geometry.formula import OPERATIONS
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.loops import clear
from jdnn.rewrite.builder import source
from jdnn.rewrite.graph import Value, ordered
from jdnn.typing import GridPoint, Ref, Result

# glibc keeps a smaller block for the next call.
_MAPPED_FROM = 32 << 20


def reserve_huge_pages(outputs: Sequence[Value]) -> list[Value]:
    """Changes the graph in place, so that the first convolution waits for that kernel."""
    first = next((node for node in ordered(outputs) if node.name.startswith("convolution")), None)
    if first and (size := _most_alive(outputs)) >= _MAPPED_FROM:
        first.params = {**first.params, "reserved": size}
    return list(outputs)


def _most_alive(outputs: Sequence[Value]) -> int:
    """An estimate of the bytes that are alive at once, beside the graph's inputs and outputs.

    XLA schedules breadth first, so it has all the filters' gradients before it applies any.
    """
    returned, alive = set(map(source, outputs)), {}
    total = most = gradients = 0
    for node in reversed(ordered(outputs)):
        for x in map(source, node.inputs):
            if x.maker and x not in alive and x not in returned and not x.made_by(*OPERATIONS):
                alive[x] = getattr(x.aval, "size", 0) and x.size * x.dtype.itemsize
                total += alive[x]
        most, freed = max(most, total), sum(alive.pop(value, 0) for value in node.outputs)
        total -= freed
        gradients += freed * (node.name == "filter gradient")
    return most + gradients


def zeros_after_reserving(size: int, zeros: np.ndarray) -> Array:
    """A copy of a vector of zeros, from a kernel that has `size` more bytes of results."""

    def reserve(ids: GridPoint, results: tuple[Ref, Ref]) -> None:
        clear(results[0], (), zeros.size)

    results = Result(zeros.shape, zeros.dtype), Result((size,), np.uint8)
    return Cpu.host().run(reserve, results, (1,), [])[0]
