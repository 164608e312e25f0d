"""`pallas_call`, compiled."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.experimental import pallas as pl
from llvmlite import ir

from jdnn.pallas.llvm import jit
from jdnn.pallas.llvm.builder import I1, I32, I64, POINTER, VOID, Builder, scalar, unsupported
from jdnn.pallas.llvm.lowering import Lowering
from jdnn.pallas.llvm.rules.memory import CACHE_LINE
from jdnn.pallas.llvm.target import Target

_HUGE_PAGES_FROM = 4 << 20

# Any pytree of shapes and types.
Results = TypeVar("Results")


def unvarying(results: Results) -> Results:
    """Inside `shard_map`, `pallas_call` needs to be told that results vary over no mesh axis."""
    nowhere = jax.sharding.ManualAxisType()
    return jax.tree.map(
        lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype, manual_axis_type=nowhere), results
    )


def compiled_call(
    kernel: Callable[..., None],
    out_shape: Results,
    *,
    grid: tuple[int, ...],
    target: Target,
    name: str,
) -> Callable[..., Any]:
    """Like `pl.pallas_call` with whole-array refs, but the grid's points run at once, natively.

    The kernel is compiled when the returned function is traced, so call that from a lowering
    rule for the CPU. Outputs and scratch start with arbitrary contents.
    """

    def call(*args: jax.Array) -> Any:
        shapes, tree = jax.tree.flatten(out_shape)
        # A flat array has only one layout. Around any other, XLA may move an axis of length 1 in
        # a reshape's layout, and then copy the whole array to move it back.
        flat = [jax.ShapeDtypeStruct((like.size,), like.dtype) for like in shapes]
        module = functools.partial(kernel_ir, kernel, out_shape, grid, target, args)
        results = jit.run(name, module, target, flat, *(arg.ravel() for arg in args))
        pairs = zip(results, shapes, strict=True)
        return jax.tree.unflatten(tree, [result.reshape(like.shape) for result, like in pairs])

    return call


def kernel_ir(
    kernel: Callable[..., None],
    out_shape: Results,
    grid: tuple[int, ...],
    target: Target,
    args: Sequence[jax.Array],
) -> str:
    """A module whose handler passes the kernel's `point` function to the runtime."""
    shapes = [jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args]
    for shape in (grid, *(like.shape for like in jax.tree.leaves((shapes, out_shape)))):
        if max(shape, default=0) >= 2**31:
            raise unsupported(f"a grid or an array of shape {shape}: each axis has 32-bit indices")
    traced = jax.make_jaxpr(pl.pallas_call(kernel, unvarying(out_shape), grid=grid))(*shapes)
    jaxpr = traced.eqns[-1].params["jaxpr"]
    module, ref_count = ir.Module(), len(jaxpr.invars)

    def function(name: str, result: ir.Type, *parameters: ir.Type) -> ir.Function:
        return ir.Function(module, ir.FunctionType(result, parameters), name)

    # `noalias` constrains only memory that is written, and XLA gives each result its own.
    body = function("body", VOID, I64, *[POINTER] * (1 + ref_count))
    index, scratch, *refs = body.args
    for pointer in (scratch, *refs):
        pointer.add_attribute("noalias")
    builder = Builder(body.append_basic_block(), target)
    ids = [
        builder.urem(builder.udiv(index, I64(math.prod(grid[axis + 1 :]))), I64(size))
        for axis, size in enumerate(grid)
    ]
    program_ids = [scalar(builder.trunc(id_, I32)) for id_ in ids]
    lowering = Lowering(builder, scalar(scratch), grid, program_ids)
    lowering.run(jaxpr, list(map(scalar, refs)))
    builder.ret_void()

    point = function("point", VOID, POINTER, POINTER, I64)
    frame, scratch, index = point.args
    builder = Builder(point.append_basic_block(), target)
    buffers = []
    for side, count in (("argument", len(args)), ("result", ref_count - len(args))):
        find = function(f"jdnn_{side}", POINTER, POINTER, I64)
        buffers += [builder.call(find, [frame, I64(n)]) for n in range(count)]
    builder.call(body, [index, scratch, *buffers])
    builder.ret_void()
    body.linkage = point.linkage = "internal"

    launch = function("jdnn_launch", POINTER, POINTER, POINTER, I64, I64)
    handler = function(jit.HANDLER, POINTER, POINTER)
    builder = Builder(handler.append_basic_block(), target)
    (frame,) = handler.args
    with builder.if_then(builder.call(function("jdnn_answer_query", I1, POINTER), [frame])):
        builder.ret(POINTER(None))
    advise = function("jdnn_advise", VOID, POINTER, I64, I64)
    for n, result in enumerate(jax.tree.leaves(out_shape)):
        size = result.size * result.dtype.itemsize
        if size >= _HUGE_PAGES_FROM and "linux" in target.triple:
            builder.call(advise, [frame, I64(n), I64(size)])
    sizes = I64(math.prod(grid)), I64(max(lowering.scratch_bytes, CACHE_LINE))
    builder.ret(builder.call(launch, [frame, point, *sizes]))
    return str(module)
