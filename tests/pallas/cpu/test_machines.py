"""Every operator in the interpreter, and with the tiles of other processors."""

import pytest

from tests.examples import every_example
from tests.support import CPU_MACHINES, HOST, assert_matches_reference, cpu_only


@pytest.mark.slow
@cpu_only
@pytest.mark.parametrize("machine", CPU_MACHINES)
@every_example
def test_other_machines(example, machine):
    if machine == "avx2" and CPU_MACHINES[machine].target.vector_bytes == HOST.vector_bytes:
        pytest.skip("this is the host's best, which every other test runs")
    call = example.on(CPU_MACHINES[machine])
    assert_matches_reference(call, example.reference, example.arrays, example.wrt)
