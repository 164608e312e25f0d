"""What `accelerate` needs to know of JAX's programs, in every version that jdnn supports."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

# The parameter that holds the body, for primitives that only call it.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
# The parameters that hold bodies which XLA runs on whole arrays.
BODIES = {name: (key,) for name, key in _CALLS.items()} | {
    "cond": ("branches",),
    "scan": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
}


def opened(jaxpr: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """A jaxpr and its constants. Later versions of JAX have one class for both kinds."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def variables(atoms: Iterable[Var | Literal]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def plain_body(eqn: JaxprEqn) -> Jaxpr | ClosedJaxpr | None:
    """The body of a call that means nothing else, once no derivative is to be taken."""
    params = eqn.params
    shardings = *params.get("in_shardings", ()), *params.get("out_shardings", ())
    is_placed = any(hasattr(sharding, "is_fully_replicated") for sharding in shardings)
    is_barrier = params.get("differentiated") and np.any(params.get("prevent_cse"))
    return None if is_placed or is_barrier else params.get(_CALLS.get(eqn.primitive.name, ""))


def bits(value: object) -> Hashable:
    """A constant's identity, which unlike its value tells -0 from 0 and equals itself as NaN."""
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()


class _Identity:
    """Equal for the same object, which it keeps alive."""

    def __init__(self, value: object):
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def structure(part: Any) -> Hashable:
    """Equal for two jaxprs, or two parameters, only if they compute the same."""
    if type(part) is tuple:
        return tuple(map(structure, part))
    if not isinstance(part, Jaxpr | ClosedJaxpr):
        return part
    jaxpr, consts = opened(part)
    made = [*jaxpr.constvars, *jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    numbers = {var: k for k, var in enumerate(made)}

    def atoms(some: Sequence[Var | Literal]) -> Hashable:
        return tuple(numbers[a] if isinstance(a, Var) else (a.aval, bits(a.val)) for a in some)

    def equation(eqn: JaxprEqn) -> Hashable:
        body = plain_body(eqn)  # Beside it are derivatives, which are new objects each time.
        params = tuple(eqn.params.items()) if body is None else body
        return eqn.primitive, atoms(eqn.invars), structure(params)

    types, attached = tuple(var.aval for var in made), tuple(map(_Identity, consts))
    return types, attached, tuple(map(equation, jaxpr.eqns)), atoms(jaxpr.outvars)
