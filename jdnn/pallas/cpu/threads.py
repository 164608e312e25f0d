"""Shares a kernel among threads: the size of its grid points, and their order."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.tuning import direct as tuning
from jdnn.pallas.loops import cdiv, unravel
from jdnn.typing import GridPoint, Shape


class _Estimated(Protocol):
    @property
    def grid(self) -> Shape: ...
    @property
    def cycles(self) -> float:
        """An estimate for one grid point."""


AnyPlan = TypeVar("AnyPlan", bound=_Estimated)


def soonest(plans: Sequence[AnyPlan], threads: int) -> AnyPlan:
    """The plan that so many threads finish first, of those that add little to the work of two."""
    costs = [(math.prod(plan.grid), plan.cycles, plan) for plan in plans]

    def time(cost: tuple[int, float, AnyPlan], threads: int) -> float:
        points, cycles, _ = cost
        return (cdiv(points, threads) + tuning.STRAGGLING * (threads > 1)) * cycles

    points, cycles, _ = min(costs, key=lambda cost: time(cost, 2))
    thrifty = [cost for cost in costs if cost[0] * cost[1] <= tuning.MOST_WORK * points * cycles]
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
