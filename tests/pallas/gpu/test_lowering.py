"""What can be shown of the GPU kernels with JAX alone, and no GPU."""

import jax
import pytest

from tests.examples import over_examples
from tests.pallas.gpu.cuda import TRITON, lower_for_cuda
from tests.support import HAS_TRITON, needs_triton, step


@needs_triton
@over_examples(lambda name, example: example.has_gpu_kernels)
def test_pallas_lowers_to_triton_in_both_directions(example):
    def run(*arrays):
        return step(example.on("pallas"), arrays, example.wrt)

    text = lower_for_cuda(run, *example.arrays).as_text()
    assert text.count(TRITON) >= 2
    assert "stablehlo.scatter" not in text


def test_triton_is_missing_only_where_jax_removed_it():
    """The tests that need it skip without it, so nothing else may hide it."""
    assert HAS_TRITON or jax.__version_info__ >= (0, 12)


@pytest.mark.skipif(HAS_TRITON, reason="this JAX has the Triton backend")
@over_examples(lambda name, example: example.has_gpu_kernels)
def test_without_triton_asking_for_the_kernels_is_a_clear_error(example):
    message = rf'Triton backend .* JAX {jax.__version__} has none; pass None or "xla"'
    with pytest.raises(NotImplementedError, match=message):
        lower_for_cuda(example.on("pallas"), *example.arrays)
