"""Runs a chain of post-ops, and converts the result once."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jdnn import checks
from jdnn.geometry.epilogue import Epilogue
from jdnn.post_ops.eltwise import ALGORITHMS, leaky
from jdnn.typing import Layout, Shape

BINARY: dict[str, Callable[..., Array]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "min": jnp.minimum,
    "max": jnp.maximum,
    "ge": jnp.greater_equal,
    "gt": jnp.greater,
    "le": jnp.less_equal,
    "lt": jnp.less,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "select": lambda v, other, where: jnp.where(where != 0, v, other),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PostOp:
    """One step of a chain. It is a pytree, so its operands are traced and have gradients."""

    name: str = dataclasses.field(metadata={"static": True})
    operands: dict[str, object]


def read_chain(name: str, steps: object) -> tuple[PostOp, ...]:
    if not isinstance(steps, list | tuple) or not all(isinstance(s, PostOp) for s in steps):
        raise TypeError(f"{name} is {steps!r}, but must be a list of steps from jdnn.post_ops")
    return tuple(steps)


@dataclasses.dataclass(frozen=True)
class Chain:
    """Steps without their operands, which makes them hashable: an `Epilogue`'s chain."""

    # Each step's name, and those of its operands.
    steps: tuple[tuple[str, tuple[str, ...]], ...]

    def __call__(self, v: Array, operands: Sequence[Array]) -> Array:
        remaining = iter(operands)
        for name, keys in self.steps:
            v = _apply(name, v, {key: next(remaining) for key in keys})
        return v


def unzip(steps: Sequence[PostOp]) -> tuple[Chain | None, list[tuple[str, object]]]:
    """The chain, if there are steps, and its operands, each after the name that errors give it."""
    chain = Chain(tuple((step.name, tuple(step.operands)) for step in steps))
    operands = [
        (f"{key} of the post-op {step.name!r}", operand)
        for step in steps
        for key, operand in step.operands.items()
    ]
    return chain if steps else None, operands


def _apply(name: str, v: Array, given: dict[str, Array]) -> Array:
    match name:
        case "sum":
            return v + given["scale"] * (given["old"] - given["zero_point"])
        case "prelu":
            return leaky(v, given["weight"], v >= 0)
        case _ if name in BINARY:
            return BINARY[name](v, *(given[key] for key in sorted(given))).astype(v.dtype)
    return ALGORITHMS[name](v, **given)


def broadcastable(name: str, value: object, shape: Shape, layout: Layout) -> Array:
    """An operand with the rank of a result of this shape and layout."""
    operand = checks.array(name, value)
    checks.real(name, operand)
    shaped = operand
    if operand.ndim <= 1:
        shaped = jnp.expand_dims(operand, range(len(shape) - operand.ndim))
        shaped = shaped if layout == "channels_last" else jnp.moveaxis(shaped, -1, 1)
    needs = f"be a scalar, one per channel, or the result's {shape} with any sizes set to 1"
    checks.shape(name, operand, broadcasts(shaped.shape, shape), needs)
    return shaped


def broadcasts(own: Shape, shape: Shape) -> bool:
    return len(own) == len(shape) and all(n in (1, m) for n, m in zip(own, shape, strict=True))


def finish(v: Array, steps: Sequence[PostOp], dtype: np.dtype, layout: Layout) -> Array:
    """Runs the steps outside any kernel, on a result that is already in `layout`."""
    chain, named = unzip(steps)
    operands = [broadcastable(name, operand, v.shape, layout) for name, operand in named]
    return Epilogue(chain).apply(v, operands, dtype)
