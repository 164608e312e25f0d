"""Keeps every index inside its axis. On a target that `traps`, one that had to move is reported.

A clamp makes any data safe, but it would also hide a kernel's own mistake from guard pages.
"""

import dataclasses
import functools
import hashlib

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jdnn.pallas.llvm import ir
from jdnn.pallas.llvm.builder import Builder, Value, each_part
from jdnn.pallas.llvm.flow import when
from jdnn.pallas.llvm.intrinsics import PREFETCHED
from jdnn.pallas.llvm.ir import I1, I8, I64, POINTER, VOID, shaped_like
from jdnn.pallas.llvm.rules.conversions import convert

# The runtime's function that is given the source lines of an access that was out of range.
TRAP = "jdnn_trap"
_FLAG = "flag."


@dataclasses.dataclass
class Clamped(Value):
    """An index that the kernel means to be clamped: the result of `intrinsics.clamped`."""


def clamp(
    builder: Builder,
    index: Value,
    dtype: np.dtype,
    size: ir.Value | int,
    length: int,
    element: ir.Type,
) -> Value:
    """The interpreter's rule: a negative index counts from the end, then all are clamped.

    Nothing is emitted where the index's bounds prove it in range. Unsigned indices cost least.
    """

    def clamp_part(part: ir.Value) -> ir.Value:
        kind = shaped_like(part, element)
        start = builder.resize(part, kind, is_signed=dtype.kind == "i")
        whole = kind(size) if isinstance(size, int) else size
        if dtype.kind == "i" and start.low < 0:
            wrapped = builder.extremum("smax", builder.add(start, whole), kind(0))
            start = builder.select(builder.icmp_signed("<", start, kind(0)), wrapped, start)
        return builder.extremum("umin", start, builder.sub(whole, kind(length)))

    return each_part(clamp_part, index)


def check(
    builder: Builder, eqn: JaxprEqn, index: Value, dtype: np.dtype, last: ir.Value | int
) -> None:
    """Raises an access's flag if a lane of its index is negative or past `last`.

    A branch here would change which products LLVM fuses into sums, and so the kernel under test.
    """
    if not builder.target.traps or isinstance(index, Clamped):
        return
    least = last if isinstance(last, int) else last.low
    if all(part.low >= 0 and part.high <= least for part in index.parts):
        return
    if str(eqn.source_info.name_stack).endswith(PREFETCHED):
        return
    flag = _flag(builder.module, source_info_util.summarize(eqn.source_info, num_frames=3))
    for part in builder.fill_padding(index, 0).parts if index.lanes > 1 else index.parts:
        wide = convert(builder, part, dtype, np.dtype(np.int64))
        outside = builder.icmp_unsigned(
            ">", wide, wide.type(last) if isinstance(last, int) else last
        )
        if outside.type.is_vector:
            outside = builder.intrinsic("vector.reduce.or", I1, outside)
        builder.store(builder.or_(builder.load(flag, I8, 1), builder.zext(outside, I8)), flag, 1)


def trap_where_flagged(builder: Builder) -> None:
    """Ends a grid point: calls `TRAP` for each flag that it raised."""
    for flag in [_address(name) for name in builder.module if name.startswith(_FLAG)]:
        is_raised = builder.trunc(builder.load(flag, I8, 1), I1)
        when(builder, is_raised, functools.partial(_trap, builder, flag))


def _trap(builder: Builder, flag: ir.Value) -> None:
    builder.store(I8(0), flag, 1)
    builder.call_named(TRAP, VOID, builder.gep(flag, I64(1)))


def _flag(module: ir.Module, lines: str) -> ir.Value:
    """The address of a byte that starts as 0. The source lines follow it, as a C string."""
    data = f"\0{lines}\0".encode()
    name, escaped = _FLAG + hashlib.sha256(data).hexdigest()[:16], data.hex("\\")
    module[name] = f'@{name} = private global [{len(data)} x i8] c"\\{escaped}"'
    return _address(name)


def _address(name: str) -> ir.Value:
    return ir.Value(POINTER, f"@{name}")
