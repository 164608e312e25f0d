"""Writes LLVM IR as text, and simplifies it on the way.

Most of a traced kernel is index arithmetic on constants and loop counters, and clamps that cannot
bind. Never writing those is many times cheaper than having LLVM read and remove them.
"""

from jdnn.pallas.llvm.ir.function import Module
from jdnn.pallas.llvm.ir.instructions import Instructions
from jdnn.pallas.llvm.ir.integers import shaped_like
from jdnn.pallas.llvm.ir.values import (
    BFLOAT,
    DOUBLE,
    FLOAT,
    GLOBAL_POINTER,
    HALF,
    I1,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Type,
    Value,
    integer,
    vector,
)

__all__ = [
    "BFLOAT",
    "DOUBLE",
    "FLOAT",
    "GLOBAL_POINTER",
    "HALF",
    "I1",
    "I8",
    "I32",
    "I64",
    "POINTER",
    "VOID",
    "Instructions",
    "Module",
    "Type",
    "Value",
    "integer",
    "shaped_like",
    "vector",
]
