"""The kernel that counts bits with lookup tables."""

import dataclasses

import numpy as np
import pytest

import jdnn
from jdnn.pallas.cpu.binary import SCHEDULES
from jdnn.pallas.cpu.binary.patches import BinaryCase
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.schedule import pick
from tests import reference
from tests.examples import random_bytes
from tests.support import CPU_MACHINES, HOST, GuardedCpu, cpu_only

# No x86 processor counts a vector's bits in SSE4.2, so these take the lookup tables.
TABLES = CPU_MACHINES["sse4.2"]
FILTER_TABLES, POINT_TABLES = "binary_filter_tables", "binary_point_tables"


@cpu_only
@pytest.mark.parametrize("schedule", [FILTER_TABLES, POINT_TABLES])
@pytest.mark.parametrize(
    ("inputs", "outputs", "groups", "pad_value"),
    [(3, 24, 1, 0), (37, 70, 2, 1), (64, 129, 1, -1), (130, 300, 1, 0)],
)
def test_counts_from_tables(schedule, inputs, outputs, groups, pad_value):
    x = random_bytes(3, 11, 7, -(-inputs * groups // 8))
    weight = random_bytes(3, 2, -(-inputs // 8), outputs * groups)
    options = {"channels": inputs * groups, "groups": groups, "pad_value": pad_value, "padding": 1}
    expected = reference.binary_conv(x, weight, **options)
    machine = GuardedCpu(TABLES.target if groups > 1 else HOST, threads=3, forced=(schedule,))
    y = jdnn.binary_conv(x, weight, implementation=machine, **options)
    np.testing.assert_array_equal(y, expected)


@cpu_only
def test_lanes_run_along_whichever_wastes_fewer():
    cpu = Cpu(dataclasses.replace(HOST, vector_bytes=64, counts_bits=False), 2)

    def chosen(points, outputs):
        return pick(cpu, SCHEDULES, BinaryCase(1, points, 1, outputs, 9, 320, 0)).name

    assert chosen(3000, 200) == POINT_TABLES
    assert chosen(130, 256) == chosen(49, 200) == FILTER_TABLES


@cpu_only
@pytest.mark.parametrize("channels", [2**16 - 1, 2**16])
def test_no_count_overflows_when_every_bit_differs(channels):
    x, weight = np.zeros((1, 9, 2**13), np.uint8), np.full((1, 2**13, 32), 255, np.uint8)
    y = jdnn.binary_conv(x, weight, channels=channels, implementation=TABLES)
    np.testing.assert_array_equal(y, np.full((1, 9, 32), -channels))
