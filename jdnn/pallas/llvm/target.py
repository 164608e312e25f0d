"""The processor that code is generated for."""

import dataclasses
import functools
import os

import llvmlite.binding as llvm

ISA_VARIABLE = "JDNN_MAX_CPU_ISA"

# A cap removes the first feature of the next level; LLVM then removes all that depend on it.
_REMOVED_BY_CAP = {"sse4.2": ",-avx", "avx2": ",-avx512f", "avx512": ""}


@dataclasses.dataclass(frozen=True)
class Target:
    """An LLVM target, with the facts about its vector unit that kernels size their tiles by."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    converts_float16: bool
    counts_bits: bool

    def machine(self) -> llvm.TargetMachine:
        _initialize()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, jit=True)


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@functools.cache
def host_target(cap: str | None = None) -> Target:
    """This processor, using no x86 extension past `cap`, which defaults to `JDNN_MAX_CPU_ISA`."""
    cap = (cap or os.environ.get(ISA_VARIABLE) or "avx512").lower()
    if cap not in _REMOVED_BY_CAP:
        raise ValueError(f"{ISA_VARIABLE} is {cap!r}, but must be one of {list(_REMOVED_BY_CAP)}")
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if not triple.startswith("x86_64"):
        return Target(triple, cpu, "", 16, 32, converts_float16=True, counts_bits=True)
    present = llvm.get_host_cpu_features()
    features = present.flatten() + _REMOVED_BY_CAP[cap]
    if cap == "avx512" and present.get("avx512f"):
        counts_bits = bool(present.get("avx512vpopcntdq"))
        return Target(triple, cpu, features + ",-prefer-256-bit", 64, 32, True, counts_bits)
    if cap != "sse4.2" and present.get("avx"):
        return Target(triple, cpu, features, 32, 16, bool(present.get("f16c")), counts_bits=False)
    return Target(triple, cpu, features, 16, 16, converts_float16=False, counts_bits=False)
