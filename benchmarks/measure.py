"""Times functions against each other, in turns, so that noise falls on all of them alike."""

import resource
import statistics
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from benchmarks.peers import Runner

# Long enough for the last library's threads to stop spinning.
PAUSE_SECONDS = 0.025

Name = TypeVar("Name", bound=Hashable)


class Timing(NamedTuple):
    seconds: float
    processor_seconds: float
    faults: float


def once(runner: Runner) -> tuple[Timing, list[Any]]:
    """One call's timing, and its results."""

    def clocks() -> tuple[float, float, int]:
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        return time.perf_counter(), time.process_time(), faults

    before, results, after = clocks(), runner(), clocks()
    return Timing(*(end - start for start, end in zip(before, after, strict=True))), results


def turn(runner: Runner, seconds: float) -> list[Timing]:
    """Calls for about this long. The first call only warms the caches, unless it fills the turn."""
    time.sleep(PAUSE_SECONDS)
    end, calls = time.perf_counter() + seconds, [once(runner)[0]]
    while time.perf_counter() < end:
        calls.append(once(runner)[0])
    return calls[1:] or calls


def median(timings: Sequence[Timing]) -> Timing:
    return Timing(*map(statistics.median, zip(*timings, strict=True)))


def alternate(
    runners: Sequence[tuple[Name, Runner]], rounds: int = 3, turn_seconds: float = 0.025
) -> dict[Name, Timing]:
    """Medians over rounds in which each takes a turn. The fastest variant stands for a name.

    A runner stops early once its calls have taken twice as long as all of its turns should.
    """
    samples: list[list[Timing]] = [[] for _ in runners]
    for _ in range(rounds):
        for (_, runner), taken in zip(runners, samples, strict=True):
            if sum(timing.seconds for timing in taken) < 2 * rounds * turn_seconds:
                taken += turn(runner, turn_seconds)
    return fastest([(name, median(t)) for (name, _), t in zip(runners, samples, strict=True)])


def fastest(timings: Sequence[tuple[Name, Timing]]) -> dict[Name, Timing]:
    return {name: min(t for other, t in timings if other == name) for name, _ in timings}
