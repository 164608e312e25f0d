"""Races jdnn against its peers on one layer, forward and as a step."""

import dataclasses
import statistics
from collections.abc import Iterator
from functools import partial

import jax

from benchmarks.contenders import JaxRunner, check_agreement, checked_entries, peer_runners
from benchmarks.measure import Timing, alternate, fastest, median, once, turn
from benchmarks.peers import Runner
from benchmarks.workload import Workload

JDNN, XLA, BUILTIN = "jdnn", "XLA route", "JAX's own"
OURS = JDNN, XLA, BUILTIN
# A contender other than jdnn is timed in its trial alone if a call takes this many seconds, or if
# it is a peer that takes this many times as long as the fastest peer.
_SLOW_SECONDS, _FAR_BEHIND = 0.3, 1.6
# Several times what a page fault costs.
_FAULT_SECONDS = 1e-5


@dataclasses.dataclass(frozen=True)
class Field:
    """Who races beside jdnn's default route."""

    peers: bool = True
    xla: bool = False


@dataclasses.dataclass
class Result:
    """One pass of one layer. `runs` holds each contender's timing in each run."""

    first_call: float
    temporary_bytes: int
    moved_bytes: int
    flops: float
    runs: list[dict[str, Timing]] = dataclasses.field(default_factory=list)

    @property
    def medians(self) -> dict[str, Timing]:
        return {name: median([run[name] for run in self.runs]) for name in self.runs[0]}

    @property
    def peers(self) -> list[str]:
        """The fastest first."""
        return sorted(self.medians.keys() - OURS, key=self.medians.__getitem__)

    @property
    def ratio(self) -> float:
        return statistics.median(
            min(run[name].seconds for name in self.peers) / run[JDNN].seconds for run in self.runs
        )


def race(work: Workload, passes: list[str], field: Field, runs: int) -> dict[str, Result]:
    """Programs are built once. Both passes share the rounds, so that their times compare too."""
    results, racing, settled = {}, [], []
    for kind in passes:
        step = kind == "step"
        ours = JaxRunner(work, work.call, step)
        first, outputs = once(ours)
        moved = sum(array.nbytes for array in jax.tree.leaves((ours.args, outputs)))
        flops = work.flops * (3 if step else 1)
        results[kind] = Result(first.seconds, ours.temporary_bytes(), moved, flops)
        expected = checked_entries(ours, outputs)

        trials = []
        for name, runner in _others(work, ours, step, field):
            first, outputs = once(runner)
            check_agreement(name, checked_entries(runner, outputs), expected, work.tolerance)
            # Peers compile beforehand, so a slow first call is fair unless it paged memory in.
            warm_up = first.faults * _FAULT_SECONDS
            is_fair = name not in OURS and first.seconds - warm_up > _SLOW_SECONDS
            trials.append((name, runner, first if is_fair else min(turn(runner, 0.025))))

        racing.append(((kind, JDNN), ours))
        best = min((trial.seconds for name, _, trial in trials if name not in OURS), default=0)
        for name, runner, trial in trials:
            limit = _SLOW_SECONDS if name in OURS else min(_SLOW_SECONDS, _FAR_BEHIND * best)
            if trial.seconds <= limit:
                racing.append(((kind, name), runner))
            else:
                settled.append(((kind, name), trial))

    for _ in range(runs):
        timings = fastest([*alternate(racing).items(), *settled])
        for kind, result in results.items():
            result.runs.append({name: t for (of, name), t in timings.items() if of == kind})
    return results


def _others(
    work: Workload, ours: JaxRunner, step: bool, field: Field
) -> Iterator[tuple[str, Runner]]:
    if field.xla:
        yield XLA, ours.calling(partial(work.call, implementation="xla"))
    if field.xla and work.builtin and not work.channels_first:
        yield BUILTIN, ours.calling(work.builtin)
    if field.peers:
        yield from peer_runners(work, step)
