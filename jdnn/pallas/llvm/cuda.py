"""The CUDA target: a grid point is a thread, and XLA launches the kernel's PTX."""

import math
import re
from collections.abc import Callable, Sequence

import jax

from jdnn.pallas.llvm import cache, ir, jit, origin
from jdnn.pallas.llvm.builder import Builder, unsupported
from jdnn.pallas.llvm.flow import when
from jdnn.pallas.llvm.grid import emit_point, trace
from jdnn.pallas.llvm.ir import I32, I64, POINTER
from jdnn.pallas.llvm.sizes import Sizes
from jdnn.pallas.llvm.target import Target
from jdnn.typing import Result, Shape, Shaped

# XLA passes a pointer to each operand and then to each result, even to one that shares a buffer.
PTX_CALL = "__gpu$xla.gpu.ptx"
# So few threads fit on a multiprocessor however many registers each takes.
BLOCK_THREADS = 128


def _entry_name(name: str) -> str:
    """What PTX, and so a profile, calls a kernel."""
    return re.sub(r"[^A-Za-z0-9]", "_", f"jdnn_{origin.label(name)}")


def kernel_ptx(
    name: str,
    kernel: Callable[..., None],
    out_shape: object,
    grid: Shape,
    target: Target,
    args: Sequence[Shaped],
    updated: Sequence[int] = (),
) -> str:
    """A module with one entry. The grid is laid flat, since CUDA keeps its other axes short."""
    inputs, results = len(args) - len(updated), len(jax.tree.leaves(out_shape))
    builder = Builder(ir.Module(), target)
    # `noalias` lets arguments use the read-only cache. An updated one is its result's buffer.
    refs = [builder.parameter(POINTER, "noalias") for _ in range(inputs)]
    for _ in updated:
        builder.parameter(POINTER)
    refs += [builder.parameter(POINTER, "noalias") for _ in range(results)]
    block, thread = (
        builder.zext(builder.call_named(f"llvm.nvvm.read.ptx.sreg.{register}.x", I32), I64)
        for register in ("ctaid", "tid")
    )
    jaxpr = trace(kernel, out_shape, grid, args[:inputs])
    index = builder.add(builder.mul(block, I64(BLOCK_THREADS)), thread)
    sizes = Sizes.read(builder, kernel, grid, refs[:inputs], refs[inputs:])
    exists = builder.icmp_unsigned("<", index, sizes.points(builder))
    when(builder, exists, lambda: emit_point(builder, jaxpr, sizes, index, POINTER.zero))
    builder.define(_entry_name(name), how="ptx_kernel")
    with jit.optimised(str(builder.module), target) as (machine, module):
        ptx = machine.emit_assembly(module)
    if missing := re.search(r"\.extern .*", ptx):
        raise unsupported(f"a call on a GPU, where nothing would define `{missing[0]}`")
    return ptx


def run(
    name: str,
    ptx: Callable[[], str],
    grid: Shape,
    results: Sequence[Result],
    args: Sequence[jax.Array],
    updated: Sequence[int],
) -> Sequence[jax.Array]:
    """Launches what `kernel_ptx` gives, unless the disk has that. Updates happen in place."""
    blocks = -(-math.prod(grid) // BLOCK_THREADS)
    if blocks >= 2**31:
        raise unsupported(f"a grid of shape {grid}: CUDA launches fewer than 2³¹ blocks")
    code = cache.remembered(origin.entry(_entry_name(name)), lambda: ptx().encode()).decode()
    escaped = re.sub(r'["\\\n\t]', lambda found: f"\\{ord(found[0]):02X}", code)
    # XLA parses this as an MLIR dictionary.
    config = (
        f'{{name = "{_entry_name(name)}", kernel_type = "ptx", kernel_data = "{escaped}", '
        f"grid_x = {blocks}, grid_y = 1, grid_z = 1, "
        f"block_x = {BLOCK_THREADS}, block_y = 1, block_z = 1, shared_mem_bytes = 0}}"
    )
    return jax.ffi.ffi_call(
        PTX_CALL,
        results,
        input_output_aliases=dict(enumerate(updated, len(args) - len(updated))),
        custom_call_api_version=2,
        legacy_backend_config=config,
    )(*args)
