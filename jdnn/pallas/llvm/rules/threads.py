"""Rules for what grid points do together: atomic adds, and sums across a warp."""

import math

import numpy as np
from jax.extend.core import JaxprEqn

from jdnn.pallas.llvm import ir
from jdnn.pallas.llvm.access import Span
from jdnn.pallas.llvm.builder import Builder, Value, unsupported
from jdnn.pallas.llvm.ir import I32
from jdnn.pallas.llvm.lowering import Lowering, aval_of, lowers
from jdnn.pallas.llvm.target import WARP

# Each type's name in PTX, and the letter of its registers in inline assembly.
_PTX_TYPES = {
    "float32": ("f32", "f"),
    "float64": ("f64", "d"),
    "int32": ("s32", "r"),
    "uint32": ("u32", "r"),
    "int64": ("u64", "l"),
    "uint64": ("u64", "l"),
}


def add_atomically(builder: Builder, span: Span, value: Value) -> None:
    """With relaxed ordering, in as few instructions as the target and the alignment allow."""
    dtype, terms = span.dtype, builder.scalars(value)
    if dtype.name not in _PTX_TYPES:
        raise unsupported(f"an atomic add of {dtype}")
    aligned = span.alignment_at(0) // dtype.itemsize
    lanes = math.gcd(builder.target.atomic_lanes(dtype), aligned, span.size)
    if builder.target.is_cuda:
        for start in range(0, span.size, lanes):
            _reduce(builder, span.at(builder, start), terms[start : start + lanes], dtype)
        return
    for lane, term in enumerate(terms):
        operation = "fadd" if dtype.kind == "f" else "add"
        address = span.at(builder, lane)
        builder.effect(term.type, f"atomicrmw {operation} {address.text}, {term.text} monotonic")


def _reduce(builder: Builder, address: ir.Value, terms: list[ir.Value], dtype: np.dtype) -> None:
    """PTX's `red`. For an atomic of its own, LLVM may emit a loop."""
    name, register = _PTX_TYPES[dtype.name]
    operands = ", ".join(f"${k + 1}" for k in range(len(terms)))
    if len(terms) > 1:
        name, operands = f"v{len(terms)}.{name}", f"{{{operands}}}"
    builder.assembly(
        f"red.relaxed.gpu.global.add.{name} [$0], {operands};",
        "l" + f",{register}" * len(terms),
        [builder.cast("addrspacecast", address, ir.GLOBAL_POINTER), *terms],
    )


@lowers("jdnn_warp_sum")
def _warp_sum(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    builder, threads = lowering.builder, lowering.grid[-1].only.high
    if not lowering.target.has_warps:
        raise unsupported("`warp_sum` on a target without warps")
    if WARP % threads:
        raise unsupported(f"`warp_sum` over {threads} grid points, which do not divide a warp")
    if {"cond", "scan", "while", "jdnn_fold"} & set(lowering.enclosing):
        raise unsupported("`warp_sum` inside a loop or a branch, where threads may part")

    def butterfly(total: ir.Value) -> ir.Value:
        for step in range(threads.bit_length() - 1):
            total = builder.fadd(total, _exchange(builder, total, 1 << step))
        return total

    def running_sum(term: ir.Value) -> ir.Value:
        """The host runs a warp's threads in order, with one scratch."""
        slot = lowering.allocate(8)
        total = builder.fadd(builder.load(slot, term.type, 8), term)
        is_first = builder.icmp_unsigned("==", lowering.program_ids[-1].only, I32(0))
        total = builder.select(is_first, term, total)
        builder.store(total, slot, 8)
        return total

    (value,), shape = operands, aval_of(eqn.outvars[0]).shape
    total = butterfly if lowering.target.is_cuda else running_sum
    totals = list(map(total, builder.scalars(value)))
    return [builder.shuffle(totals, np.arange(value.lanes).reshape(shape))]


def _exchange(builder: Builder, number: ir.Value, distance: int) -> ir.Value:
    """What the thread whose number differs in the bit `distance` holds, a word at a time.

    The shuffle names the whole warp, but does not wait for threads that have ended.
    """
    words = builder.bitcast(number, ir.vector(I32, 2 if number.type == ir.DOUBLE else 1))
    for k in map(I32, range(words.type.count)):
        operands = I32(-1), builder.extract_element(words, k), I32(distance), I32(WARP - 1)
        word = builder.call_named("llvm.nvvm.shfl.sync.bfly.i32", I32, *operands)
        words = builder.insert_element(words, word, k)
    return builder.bitcast(words, number.type)
