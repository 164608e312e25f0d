"""Derives a form's gradients from its forward pass."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jdnn.dtypes import accumulator_type
from jdnn.typing import Kernels, Result


def solve(forward: Callable[..., Array], name: str, result: Result, **linear: Array) -> Array:
    """What `forward` gives if `name` is "out"; otherwise its transpose along that operand."""
    if name == "out":
        return forward(**linear)
    cotangent = linear.pop("out")
    zeros = jnp.zeros_like(cotangent, accumulator_type(result), shape=result.shape)
    out, pull_back = jax.vjp(lambda operand: forward(**linear, **{name: operand}), zeros)
    return pull_back(cotangent.astype(out.dtype))[0]


def for_each(function: Callable[..., Array], *names: str) -> Kernels:
    """A route, from one function whose first argument is the name of what is wanted."""
    return {name: functools.partial(function, name) for name in names}
