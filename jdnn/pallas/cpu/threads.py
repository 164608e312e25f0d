"""Shares a convolution among threads: the size of its grid points, and their order."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jdnn.pallas.loops import cdiv, unravel
from jdnn.typing import GridPoint, Shape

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


class Apart(NamedTuple):
    """An order for the points of `plain` in which threads are at work in distant parts of it.

    A large result is freshly mapped, and threads that fault on one huge page all clear it.
    """

    plain: Shape
    threads: int

    @property
    def grid(self) -> Shape:
        points = math.prod(self.plain)
        length = cdiv(points, self.threads)
        return length, cdiv(points, length)

    def at(self, ids: GridPoint) -> Callable[[Callable[[GridPoint], None]], None]:
        """Runs the decorated function on the point of `plain` that `ids` stands for, if any."""
        index = ids[1] * self.grid[0] + ids[0]
        exists = pl.when(index < math.prod(self.plain))
        return lambda body: exists(
            lambda: body(tuple(map(jnp.asarray, unravel(index, self.plain))))
        )
