"""On a CPU, the bits do not depend on the number of threads."""

import chex
import pytest

from tests.examples import over_examples
from tests.support import HOST, Cpu, cpu_only, step


@cpu_only
@over_examples(lambda name, example: example.wrt, costly=True)
@pytest.mark.slow
def test_the_same_bits_however_the_work_is_shared_out(example):
    one, many = (step(example.on(Cpu(HOST, n)), example.arrays, example.wrt) for n in (1, 37))
    chex.assert_trees_all_equal(one, many)
