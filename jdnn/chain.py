"""Runs a chain of post-ops, and converts the result once."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jdnn import checks
from jdnn.dtypes import FLOATS, sum_type
from jdnn.eltwise import ALGORITHMS, leaky
from jdnn.layouts import Layout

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
    operands: dict[str, Any]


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


def _broadcastable(name: str, operand: Any, v: Array, layout: Layout) -> Array:
    operand = jnp.asarray(operand)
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


def result_type(dtype: Any, default: np.dtype) -> np.dtype:
    if dtype is None:
        return default
    try:
        parsed = jax.dtypes.canonicalize_dtype(np.dtype(dtype))
    except TypeError:
        parsed = np.dtype(object)
    if parsed not in FLOATS and parsed.kind not in "iu":
        raise TypeError(f"dtype is {dtype!r}, but must be a float or integer type")
    return parsed


def finish(v: Array, chain: Sequence[PostOp], dtype: np.dtype, layout: Layout) -> Array:
    """Runs the chain in at least float32 on a result that is already in `layout`."""
    if chain:
        v = v.astype(sum_type(v, jax.ShapeDtypeStruct((), dtype)))
    for step in chain:
        v = _apply(step, v, layout)
    return _convert(v, dtype)


def _convert(v: Array, dtype: np.dtype) -> Array:
    """To an integer type, rounds halves to even, saturates, and takes NaN to 0."""
    if dtype.kind not in "iu" or v.dtype in (dtype, bool):
        return v.astype(dtype)
    limits = np.iinfo(dtype)
    if v.dtype.kind in "iu":
        own = np.iinfo(v.dtype)
        low, high = max(limits.min, own.min), min(limits.max, own.max)
        return jnp.clip(v, v.dtype.type(low), v.dtype.type(high)).astype(dtype)
    v = jnp.round(v.astype(sum_type(v)))
    # A float holds the power of two just past the top of the range, but not always the top.
    too_high = v >= float(limits.max + 1)
    safe = jnp.where(too_high | jnp.isnan(v), 0, jnp.maximum(v, float(limits.min)))
    return jnp.where(too_high, dtype.type(limits.max), safe.astype(dtype))
