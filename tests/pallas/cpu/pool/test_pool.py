"""Each schedule of pooling, between guard pages."""

import chex
import pytest

import jdnn
from jdnn.pallas.cpu.tuning import pool as tuning
from tests.pool_support import awkward, check_avg_pool, check_max_pool
from tests.support import CPU_MACHINES, HOST, GuardedCpu, cpu_only, normal, step

pytestmark = cpu_only
every_schedule = pytest.mark.parametrize("schedule", ["windows", "separable", "packed"])
slow = pytest.mark.slow

CASES = [
    pytest.param((2, 9, 21, 3), {"window": 3, "stride": 2, "padding": 1}, id="stem"),
    pytest.param(
        (2, 7, 38, 1),
        {"window": (4, 2), "stride": (1, 3), "padding": ((5, 0), (2, 3)), "ceil_mode": True},
        id="gaps and empty windows",
        marks=slow,
    ),
    pytest.param(
        (2, 3, 4, 7, 21), {"window": (2, 2, 5), "stride": 1, "padding": 1}, id="volume", marks=slow
    ),
]


@every_schedule
@pytest.mark.parametrize(("shape", "options"), CASES)
def test_schedules(schedule, shape, options):
    cpu = GuardedCpu(HOST, threads=3, forced=(schedule,))
    check_max_pool(awkward(*shape), cpu, **options)
    check_avg_pool(normal(*shape), cpu, count_include_pad=False, **options)


@slow
@every_schedule
def test_lines_in_several_strips(schedule, monkeypatch):
    monkeypatch.setattr(tuning, "FEWEST_ELEMENTS", 1)
    cpu = GuardedCpu(HOST, threads=8, forced=(schedule,))
    options = {"window": (2, 5), "stride": (1, 3), "padding": (0, (4, 90)), "ceil_mode": True}
    check_max_pool(awkward(1, 3, 331, 2), cpu, dilation=(1, 2), **options)
    check_avg_pool(normal(1, 3, 331, 2), cpu, **options)


@slow
@every_schedule
def test_threads_change_no_bit(schedule, monkeypatch):
    def on(threads):
        cpu = GuardedCpu(HOST, threads, forced=(schedule,))
        options = {"stride": 1, "padding": 1, "count_include_pad": False, "implementation": cpu}
        return step(lambda x: jdnn.avg_pool(x, 3, **options), [normal(1, 4, 150, 3)], [0])

    monkeypatch.setattr(tuning, "FEWEST_ELEMENTS", 1)
    chex.assert_trees_all_equal(on(1), on(32))


@slow
@pytest.mark.parametrize("machine", ["interpreter", "sse4.2", "wide"])
def test_other_machines(machine):
    options = {"window": 3, "stride": 2, "padding": 1}
    check_max_pool(awkward(2, 5, 37, 2), CPU_MACHINES[machine], "channels_first", **options)
    check_avg_pool(normal(1, 5, 6, 70), CPU_MACHINES[machine], **options)
