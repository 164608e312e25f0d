"""A GPU whose kernels are lowered for a card, and then run by the simulator."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax

from jdnn.pallas.gpu.device import Gpu
from tests.guarded import call_on_bytes
from tests.pallas.gpu.cuda import launches_of, lower_for_cuda
from tests.ptx.threads import simulate


@functools.cache
def _thread_with_denormals():
    """XLA's threads flush those to 0, and so would any that they start. A card does not."""
    thread = ThreadPoolExecutor(1)
    thread.submit(int).result()
    return thread


class SimulatedGpu(Gpu):
    """The PTX, the grid and the shared buffers are all read from the call that XLA would get."""

    def compile(self, kernel, results, grid, name, updated=()):
        on_a_card = super().compile(kernel, results, grid, name, updated)
        sizes, thread = [r.size * r.dtype.itemsize for r in results], _thread_with_denormals()

        def call(*args):
            likes = (jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args)
            (launch,) = launches_of(lower_for_cuda(on_a_card, *likes))

            def run(*operands):
                return thread.submit(simulate, launch, operands, sizes).result()

            return call_on_bytes(run, results, args)

        return call
