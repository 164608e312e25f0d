"""The products of `gemm`, with both sides rounded to bfloat16 and the sums in float32.

The processor's dot product multiplies pairs. Step d of the depth is paired with the step half the
depth later, so no lane has to move. A pair travels as one 32-bit word, which lets `gemm`
pack, stage and broadcast it as it does any other element.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.cpu.matmul import gemm
from jdnn.pallas.cpu.matmul.gemm import Rows
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, each, each_block, quotient
from jdnn.typing import Index, Lanes, Ref


def _pairs(first: Array, second: Array) -> Array:
    low, high = (
        lax.bitcast_convert_type(half.astype(jnp.bfloat16), jnp.uint16).astype(jnp.uint32)
        for half in (first, second)
    )
    return low | high << 16


def _multiply_add(total: Array, pair: Array, pairs: Array) -> Array:
    sides = jnp.broadcast_to(pair, pairs.shape), pairs
    return simd.dot_add(total, *(lax.bitcast_convert_type(s, jnp.bfloat16).ravel() for s in sides))


def pack(cpu: Cpu, matrices: Array) -> Array:
    even = jnp.pad(matrices, [(0, 0)] * (matrices.ndim - 2) + [(0, matrices.shape[-2] % 2), (0, 0)])
    return gemm.pack(cpu, _pairs(*jnp.split(even, 2, axis=-2)))


def multiply(
    cpu: Cpu,
    shape: tuple[Index, int, int],
    left: Rows,
    right: Callable[[Index, Lanes], Array],
    out: Rows,
    *,
    add: bool,
) -> None:
    count, depth, columns = shape
    half = cdiv(depth, 2)

    def through(pairs: Ref) -> None:
        @each(count)
        def pair_row(i: Index) -> None:
            @each_block(half, cpu.vector_block(jnp.float32, 4))
            def pair_lanes(lanes: Lanes) -> None:
                row, later = left.ref.at[left.row(i)], half + lanes.start
                second = simd.load(row, left.start + later, lanes.size, depth - later)
                pairs[i, lanes] = _pairs(left.ref[left.at(i, lanes)], second)

        rows, paired = lambda i: lambda d: pairs[i, d], (count, half, columns)
        gemm.gemm(cpu, paired, rows, right, out.ref, out.at, add=add, multiply_add=_multiply_add)

    pl.run_scoped(through, scratch(jnp.uint32, left.limit, half + 16))


def add_transposed_product(
    cpu: Cpu, shape: tuple[int, Index, int], left: Rows, right: Rows, out: Ref
) -> None:
    height, count, columns = shape
    half, limit = quotient(count + 1, 2), cdiv(left.limit, 2)

    def paired(matrix: Rows, i: Index, lanes: Lanes) -> Array:
        *row, channels = matrix.at(i + half, lanes)  # Of an odd count, the last has no partner.
        second = matrix.ref[*map(simd.clamped, row), channels]
        return _pairs(matrix.ref[matrix.at(i, lanes)], jnp.where(i + half < count, second, 0))

    def through(pairs: Ref) -> None:
        @each(half)
        def pair_rows(i: Index) -> None:
            @each_block(height, cpu.vector_block(jnp.float32, 4))
            def pair_lanes(lanes: Lanes) -> None:
                pairs[i, lanes] = paired(left, i, lanes)

        gemm.gemm(
            cpu,
            (height, half, columns),
            lambda column: lambda i: pairs[i, column],
            lambda i, lanes: lax.bitcast_convert_type(paired(right, i, lanes), jnp.float32),
            out,
            lambda row, lanes: (row, lanes),
            add=True,
            stage=limit,
            multiply_add=_multiply_add,
        )

    pl.run_scoped(through, scratch(jnp.uint32, limit, height + 16))
