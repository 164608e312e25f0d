"""The routes on which `nms` and `paste_masks` are tested."""

import pytest

from tests.support import CPU_MACHINES, HOST, GuardedCpu, cpu_only

_MACHINES = [
    pytest.param(None, id="default"),
    pytest.param("xla", id="xla"),
    pytest.param(GuardedCpu(HOST, threads=3), id="guarded", marks=cpu_only),
    *(
        pytest.param(cpu, id=name, marks=[cpu_only, pytest.mark.exhaustive])
        for name, cpu in CPU_MACHINES.items()
    ),
]
every_machine = pytest.mark.parametrize("route", _MACHINES)
# Every new shape costs the XLA route a long compilation.
on_both_routes = pytest.mark.parametrize(
    "route", [None, pytest.param("xla", marks=pytest.mark.slow)]
)
