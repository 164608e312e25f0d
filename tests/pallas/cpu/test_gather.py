import chex
import jax
import numpy as np
import pytest

import jdnn
from tests.examples import ATTENTION, attention_on
from tests.support import HOST, GuardedCpu, cpu_only, step


@cpu_only
@pytest.mark.parametrize(
    ("threads", "wrt"), [(1, (0, 1, 2)), (4, (0, 1, 2)), (20, (0, 1, 2)), (20, (1, 2))]
)
def test_attention_has_the_same_bits_in_any_blocks_of_heads_and_bands(threads, wrt):
    machines = None, GuardedCpu(HOST, threads)
    results = (step(attention_on(jdnn, implementation=m), ATTENTION, wrt) for m in machines)
    chex.assert_trees_all_equal(*results)


@cpu_only
def test_attention_never_stores_the_samples():
    shapes = [(1, 500, 8, 128), (1, 2000, 8, 2, 4, 2), (1, 2000, 8, 2, 4)]

    def loss(value, locations, weights):
        return jdnn.deform_attention(value, [(20, 20), (10, 10)], locations, weights).sum()

    likes = (jax.ShapeDtypeStruct(shape, "f") for shape in shapes)
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(*likes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * np.prod(shapes[2]) * 128 / 2
    # Nor its taps, which would take 32 bytes a sample.
    forward = jax.jit(attention_on(jdnn)).lower(*ATTENTION).compile()
    assert forward.memory_analysis().temp_size_in_bytes < ATTENTION[2].size
