"""A CPU and a GPU on which every buffer of a kernel, scratch too, touches a forbidden page.

Their kernels trap where they would clamp an index, so that no stray access is hidden from those.
"""

import ctypes
import dataclasses
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import llvmlite.binding as llvm
import numpy as np

from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.gpu.device import Gpu
from jdnn.pallas.llvm import bounds, jit
from jdnn.pallas.llvm.call import kernel_ir
from jdnn.pallas.llvm.intrinsics import reinterpret

# Stands in for the runtime. The frame is: point, points, scratch bytes, arguments, results.
RUNTIME = """
define ptr @nth(ptr %frame, i64 %list, i64 %n) {
  %list_at = getelementptr ptr, ptr %frame, i64 %list
  %buffers = load ptr, ptr %list_at
  %at = getelementptr ptr, ptr %buffers, i64 %n
  %data = load ptr, ptr %at
  ret ptr %data
}
define ptr @jdnn_argument(ptr %frame, i64 %n) {
  %data = call ptr @nth(ptr %frame, i64 3, i64 %n)
  ret ptr %data
}
define ptr @jdnn_result(ptr %frame, i64 %n) {
  %data = call ptr @nth(ptr %frame, i64 4, i64 %n)
  ret ptr %data
}
define ptr @jdnn_launch(ptr %frame, ptr %point, i64 %points, i64 %bytes) {
  %points_at = getelementptr i64, ptr %frame, i64 1
  %bytes_at = getelementptr i64, ptr %frame, i64 2
  store ptr %point, ptr %frame
  store i64 %points, ptr %points_at
  store i64 %bytes, ptr %bytes_at
  ret ptr null
}
define void @jdnn_advise(ptr %frame, i64 %n, i64 %bytes) { ret void }
"""
POINTER = ctypes.c_void_p
mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = POINTER, ctypes.c_size_t, ctypes.c_int

_trapped = threading.local()


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _note_trap(lines):
    """Unlike the runtime's, this returns, so that one run finds every access that traps."""
    _trapped.accesses.add(lines.decode())


llvm.add_symbol(bounds.TRAP, ctypes.cast(_note_trap, POINTER).value)


def guarded(content, at_end, writable=True):
    """A copy whose last or first byte is next to a guard page."""
    page, size = mmap.PAGESIZE, content.nbytes
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    start = page + (inner - size if at_end else 0)
    copy = memory[start : start + size].view(content.dtype).reshape(content.shape)
    copy[...] = content
    assert mprotect(memory.ctypes.data, len(memory), 0) == 0
    assert (
        mprotect(memory.ctypes.data + page, inner, mmap.PROT_READ | mmap.PROT_WRITE * writable) == 0
    )
    return copy


def run_guarded(handler, arrays, results, at_end):
    """The garbage in results and scratch, and the order of the points, differ with `at_end`."""

    def garbage(size):
        return np.full(size, 0xFF if at_end else 0x55, np.uint8)

    inputs = [guarded(np.asarray(array), at_end, writable=False) for array in arrays]
    outputs = [
        guarded(garbage(r.size * r.dtype.itemsize).view(r.dtype).reshape(r.shape), at_end)
        for r in results
    ]
    lists = [
        np.array([array.ctypes.data for array in side], np.uint64) for side in (inputs, outputs)
    ]
    frame = np.array([0, 0, 0, *(each.ctypes.data for each in lists)], np.uint64)
    handler(frame.ctypes.data)
    point = ctypes.CFUNCTYPE(None, POINTER, POINTER, ctypes.c_int64)(int(frame[0]))
    scratch = guarded(garbage(int(frame[2])), at_end)
    _trapped.accesses = set()
    for index in range(int(frame[1]))[:: 1 if at_end else -1]:
        point(frame.ctypes.data, scratch.ctypes.data, index)
    if _trapped.accesses:
        accesses = "\n\n".join(sorted(_trapped.accesses))
        raise IndexError(f"an index is out of range, and not `clamped`, at\n{accesses}")
    return [np.array(output) for output in outputs]


def guarded_call(kernel, results, grid, target, args, updated=()):
    """The kernel as a function of NumPy arrays like `args`. A stray access is fatal.

    It runs twice, once for each edge of its buffers. What differs between the two depends on
    garbage or on the order of the grid, and becomes NaN or -1. Only the atomic sums in `updated`
    results may depend on that order.
    """
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(RUNTIME), target.machine())
    code = jit.emit(kernel_ir(kernel, results, grid, target, args, updated), target)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    dtypes = [arg.dtype for arg in args]

    def call(*arrays):
        assert [array.dtype for array in arrays] == dtypes
        handler = ctypes.CFUNCTYPE(POINTER, POINTER)(engine.get_function_address(jit.HANDLER))
        first, second = (run_guarded(handler, arrays, results, at_end) for at_end in (False, True))
        pairs = enumerate(zip(first, second, strict=True))
        return [a if n in updated else _where_equal(a, b) for n, (a, b) in pairs]

    return call


def call_on_bytes(function, results, args):
    """Has XLA call a function from the flat bytes of `args` to those of `results`, in NumPy.

    XLA's threads know nothing of `jax.enable_x64`, and would narrow any wider type.
    """
    sizes = [jax.ShapeDtypeStruct([r.size * r.dtype.itemsize], np.uint8) for r in results]
    given = (reinterpret(arg.ravel(), "u1") for arg in args)
    found = jax.pure_callback(lambda *data: function(*map(np.asarray, data)), sizes, *given)
    pairs = zip(found, results, strict=True)
    return [reinterpret(data, like.dtype).reshape(like.shape) for data, like in pairs]


class _Guarded:
    """Runs every kernel through `guarded_call`."""

    def compile(self, kernel, results, grid, name, updated=()):
        def call(*args):
            target = dataclasses.replace(self.target, traps=True)
            build = jax.enable_x64(jax.config.jax_enable_x64)(guarded_call)
            # A lowering's thread gives each equation the operator's source lines, not the kernel's.
            with ThreadPoolExecutor(1) as thread:
                built = thread.submit(build, kernel, results, grid, target, args, updated)
            on_host = built.result()
            likes = [jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args]

            def on_bytes(*given):
                pairs = zip(given, likes, strict=True)
                arrays = [data.view(like.dtype).reshape(like.shape) for data, like in pairs]
                return [result.ravel().view(np.uint8) for result in on_host(*arrays)]

            return call_on_bytes(on_bytes, results, args)

        return call


class GuardedCpu(_Guarded, Cpu):
    pass


class GuardedGpu(_Guarded, Gpu):
    pass


def _where_equal(first, second):
    bits = np.dtype(f"i{first.itemsize}")
    return np.where(first.view(bits) == second.view(bits), first.view(bits), -1).view(first.dtype)
