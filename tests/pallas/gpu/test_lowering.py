"""What JAX alone can show of the GPU kernels' PTX. tests/gpu_compile assembles it."""

from tests.examples import over_examples
from tests.pallas.gpu.cuda import kernels_of, lower_for_cuda
from tests.support import step


@over_examples(lambda name, example: example.has_gpu_kernels, costly=True)
def test_pallas_lowers_to_ptx_in_both_directions(example):
    def run(*arrays):
        return step(example.on("pallas"), arrays, example.wrt)

    lowered = lower_for_cuda(run, *example.arrays)
    kernels = kernels_of(lowered)
    assert len(kernels) >= 2
    assert all(f".entry {name}(" in ptx for name, ptx in kernels)
    assert "stablehlo.scatter" not in lowered.as_text()
