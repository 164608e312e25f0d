"""Proves what an address is a multiple of. A GPU's wide loads fault at any other address.

The proof reads the instructions that computed each index, after its clamp, so it holds whatever the
data are. Nothing that a kernel asserts, as with `pl.multiple_of`, is believed.
"""

import math

from jdnn.pallas.llvm import ir
from jdnn.pallas.llvm.builder import Builder
from jdnn.pallas.llvm.ir import I64, POINTER
from jdnn.pallas.llvm.target import Target

# What XLA promises of every buffer on a GPU. It is also the widest load.
_BUFFER_ALIGNMENT = 16
# Enough for a clamp and the arithmetic before it. Each level may double the search.
_DEPTH = 10
_KEEP_FACTORS = "add", "sub", "mul", "resize", "select", "smin", "smax", "umin", "umax"


def of_buffer(target: Target, size: int) -> int:
    """That of a buffer of `size` bytes. It also holds for one that ends at a guard page.

    A CPU loads from any address, so nothing is claimed for it.
    """
    return math.gcd(_BUFFER_ALIGNMENT, size) if target.has_warps else 1


def after(alignment: int, index: ir.Value, stride_bytes: int) -> int:
    """That of an address once it has moved by `index` strides."""
    if stride_bytes % alignment == 0:
        return alignment
    return math.gcd(alignment, stride_bytes * _factor(index, _DEPTH))


def enforced(builder: Builder, address: ir.Value, alignment: int) -> ir.Value:
    """In a GPU's place, the host rounds addresses down, so that a false proof fails a test."""
    if alignment == 1 or builder.target.is_cuda:
        return address
    return builder.call_named("llvm.ptrmask.p0.i64", POINTER, address, I64(-alignment))


def _factor(number: ir.Value, depth: int) -> int:
    """A power of two that divides an integer. Wrapping around keeps such a factor."""
    if number.known is not None:
        return math.gcd(_BUFFER_ALIGNMENT, number.known)
    name, operands = number.operation, number.operands
    if not depth or name not in _KEEP_FACTORS:
        return 1
    factors = [_factor(x, depth - 1) for x in operands[name == "select" :]]
    return math.gcd(_BUFFER_ALIGNMENT, *([math.prod(factors)] if name == "mul" else factors))
