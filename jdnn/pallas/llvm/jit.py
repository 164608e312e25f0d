"""Turns LLVM IR into machine code, and machine code into an FFI target of XLA's."""

import contextlib
import ctypes
import functools
import hashlib
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import llvmlite.binding as llvm
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jdnn.pallas.llvm import cache, origin
from jdnn.pallas.llvm.runtime import runtime_ir
from jdnn.pallas.llvm.target import Target, host_target

HANDLER = "jdnn_handler"
# A process that loads a serialised executable can say no more than the name that it lacks.
_ADVICE = "__lives_in_one_process__to_ship_use_implementation_xla"

_PROBE = f"""
declare i1 @jdnn_answer_query(ptr)
define ptr @{HANDLER}(ptr %frame) {{
  call i1 @jdnn_answer_query(ptr %frame)
  ret ptr null
}}
"""

_lock = threading.Lock()
_registered: dict[str, bytes] = {}


@contextlib.contextmanager
def optimised(text: str, target: Target) -> Iterator[tuple[llvm.TargetMachine, llvm.ModuleRef]]:
    """Parses and optimises IR. Nothing of LLVM's outlives the block."""
    machine = target.machine()
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        # Kernels state their own vectors and unrolling; LLVM's would only slow the first call.
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, tuning)
        for function in module.functions:
            if not function.is_declaration:
                passes.getFunctionPassManager().run(function, passes)
        yield machine, module


def emit(text: str, target: Target) -> bytes:
    """An object file."""
    with optimised(text, target) as (machine, module):
        return machine.emit_object(module)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    """The one linker that holds the runtime and every kernel, for the life of the process."""
    target = host_target()
    code = cache.remembered("runtime", cache.key(target), lambda: emit(runtime_ir(), target))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    return engine


def _compiled(name: str, text: str, target: Target) -> bytes:
    """The name of an FFI target on a line, then the object file that defines it.

    The name follows from the content, so a program in JAX's persistent cache finds the same
    kernel in a later process.
    """
    digest = hashlib.sha256(f"{target}{text}".encode()).hexdigest()[:24]
    symbol = f"jdnn_{name}_{digest}{_ADVICE}"
    code = _registered.get(symbol) or emit(text.replace(HANDLER, symbol), target)
    return f"{symbol}\n".encode() + code


def _register(compiled: bytes) -> str:
    line, _, code = compiled.partition(b"\n")
    symbol = line.decode()
    with _lock:
        if symbol not in _registered:
            engine = _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            handler = ctypes.c_void_p(engine.get_function_address(symbol))
            jax.ffi.register_ffi_target(symbol, jax.ffi.pycapsule(handler), platform="cpu")
            _registered[symbol] = code
    return symbol


def register_group(group: str) -> None:
    """Registers all the kernels that the disk holds for a call (see `origin`)."""
    for compiled in cache.entries(group):
        _register(compiled)


def run(
    name: str, module: Callable[[], str], target: Target, results: Sequence[Any], *args: jax.Array
) -> list[jax.Array]:
    """Calls the `HANDLER` that some IR defines. `module` gives it, unless the disk has its code."""
    symbol = _register(origin.remembered(name, lambda: _compiled(name, module(), target)))
    avals = tuple(jax.core.ShapedArray(like.shape, like.dtype) for like in results)
    return _ffi_call(origin.label(name)).bind(*args, symbol=symbol, avals=avals)


@functools.cache
def _ffi_call(label: str) -> Primitive:
    """`jax.ffi.ffi_call` by another name, as XLA's profile names a call after its primitive."""

    def lower(ctx: mlir.LoweringRuleContext, *args: Any, symbol: str, avals: object) -> Any:
        return jax.ffi.ffi_lowering(symbol)(ctx, *args)

    primitive = Primitive(label)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *args, symbol, avals: avals)
    primitive.def_impl(jax.jit(primitive.bind, static_argnames=("symbol", "avals")))
    mlir.register_lowering(primitive, lower)
    return primitive


@functools.cache
def why_unavailable() -> str | None:
    """The reason that compiled kernels cannot run in this process, if there is one.

    This starts JAX's backends, so call it when a program is lowered and not on import.
    """
    system, machine = platform.system(), platform.machine()
    if system not in ("Linux", "Darwin") or machine not in ("x86_64", "aarch64", "arm64"):
        return f"they need Linux or macOS on x86-64 or ARM64, and this is {system} on {machine}"
    try:
        # JAX queues registrations until the backend starts, and a refusal would then abort that.
        jax.devices("cpu")
        _register(_compiled("probe", _PROBE, host_target()))
    except RuntimeError as error:
        return f"this jaxlib could not register one: {error}"
    return None
