"""Holds a test to the schedules that it forces. conftest.py does this for every test."""

import collections
import contextlib
from unittest import mock

import jax

from jdnn.pallas.cpu.device import Cpu


class Preferences(tuple):
    """Schedules to force wherever they can run, with no claim that any can."""


@contextlib.contextmanager
def schedules_taken():
    """Gives, for each `Cpu` that chooses a schedule or builds a kernel, the set that it took."""
    taken, choose, run = collections.defaultdict(set), Cpu.choose, Cpu.run

    def noting_choose(cpu, *args):
        taken[cpu].add(name := choose(cpu, *args))
        return name

    def noting_run(cpu, *args, **options):
        taken.setdefault(cpu, set())
        return run(cpu, *args, **options)

    with mock.patch.multiple(Cpu, choose=noting_choose, run=noting_run):
        yield taken


@contextlib.contextmanager
def forced_schedules_must_run():
    with schedules_taken() as taken:
        yield
    forcing = [cpu for cpu in taken if cpu.forced and not isinstance(cpu.forced, Preferences)]
    if forcing:
        jax.clear_caches()  # A call that JAX has already traced would choose nothing.
    for cpu in forcing:
        idle = sorted(set(cpu.forced) - taken[cpu])
        assert not idle, f"{idle} were forced, but only {sorted(taken[cpu])} ran"
