"""Chooses among ways to cut a convolution into grid points, for a number of threads."""

import math
from collections.abc import Sequence
from typing import Protocol, TypeVar

from jdnn.pallas.loops import cdiv
from jdnn.typing import Shape

# Smaller grid points keep more threads busy, but may add only this much to the work of two threads.
_MOST_WORK = 1.15
# Threads seldom finish together: the last is late by about this much of a grid point.
_STRAGGLING = 0.3


class _Cut(Protocol):
    @property
    def grid(self) -> Shape: ...
    @property
    def cycles(self) -> float:
        """An estimate for one grid point."""


Plan = TypeVar("Plan", bound=_Cut)


def soonest(plans: Sequence[Plan], threads: int) -> Plan:
    costs = [(math.prod(plan.grid), plan.cycles, plan) for plan in plans]

    def time(cost: tuple[int, float, Plan], threads: int) -> float:
        points, cycles, _ = cost
        return (cdiv(points, threads) + _STRAGGLING * (threads > 1)) * cycles

    points, cycles, _ = min(costs, key=lambda cost: time(cost, 2))
    thrifty = [cost for cost in costs if cost[0] * cost[1] <= _MOST_WORK * points * cycles]
    return min(thrifty, key=lambda cost: time(cost, threads))[2]
