"""Checks of arguments. Each message names the argument, what it got and what it needs."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.dtypes import FLOATS

LAYOUTS = ("channels_last", "channels_first")
# Kernels index each axis in 32 bits, and keep the largest index to mean "outside".
INDEX_LIMIT = 2**31 - 2
# Up to here a float32 coordinate still tells a pixel's halves apart.
AXIS_LIMIT = 2**22


class ShapeError(ValueError):
    """An array's shape is wrong, perhaps only because `layout` is."""


def choice(name: str, value: Any, allowed: Collection[Any]) -> None:
    if not any(isinstance(value, type(option)) and value == option for option in allowed):
        raise ValueError(f"{name} is {value!r}, but must be one of {list(allowed)}")


def flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}, but must be True or False")


def integer(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} has the value {value!r}, but must be an integer")
    if least is not None and value < least:
        raise ValueError(f"{name} has the value {value}, but must be at least {least}")
    count(name, abs(int(value)))
    return int(value)


def number(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} has the value {value!r}, but must be a number")
    if not math.isfinite(value):
        raise ValueError(f"{name} has the value {value}, but must be finite")


def count(what: str, size: Any) -> None:
    """Something that kernels number in 32 bits."""
    at_most(what, size, INDEX_LIMIT)


def one_per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    """Repeats a single value for every spatial axis."""
    values = value if isinstance(value, tuple) else (value,) * rank
    if len(values) != rank:
        raise ValueError(f"{name} is {value}, but must have one entry for each of {rank} axes")
    return values


def integers(name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    return tuple(integer(name, entry, least) for entry in one_per_axis(name, value, rank))


def at_most(what: str, size: Any, limit: int) -> None:
    """Symbolic sizes, as in `jax.export`, cannot be checked."""
    if isinstance(size, int) and size > limit:
        raise ValueError(f"{what} is {size}, but jdnn's limit is {limit}")


def shape(name: str, array: Any, fits: bool, needs: str) -> None:
    if not fits:
        raise ShapeError(f"{name} has shape {tuple(array.shape)}, but must {needs}")


def map_size(name: str, sizes: Sequence[int]) -> None:
    """A map that is sampled at float coordinates."""
    if 0 in sizes:
        raise ShapeError(f"{name} has spatial size {tuple(sizes)}, but must have at least a pixel")
    at_most(f"the longest spatial axis of {name}", max(sizes), AXIS_LIMIT)
    count(f"the number of pixels in {name}", math.prod(sizes))


def array(name: str, value: Any) -> Array:
    if isinstance(value, Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} is a {type(value).__name__}, but must be an array") from error


def real(name: str, array: Array) -> Array:
    """Floats pass, and integers become float32."""
    if array.dtype in FLOATS:
        return array
    if np.dtype(array.dtype).kind not in "iub":
        floats = ", ".join(dtype.name for dtype in FLOATS)
        raise TypeError(f"{name} has type {array.dtype}, but must be an integer or one of {floats}")
    return array.astype(jnp.float32)


def precision(value: Any) -> Any:
    """Settles the default now: a `default_matmul_precision` block may end before lowering."""
    if value is None:
        return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    try:
        return lax.Precision(value)
    except ValueError:
        raise ValueError(
            f"precision is {value!r}, but must be None, a jax.lax.Precision or the name of one"
        ) from None
