"""Every operator in the interpreter, and with the tiles of other processors."""

import pytest

from tests.examples import EXAMPLES
from tests.support import CPU_MACHINES, HOST, assert_matches_reference, cpu_only


@pytest.mark.slow
@cpu_only
@pytest.mark.parametrize(
    ("example", "machine"),
    [
        pytest.param(
            example,
            machine,
            id=f"{name}-{machine}",
            marks=[pytest.mark.exhaustive] * (example.variant and machine != "avx2"),
        )
        for name, example in EXAMPLES.items()
        for machine in CPU_MACHINES
    ],
)
def test_other_machines(example, machine):
    if machine == "avx2" and CPU_MACHINES[machine].target.vector_bytes == HOST.vector_bytes:
        pytest.skip("this is the host's best, which every other test runs")
    call = example.on(CPU_MACHINES[machine])
    assert_matches_reference(call, example.reference, example.arrays, example.wrt)
