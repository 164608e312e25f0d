"""Turns LLVM IR into machine code, and loads that into the process."""

import contextlib
import functools
import struct
import threading
from collections.abc import Iterator

import llvmlite.binding as llvm

from jdnn.pallas.llvm import cache
from jdnn.pallas.llvm.runtime import runtime_ir
from jdnn.pallas.llvm.target import Target, host_target

# The function of a kernel's module that answers XLA's call.
HANDLER = "jdnn_handler"

# In an ELF file: where the header lists the sections, a section's flags, and three of those.
_ELF_SECTIONS, _ELF_FLAGS = struct.Struct("<40xQ10xHH"), struct.Struct("<8xQ")
_WRITABLE, _LOADED, _EXECUTABLE = 1, 2, 4

# The target machines, the passes and the linker below are shared.
_lock = threading.RLock()
_machine = functools.cache(Target.machine)


@functools.cache
def _passes() -> llvm.ModulePassManager:
    """`ir` has done most of what LLVM's O2 would, which takes ten times as long as these."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


@contextlib.contextmanager
def optimised(text: str, target: Target) -> Iterator[tuple[llvm.TargetMachine, llvm.ModuleRef]]:
    """Parses and optimises IR. Nothing of the module's outlives the block."""
    with _lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _machine(target)
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        # Kernels state their own vectors and unrolling.
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        with tuning, llvm.create_pass_builder(machine, tuning) as builder:
            # A GPU's backend counts on the whole pipeline, as for the address spaces of pointers.
            passes = builder.getModulePassManager() if target.is_cuda else _passes()
            passes.run(module, builder)
        yield machine, module


def emit(text: str, target: Target) -> bytes:
    """An object file."""
    with optimised(text, target) as (machine, module):
        return machine.emit_object(module)


def load(code: bytes, symbol: str) -> int:
    """Links an object file for the life of the process, and gives the address of a function."""
    with _lock:
        _engine().add_object_file(llvm.ObjectFileRef.from_data(_constants_as_code(code)))
        return address(symbol)


def address(symbol: str) -> int:
    """That of a function which the runtime or a loaded object defines."""
    with _lock:
        return _engine().get_function_address(symbol)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    """The one linker that holds the runtime and every kernel."""
    target = host_target()
    entry = cache.entry("runtime", cache.key(target))
    code = cache.remembered(entry, lambda: emit(runtime_ir(), target))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    return engine


def _constants_as_code(code: bytes) -> bytes:
    """Marks an ELF object's read-only data as code, so that both are loaded into the same pages.

    Linux then merges neighbouring kernels' mappings, of which a process may have only 65,530.
    """
    if not code.startswith(b"\x7fELF"):
        return code
    marked, (first, size, count) = bytearray(code), _ELF_SECTIONS.unpack_from(code)
    for section in range(first, first + count * size, size):
        (flags,) = _ELF_FLAGS.unpack_from(code, section)
        if flags & (_WRITABLE | _LOADED) == _LOADED:
            marked[section + 8] |= _EXECUTABLE
    return bytes(marked)
