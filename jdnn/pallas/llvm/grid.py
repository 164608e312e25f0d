"""From a kernel to the code of one of its grid points, which every target then launches."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import Jaxpr
from jax.sharding import AbstractMesh, use_abstract_mesh

from jdnn.pallas.llvm import bounds, ir, staging
from jdnn.pallas.llvm.builder import Builder, scalar, unsupported
from jdnn.pallas.llvm.ir import I32, I64
from jdnn.pallas.llvm.lowering import Lowering
from jdnn.pallas.llvm.sizes import Sizes
from jdnn.typing import Ref, Shape, Shaped

# Any pytree of shapes and types.
Results = TypeVar("Results")


def unvarying(results: Results) -> Results:
    """Inside `shard_map`, `pallas_call` needs to be told that results vary over no mesh axis."""
    nowhere = jax.sharding.ManualAxisType()
    return jax.tree.map(
        lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype, manual_axis_type=nowhere), results
    )


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Pauses Python's collector. A trace's objects would set it off often, and all die soon after.

    Of several threads, only the one that found it on turns it on again.
    """
    was_on = gc.isenabled()
    try:
        if was_on:
            gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()


def trace(
    kernel: Callable[..., None], out_shape: object, grid: Shape, args: Sequence[Shaped]
) -> Jaxpr:
    """The kernel as a function of its arguments' refs, and then its results'."""
    likes = [*args, *jax.tree.leaves(out_shape)]
    for shape in (grid, *(like.shape for like in likes)):
        if max(shape, default=0) >= 2**31:
            raise unsupported(f"a grid or an array of shape {shape}: each axis has 32-bit indices")

    def with_a_result(*refs: Ref) -> jax.Array:
        kernel(*refs)
        return jax.numpy.int32(0)

    # `pallas_call` would trace an index map for every ref, so it only sets the grid. The result
    # keeps JAX from dropping the scope.
    def with_refs(out: Ref) -> None:
        refs = (pl.MemorySpace.ANY(like.shape, like.dtype) for like in likes)
        out[0] = pl.run_scoped(with_a_result, *refs)

    unused = unvarying(jax.ShapeDtypeStruct((1,), np.int32))
    # A kernel sees one shard. The caller's mesh would only get into the types of its values.
    with staging.for_backend(True), use_abstract_mesh(AbstractMesh((), ())):
        traced = jax.make_jaxpr(pl.pallas_call(with_refs, unused, grid=grid))()
    return traced.eqns[-1].params["jaxpr"].eqns[0].params["jaxpr"]


def emit_point(
    builder: Builder, jaxpr: Jaxpr, sizes: Sizes, index: ir.Value, scratch: ir.Value
) -> int:
    """Emits the point at a 64-bit row-major `index`. Returns the bytes of scratch that it needs."""
    kind = I32 if sizes.points(builder).high <= I32.high else I64
    rest, ids = builder.trunc(index, kind), []
    for size in (builder.trunc(size, kind) for size in reversed(sizes.grid)):
        ids.append(scalar(builder.trunc(builder.divide("urem", rest, size), I32)))
        rest = builder.divide("udiv", rest, size)
    grid = [scalar(builder.trunc(size, I32)) for size in sizes.grid]
    lowering = Lowering(builder, scalar(scratch), grid, ids[::-1])
    lowering.run(jaxpr, sizes.buffers)
    bounds.trap_where_flagged(builder)
    return lowering.scratch_bytes
