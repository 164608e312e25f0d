"""Every operator in the interpreter, and with the tiles of other processors.

Each example takes half of them, in turn, and the rest exhaustively.
"""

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
            marks=[pytest.mark.exhaustive] * (example.variant or (turn + k) % 2 == 1),
        )
        for turn, (name, example) in enumerate(EXAMPLES.items())
        for k, machine in enumerate(CPU_MACHINES)
    ],
)
def test_other_machines(example, machine):
    if machine == "avx2" and CPU_MACHINES[machine].target.vector_bytes == HOST.vector_bytes:
        pytest.skip("this is the host's best, which every other test runs")
    call = example.on(CPU_MACHINES[machine])
    assert_matches_reference(call, example.reference, example.arrays, example.wrt)
