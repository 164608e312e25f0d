"""The lowering rules. Importing this package fills `lowering.RULES`."""

from jdnn.pallas.llvm.rules import (
    arithmetic,
    control,
    conversions,
    instructions,
    lanes,
    memory,
    threads,
)

__all__ = ["arithmetic", "control", "conversions", "instructions", "lanes", "memory", "threads"]
