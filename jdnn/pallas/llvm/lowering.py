"""Walks a kernel's jaxpr, and emits each equation by the rule in `RULES` for its primitive."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jdnn.pallas.llvm import ir
from jdnn.pallas.llvm.builder import Aval, Builder, Value, unsupported
from jdnn.pallas.llvm.ir import I64

Rule = Callable[["Lowering", JaxprEqn, list[Value]], list[Value]]

# By the primitive's name, since JAX does not export all of the primitives themselves.
RULES: dict[str, Rule] = {}


def lowers(*primitives: str) -> Callable[[Rule], Rule]:
    """Enters a function from an equation and its operands to its results in `RULES`."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return register


aval_of: Callable[[Var | Literal], Aval] = operator.attrgetter("aval")


class Lowering:
    """The state of one grid point's code. `scratch_bytes` grows to the space that it needs."""

    def __init__(
        self, builder: Builder, scratch: Value, grid: Sequence[Value], ids: Sequence[Value]
    ):
        self.builder, self.target = builder, builder.target
        self.grid, self.program_ids = grid, ids
        self.scratch, self.scratch_bytes = scratch, 0
        # The primitives whose rules are being emitted, from the outermost.
        self.enclosing: list[str] = []

    def allocate(self, size: int) -> ir.Value:
        """The address of so many bytes of scratch, which no other call gives."""
        address = self.builder.gep(self.scratch.only, I64(self.scratch_bytes))
        self.scratch_bytes += size
        return address

    def run(self, closed: Jaxpr | ClosedJaxpr, args: Sequence[Value]) -> list[Value]:
        """Emits a jaxpr's equations in place, and returns its results."""
        jaxpr = cast(Jaxpr, getattr(closed, "jaxpr", closed))
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        # `run_scoped` passes what its jaxpr closes over as operands. Other constants are attached.
        attached = getattr(closed, "consts", ())[: len(inputs) - len(args)]
        consts = [self.builder.constant(array, array.dtype) for array in attached]
        values = dict(zip(inputs, [*consts, *args], strict=True))

        constant, enclosing = self.builder.constant, self.enclosing

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [
                constant(x.val, aval_of(x).dtype) if type(x) is Literal else values[x]
                for x in atoms
            ]

        for eqn in jaxpr.eqns:
            if (name := eqn.primitive.name) not in RULES:
                raise unsupported(f"the primitive '{name}'")
            enclosing.append(name)
            results = RULES[name](self, eqn, read(eqn.invars))
            enclosing.pop()
            values.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def inline(
        self, function: Callable[..., object], types: Sequence[Aval], args: Sequence[Value]
    ) -> list[Value]:
        """Emits a JAX function of arguments of these types, so that rules can be written in JAX."""
        return self.run(_trace(function, *((like.shape, like.dtype) for like in types)), args)

    def expand(
        self, function: Callable[..., object], eqn: JaxprEqn, operands: Sequence[Value]
    ) -> list[Value]:
        """Emits a JAX function of an equation's operands in the equation's place."""
        return self.inline(function, [aval_of(var) for var in eqn.invars], operands)


@functools.lru_cache(maxsize=512)
def _trace(
    function: Callable[..., object], *types: tuple[tuple[int, ...], np.dtype]
) -> ClosedJaxpr:
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(*like) for like in types))
