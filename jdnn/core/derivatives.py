"""A value from one function, with the derivatives of an equal one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array


def with_derivatives_of(
    differentiable: Callable[..., Array], fast: Callable[..., Array]
) -> Callable[..., Array]:
    """Under `jit`, the value that `differentiable` gives beside its tangent is never computed."""
    function = jax.custom_jvp(fast)

    @functools.partial(function.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
        leaves, tree = jax.tree.flatten(primals)
        # An argument that is not perturbed costs nothing.
        moving = {k: t for k, t in enumerate(jax.tree.leaves(tangents)) if isinstance(t, Array)}

        def evaluate(moved: dict[int, Array]) -> Array:
            values = [moved.get(k, leaf) for k, leaf in enumerate(leaves)]
            return differentiable(*jax.tree.unflatten(tree, values))

        _, tangent = jax.jvp(evaluate, ({k: leaves[k] for k in moving},), (moving,))
        return function(*primals), tangent

    return function
