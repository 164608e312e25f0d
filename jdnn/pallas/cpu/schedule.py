"""A schedule is one way to compute a pass. Each form lists its own, and `pick` chooses."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from jdnn.pallas.cpu.device import Cpu

# What a form's schedules judge a call by: its shapes, types and options.
Case = TypeVar("Case")


def _always(cpu: Cpu, case: object) -> bool:
    return True


@dataclasses.dataclass(frozen=True)
class Schedule(Generic[Case]):
    """Rivals differ only in speed and in rounding.

    Attributes:
      name: What tests, profiles and the manual call it.
      run: Computes the pass. The schedules of one list take the same arguments.
      fits: Whether it gives the right result for a case.
      pays: Whether it is faster there than the schedules that are listed after it. The number of
        threads must not decide this, unless the rivals give the same bits.
    """

    name: str
    run: Callable[..., Any]
    fits: Callable[[Cpu, Case], bool] = _always
    pays: Callable[[Cpu, Case], bool] = _always


def pick(cpu: Cpu, schedules: Sequence[Schedule[Case]], case: Case) -> Schedule[Case]:
    """The first schedule that fits and pays, unless `cpu.forced` names another that fits."""
    possible = {schedule.name: schedule for schedule in schedules if schedule.fits(cpu, case)}
    best = next(name for name, schedule in possible.items() if schedule.pays(cpu, case))
    return possible[cpu.choose(best, possible)]
