"""Makes kernels FFI targets of XLA's, and compiles them on a thread of their own.

A kernel's name follows from its IR, so a program can call it before LLVM has run. Python meanwhile
traces the next kernel, and XLA compiles the program. Every name leads to the runtime's
`jdnn_dispatch`, which waits for the kernel that the call's `key` stands for.
"""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import platform
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jdnn.pallas.llvm import cache, jit, origin
from jdnn.pallas.llvm.target import Target

# A process that loads a serialised executable can say no more than the name that it lacks.
_ADVICE = "__lives_in_one_process__to_ship_use_implementation_xla"
_KEY_DIGITS = 16
# The compiling thread needs the GIL between its few dozen calls into LLVM. By default it would wait
# 5 ms for it each time, which is longer in all than LLVM takes.
_SWITCH_SECONDS = 1e-4

_compiler = ThreadPoolExecutor(1, thread_name_prefix="jdnn-compiler")
_lock = threading.Lock()


@dataclasses.dataclass
class _Kernel:
    """A kernel's place in the runtime's table, and what has become of it."""

    symbol: str
    slot: int
    is_loaded: bool = False
    # Where its code was last stored.
    entry: cache.Entry | None = None
    # The runtime may hand these to XLA at any time, so they are kept.
    errors: list[bytes] = dataclasses.field(default_factory=list)

    def settle(self, handler: int | None, error: bytes | None) -> None:
        """Lets calls run, or fail. With neither argument, they wait."""
        _runtime().settle(self.slot, handler, error)


_kernels: dict[str, _Kernel] = {}


class _Runtime:
    """The functions of `dispatch.py`."""

    def __init__(self) -> None:
        pointer, bound = ctypes.c_void_p, ctypes.PYFUNCTYPE
        self.dispatch = jax.ffi.pycapsule(pointer(jit.address("jdnn_dispatch")))
        self.enter = bound(pointer, ctypes.c_int64)(jit.address("jdnn_enter"))
        self.settle = bound(None, pointer, pointer, ctypes.c_char_p)(jit.address("jdnn_settle"))


_runtime = functools.cache(_Runtime)


def _key(symbol: str) -> int:
    return int(symbol.removesuffix(_ADVICE)[-_KEY_DIGITS:], 16) - 2**63


def _registered(symbol: str) -> _Kernel:
    """Each step may be taken twice, so Ctrl-C between two of them does no harm."""
    with _lock:
        if symbol not in _kernels:
            jax.ffi.register_ffi_target(symbol, _runtime().dispatch, platform="cpu")
            _kernels[symbol] = _Kernel(symbol, _runtime().enter(_key(symbol)))
        return _kernels[symbol]


@contextlib.contextmanager
def _switching_often() -> Iterator[None]:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def _finish(kernel: _Kernel, build: Callable[[], bytes], entry: cache.Entry | None) -> None:
    """Stores a kernel's code in `entry`, and loads it. An error goes to whatever calls it."""
    if kernel.is_loaded and entry is None:
        return
    try:
        with _switching_often():
            stored = kernel.entry and kernel.entry.read()
            code = stored.partition(b"\n")[2] if stored else build()
            if entry:
                entry.write(f"{kernel.symbol}\n".encode() + code)
                kernel.entry = entry
            if not kernel.is_loaded:
                kernel.settle(jit.load(code, kernel.symbol), None)
                kernel.is_loaded = True
    except Exception as error:
        if not kernel.is_loaded:
            kernel.errors.append(f"jdnn could not compile a kernel: {error!r}".encode())
            kernel.settle(None, kernel.errors[-1])


def _start(symbol: str, build: Callable[[], bytes], entry: cache.Entry | None = None) -> str:
    kernel = _registered(symbol)
    kernel.settle(None, None)  # After an error, calls wait for this attempt.
    try:
        _compiler.submit(_finish, kernel, build, entry)
    except RuntimeError:  # Python is shutting down, and starts no more work on threads.
        _finish(kernel, build, entry)
    return symbol


def _start_stored(stored: bytes) -> str:
    """An entry on disk is the name of an FFI target on a line, then the object file for it."""
    line, _, code = stored.partition(b"\n")
    return _start(line.decode(), lambda: code)


def _start_compiling(name: str, text: str, target: Target, entry: cache.Entry | None) -> str:
    """Names a kernel by its IR, so that a program from JAX's cache finds it in a later process."""
    digest = hashlib.sha256(f"{name}{target}{text}".encode()).hexdigest()[:_KEY_DIGITS]
    symbol = f"jdnn_{name}_{digest}{_ADVICE}"
    return _start(symbol, lambda: jit.emit(text.replace(jit.HANDLER, symbol), target), entry)


def wait() -> None:
    """Returns once every kernel that has been lowered so far is compiled, loaded and stored."""
    _compiler.submit(int).result()


def register_group(group: str) -> None:
    """Registers all the kernels that the disk holds for a call (see `origin`)."""
    for stored in cache.entries(group):
        _start_stored(stored)


def run(
    name: str, module: Callable[[], str], target: Target, results: Sequence[Any], *args: jax.Array
) -> list[jax.Array]:
    """Calls the `HANDLER` that some IR defines. `module` gives it, unless the disk has its code."""
    entry = origin.entry(name)
    stored = entry and entry.read()
    symbol = _start_stored(stored) if stored else _start_compiling(name, module(), target, entry)
    avals = tuple(jax.core.ShapedArray(like.shape, like.dtype) for like in results)
    return _ffi_call(origin.label(name)).bind(*args, symbol=symbol, avals=avals)


@functools.partial(jax.jit, static_argnames=("primitive", "symbol", "avals"))
def _run_eagerly(primitive: Primitive, *args: jax.Array, symbol: str, avals: object) -> Any:
    return primitive.bind(*args, symbol=symbol, avals=avals)


@functools.cache
def _ffi_call(label: str) -> Primitive:
    """`jax.ffi.ffi_call` by another name, as XLA's profile names a call after its primitive."""

    def lower(ctx: mlir.LoweringRuleContext, *args: Any, symbol: str, avals: object) -> Any:
        return jax.ffi.ffi_lowering(symbol)(ctx, *args, key=np.int64(_key(symbol)))

    primitive = Primitive(label)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *args, symbol, avals: avals)
    primitive.def_impl(functools.partial(_run_eagerly, primitive))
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
        jax.ffi.register_ffi_target("jdnn_probe", _runtime().dispatch, platform="cpu")
    except RuntimeError as error:
        return f"this jaxlib could not register one: {error}"
    return None
