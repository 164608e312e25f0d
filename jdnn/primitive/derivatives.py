"""A value from one function, with the derivatives of an equal one."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

Function = Callable[..., Array]
Arguments = tuple[object, ...]


def _jvp(function: Function, primals: Arguments, tangents: Arguments) -> tuple[Array, Array]:
    """`jax.jvp` with symbolic zeros: an argument that is not perturbed costs nothing."""
    leaves, tree = jax.tree.flatten(primals)
    moving = {k: t for k, t in enumerate(jax.tree.leaves(tangents)) if isinstance(t, Array)}

    def evaluate(moved: dict[int, Array]) -> Array:
        return function(*jax.tree.unflatten(tree, [moved.get(k, v) for k, v in enumerate(leaves)]))

    return jax.jvp(evaluate, ({k: leaves[k] for k in moving},), (moving,))


def _in_this_context(function: Function) -> Function:
    """JAX traces a derivative after the operator has returned, and its name would be lost."""
    context = contextvars.copy_context()
    return lambda *args: context.copy().run(function, *args)


def unless_differentiated(fast: Function, differentiable: Function) -> Function:
    """`fast`, which `differentiable` replaces whenever an argument has a tangent."""
    function = jax.custom_jvp(fast)
    function.defjvp(functools.partial(_jvp, _in_this_context(differentiable)), symbolic_zeros=True)
    return function


def with_derivatives_of(surrogate: Function, fast: Function) -> Function:
    """`fast`, with the derivatives of `surrogate`, whose own value `jit` never computes.

    Nor does it compute the derivatives of `fast`, which stays outside `custom_jvp` only because
    the policies of `jax.checkpoint` do not look inside one.
    """
    surrogate = _in_this_context(surrogate)

    @jax.custom_jvp
    def attach(value: Array, *args: object) -> Array:
        return value

    def jvp(primals: tuple[Any, ...], tangents: Arguments) -> tuple[Array, Array]:
        return attach(*primals), _jvp(surrogate, primals[1:], tangents[1:])[1]

    attach.defjvp(jvp, symbolic_zeros=True)
    return lambda *args: attach(fast(*args), *args)
