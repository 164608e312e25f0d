"""Keeps every index inside its axis. On a target that `traps`, one that had to move is reported.

A clamp makes any data safe, but it would also hide a kernel's own mistake from guard pages.
"""

import dataclasses
import hashlib

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn
from llvmlite import ir

from jdnn.pallas.llvm.builder import (
    I1,
    I8,
    I64,
    POINTER,
    VOID,
    Builder,
    Value,
    each_part,
    shaped_like,
)
from jdnn.pallas.llvm.intrinsics import PREFETCHED
from jdnn.pallas.llvm.rules.conversions import convert

# The runtime's function that is given the source lines of an access that was out of range.
TRAP = "jdnn_trap"
_FLAG = "flag."


@dataclasses.dataclass(frozen=True)
class Clamped(Value):
    """An index that the kernel means to be clamped: the result of `intrinsics.clamped`."""


def clamp(
    builder: Builder, index: Value, dtype: np.dtype, size: int, length: int, element: ir.Type
) -> Value:
    """The interpreter's rule: a negative index counts from the end, then all are clamped.

    LLVM removes what it can prove idle, as for loop counters. Unsigned indices cost least.
    """

    def clamp_part(part: ir.Value) -> ir.Value:
        start = convert(builder, part, dtype, np.dtype(f"int{element.width}"))
        kind = start.type
        if dtype.kind == "i":
            wrapped = builder.intrinsic("smax", kind, builder.add(start, kind(size)), kind(0))
            start = builder.select(builder.icmp_signed("<", start, kind(0)), wrapped, start)
        return builder.intrinsic("umin", kind, start, kind(size - length))

    return each_part(clamp_part, index)


def check(builder: Builder, eqn: JaxprEqn, index: Value, dtype: np.dtype, last: int) -> None:
    """Raises an access's flag if a lane of its index is negative or past `last`.

    A branch here would change which products LLVM fuses into sums, and so the kernel under test.
    """
    if not builder.target.traps or isinstance(index, Clamped):
        return
    if str(eqn.source_info.name_stack).endswith(PREFETCHED):
        return
    flag = _flag(builder.module, source_info_util.summarize(eqn.source_info, num_frames=3))
    for part in builder.fill_padding(index, 0).parts if index.lanes > 1 else index.parts:
        wide = convert(builder, part, dtype, np.dtype(np.int64))
        outside = builder.icmp_unsigned(">", wide, shaped_like(part, I64)(last))
        if isinstance(outside.type, ir.VectorType):
            outside = builder.intrinsic("vector.reduce.or", I1, outside)
        builder.store(builder.or_(builder.load(flag, typ=I8), builder.zext(outside, I8)), flag)


def trap_where_flagged(builder: Builder) -> None:
    """Ends a grid point: calls `TRAP` for each flag that it raised."""
    for flag in [flag for name, flag in builder.module.globals.items() if name.startswith(_FLAG)]:
        with builder.if_then(builder.trunc(builder.load(flag, typ=I8), I1)):
            builder.store(I8(0), flag)
            builder.call_named(TRAP, VOID, builder.gep(flag, [I64(1)], source_etype=I8))


def _flag(module: ir.Module, lines: str) -> ir.Value:
    """The address of a byte that starts as 0. The source lines follow it, as a C string."""
    data = bytearray(f"\0{lines}\0".encode())
    name = _FLAG + hashlib.sha256(data).hexdigest()[:16]
    if name not in module.globals:
        flag = ir.GlobalVariable(module, ir.ArrayType(I8, len(data)), name)
        flag.initializer, flag.linkage, flag.type = flag.value_type(data), "private", POINTER
    return module.globals[name]
