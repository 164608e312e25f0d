"""Carries JAX's settings from the thread that lowers a program to the one that partitions it.

A block such as `with jax.enable_x64():` binds one thread. XLA asks for a shard's code when it
compiles: on a thread of its own, and perhaps after the block has ended.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, use_abstract_mesh

Function = Callable[..., list[Array]]

# Those that decide what a function traces to, or whether it does.
_CARRIED: tuple[Any, ...] = (
    jax.enable_x64,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.default_matmul_precision,
)


@dataclasses.dataclass(frozen=True)
class Settings:
    values: tuple[object, ...]

    @classmethod
    def of_this_thread(cls) -> "Settings":
        return cls(tuple(setting.value for setting in _CARRIED))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for setting, value in zip(_CARRIED, self.values, strict=True):
                stack.enter_context(setting(value))
            # The caller's mesh may still be set, and would put sharding constraints in the shard.
            stack.enter_context(use_abstract_mesh(AbstractMesh((), ())))
            yield

    def call(self, function: Function, results: Sequence[ShapedArray], *args: Array) -> list[Array]:
        """`function(*args)`, both traced and lowered under these settings.

        A `with` block would not reach the lowering, whose rules trace functions of their own.
        """
        return _call_p.bind(*args, function=function, results=tuple(results), settings=self)


def _lower(
    ctx: mlir.LoweringRuleContext,
    *args: mlir.ir.Value,
    function: Function,
    results: object,
    settings: Settings,
) -> Sequence[Any]:
    with settings.restored():
        return mlir.lower_fun(function)(ctx, *args)


_call_p = Primitive("jdnn_shard")
_call_p.multiple_results = True
_call_p.def_abstract_eval(lambda *args, results, **_: results)
mlir.register_lowering(_call_p, _lower)
