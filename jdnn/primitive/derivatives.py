"""A value from one function, with the derivatives of an equal one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax


def unless_differentiated(
    fast: Callable[..., Array], differentiable: Callable[..., Array]
) -> Callable[..., Array]:
    """`fast`, which `differentiable` replaces whenever an argument has a tangent."""
    function = jax.custom_jvp(fast)

    @functools.partial(function.defjvp, symbolic_zeros=True)
    def jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        leaves, tree = jax.tree.flatten(primals)
        # An argument that is not perturbed costs nothing.
        moving = {k: t for k, t in enumerate(jax.tree.leaves(tangents)) if isinstance(t, Array)}

        def evaluate(moved: dict[int, Array]) -> Array:
            values = [moved.get(k, leaf) for k, leaf in enumerate(leaves)]
            return differentiable(*jax.tree.unflatten(tree, values))

        return jax.jvp(evaluate, ({k: leaves[k] for k in moving},), (moving,))

    return function


@jax.custom_jvp
def with_tangent_of(value: Array, surrogate: Array) -> Array:
    """`value`, with the derivatives of `surrogate`, whose own value `jit` never computes."""
    return value


@with_tangent_of.defjvp
def _surrogates_tangent(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return with_tangent_of(*primals), tangents[1]


def with_derivatives_of(
    surrogate: Callable[..., Array], function: Callable[..., Array]
) -> Callable[..., Array]:
    """`function`, with the derivatives of `surrogate`."""

    def both(*args: object) -> Array:
        return with_tangent_of(function(*lax.stop_gradient(args)), surrogate(*args))

    return unless_differentiated(function, both)
