"""A small CPU backend for Pallas: kernel jaxpr to LLVM vector code, run on XLA's thread pool.

It knows no operator. A kernel takes whole-array refs, its grid points are independent, and its
values are scalars or vectors. docs/backend.md lists the subset.
"""

from jdnn.pallas.llvm import intrinsics
from jdnn.pallas.llvm.call import compiled_call, unvarying
from jdnn.pallas.llvm.jit import why_unavailable
from jdnn.pallas.llvm.target import Target, host_target

__all__ = ["Target", "compiled_call", "host_target", "intrinsics", "unvarying", "why_unavailable"]
