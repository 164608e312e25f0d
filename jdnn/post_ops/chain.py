"""Runs a chain of post-ops, and converts the result once."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jdnn import checks
from jdnn.dtypes import accumulator_type, convert
from jdnn.post_ops.eltwise import ALGORITHMS, leaky
from jdnn.typing import Layout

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


def _apply(step: PostOp, v: Array, layout: Layout) -> Array:
    given = {
        name: _broadcastable(f"{name} of the post-op {step.name!r}", operand, v, layout)
        for name, operand in step.operands.items()
    }
    match step.name:
        case "sum":
            return v + given["scale"] * (given["old"] - given["zero_point"])
        case "prelu":
            return leaky(v, given["weight"], v >= 0)
        case name if name in BINARY:
            return BINARY[name](v, *(given[key] for key in sorted(given))).astype(v.dtype)
    return ALGORITHMS[step.name](v, **given)


def _broadcastable(name: str, value: object, v: Array, layout: Layout) -> Array:
    operand = checks.array(name, value)
    checks.real(name, operand)
    shaped = operand
    if operand.ndim == 1:
        shaped = jnp.expand_dims(operand, range(v.ndim - 1))
        shaped = shaped if layout == "channels_last" else jnp.moveaxis(shaped, -1, 1)
    fits = shaped.ndim == 0 or (
        shaped.ndim == v.ndim
        and all(n in (1, m) for n, m in zip(shaped.shape, v.shape, strict=True))
    )
    needs = f"be a scalar, one per channel, or the result's {v.shape} with any sizes set to 1"
    checks.shape(name, operand, fits, needs)
    return shaped.astype(v.dtype)


def finish(v: Array, chain: Sequence[PostOp], dtype: np.dtype, layout: Layout) -> Array:
    """Runs the chain in at least float32 on a result that is already in `layout`."""
    if chain:
        v = v.astype(accumulator_type(v, jax.ShapeDtypeStruct((), dtype)))
    for step in chain:
        v = _apply(step, v, layout)
    return convert(v, dtype)
