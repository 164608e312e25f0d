"""A layer compiled under some change, with what its kernels chose."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax

from benchmarks import measure
from benchmarks.contenders import JaxRunner
from benchmarks.peers import Runner
from benchmarks.workload import Workload
from jdnn.pallas.cpu.device import Cpu
from jdnn.typing import Result, Shape

# The first calls pay for fresh pages.
_WARM_UPS = 3

_choices: list[tuple[str, Collection[str]]] = []
_grids: list[tuple[str, int]] = []


class _Watched(Cpu):
    def choose(self, best: str, possible: Collection[str]) -> str:
        _choices.append((super().choose(best, possible), possible))
        return _choices[-1][0]

    def compile(
        self, kernel: Callable[..., None], results: list[Result], grid: Shape, name: str
    ) -> Any:
        _grids.append((name, math.prod(grid)))
        return super().compile(kernel, results, grid, name)


class Build(NamedTuple):
    run: Runner
    taken: list[str]
    rivals: list[str]  # The schedules that fit one of its passes, and were not taken there.
    grids: list[tuple[str, int]]  # Each kernel's name and number of grid points.
    code: str  # The lowered program, which names each kernel by a hash of its code.


def build(work: Workload, runner: JaxRunner, **changes: Any) -> Build:
    """For this processor, with `changes` to the fields of its `Cpu`."""
    jax.clear_caches()
    _choices.clear()
    _grids.clear()
    host = Cpu.host()
    cpu = dataclasses.replace(_Watched(host.target, host.threads), **changes)
    own = runner.calling(partial(work.call, implementation=cpu))
    lowered = own.function.lower(*own.args)
    own.function = lowered.compile()
    rivals = {name for taken, possible in _choices for name in possible if name != taken}
    return Build(own, list(dict(_choices)), sorted(rivals), list(_grids), lowered.as_text())


def against_the_first(
    builds: Sequence[Build], runs: int, clock: str = "seconds"
) -> tuple[float, list[float]]:
    """The first's seconds, and each other's time over the first's: medians of the runs."""
    for each in [*builds] * _WARM_UPS:
        each.run()
    named = [(k, each.run) for k, each in enumerate(builds)]
    timed = [list(measure.alternate(named).values()) for _ in range(runs)]
    ratios = [[getattr(t, clock) / getattr(first, clock) for t in rest] for first, *rest in timed]
    medians = list(map(statistics.median, zip(*ratios, strict=True)))
    return statistics.median(first.seconds for first, *_ in timed), medians
