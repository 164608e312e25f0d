"""Checks of arguments. Each message names the argument, what it got and what it needs."""

import math
import numbers
import warnings
from collections.abc import Collection, Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jdnn import foreign
from jdnn.dtypes import FLOATS
from jdnn.precision import precision_level
from jdnn.typing import Layout, Shaped

LAYOUTS = get_args(Layout)
# Kernels index each axis in 32 bits, and keep the largest index to mean "outside".
INDEX_LIMIT = 2**31 - 2
# Up to here a float32 coordinate still tells a pixel's halves apart.
AXIS_LIMIT = 2**22


class ShapeError(ValueError):
    """An array's shape is wrong, perhaps only because `layout` is."""


def choice(name: str, value: object, allowed: Collection[object]) -> None:
    if not any(isinstance(value, type(option)) and value == option for option in allowed):
        raise ValueError(f"{name} is {value!r}, but must be one of {list(allowed)}")


def method(value: object, allowed: Collection[str]) -> str:
    """The allowed name for an interpolation method, by whichever of its names it was given."""
    names = foreign.method_names(value)
    if found := next((name for name in allowed if name in names), None):
        return found
    hint = ". Pillow and OpenCV number them differently" if type(value) is int else ""
    raise ValueError(f"method is {value!r}, but must be one of {list(allowed)}{hint}")


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}, but must be True or False")


def integer(name: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} has the value {value!r}, but must be an integer")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} has the value {value}, but must be at least {least}")
    count(name, abs(int(value)))
    return int(value)


def number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} has the value {value!r}, but must be a number")
    if not math.isfinite(value):
        raise ValueError(f"{name} has the value {value}, but must be finite")


def count(what: str, size: object) -> None:
    """Something that kernels number in 32 bits."""
    at_most(what, size, INDEX_LIMIT)


def one_per_axis(name: str, value: object, rank: int) -> tuple[Any, ...]:
    """Repeats a single value for every spatial axis."""
    values = value if isinstance(value, tuple) else (value,) * rank
    if len(values) != rank:
        raise ShapeError(f"{name} is {value}, but must have one entry for each of {rank} axes")
    return values


def integers(name: str, value: object, rank: int, least: int = 1) -> tuple[int, ...]:
    return tuple(integer(name, entry, least) for entry in one_per_axis(name, value, rank))


def at_most(what: str, size: object, limit: int) -> None:
    """Symbolic sizes, as in `jax.export`, cannot be checked."""
    if isinstance(size, int) and size > limit:
        raise ValueError(f"{what} is {size}, but jdnn's limit is {limit}")


def shape(name: str, array: Shaped, fits: bool, needs: str) -> None:
    if not fits:
        raise ShapeError(f"{name} has shape {tuple(array.shape)}, but must {needs}")


def map_size(name: str, sizes: Sequence[int]) -> None:
    """A map that is sampled at float coordinates."""
    if 0 in sizes:
        raise ShapeError(f"{name} has spatial size {tuple(sizes)}, but must have at least a pixel")
    for size in sizes:
        at_most(f"the longest spatial axis of {name}", size, AXIS_LIMIT)
    count(f"the number of pixels in {name}", math.prod(sizes))


def resolution(name: str, coordinates: Shaped, count: object, things: str) -> None:
    """Warns if a float type has too few digits to number so many things."""
    if coordinates.dtype in FLOATS and isinstance(count, int):
        most = 2 ** (jnp.finfo(coordinates.dtype).nmant + 1)
        if count - 1 > most:
            warnings.warn(
                f"{name} has type {coordinates.dtype}, which cannot tell {things} apart; "
                "compute and pass it in a wider type",
                stacklevel=2,
            )


def array(name: str, value: object) -> Array:
    if isinstance(value, Array):
        return value
    if foreign.has_palette(value):
        raise TypeError(
            f"{name} is a PIL image with a palette, but must hold values: pass "
            f'{name}.convert("RGB") for its colours, or np.asarray({name}) for its indices'
        )
    try:
        return jnp.asarray(jax.tree.map(foreign.readable, value))
    except (TypeError, ValueError, OverflowError) as error:
        if dtype := str(getattr(value, "dtype", "")):
            raise TypeError(f"{name} has type {dtype}, and JAX cannot read it: {error}") from error
        raise TypeError(f"{name} is a {type(value).__name__}, but must be an array") from error


def traceable(name: str, value: object) -> object:
    """An array, a float, or a pytree such as a `Blocked`. A list is read as an array."""

    def is_leaf(node: object) -> bool:
        return node is None or isinstance(node, list | tuple | dict)

    def read(leaf: object) -> object:
        return leaf if isinstance(leaf, float | np.float32) else array(name, leaf)

    return jax.tree.map(read, value, is_leaf=is_leaf)


def numeric(name: str, value: object) -> Array:
    """Floats and integers pass, and booleans become uint8."""
    x = array(name, value)
    if x.dtype not in FLOATS and np.dtype(x.dtype).kind not in "iub":
        floats = ", ".join(dtype.name for dtype in FLOATS)
        raise TypeError(f"{name} has type {x.dtype}, but must be an integer or one of {floats}")
    return x.astype(jnp.uint8) if x.dtype == bool else x


def real(name: str, value: object) -> Array:
    """Floats pass, and integers become float32."""
    x = numeric(name, value)
    return x if x.dtype in FLOATS else x.astype(jnp.float32)


def result_type(dtype: DTypeLike | None, default: np.dtype) -> np.dtype:
    if dtype is None:
        return default
    try:
        parsed = jax.dtypes.canonicalize_dtype(foreign.in_native_order(np.dtype(dtype)))
    except TypeError:
        parsed = np.dtype(object)
    if parsed not in FLOATS and parsed.kind not in "iu":
        raise TypeError(f"dtype is {dtype!r}, but must be a float or integer type")
    return parsed


def precision(value: lax.PrecisionLike) -> lax.Precision:
    """Settles the default now: a `default_matmul_precision` block may end before lowering."""
    try:
        return precision_level(jax.default_matmul_precision.value if value is None else value)
    except (TypeError, ValueError):
        raise ValueError(
            f"precision is {value!r}, but must be None, a jax.lax.Precision or DotAlgorithmPreset, "
            "the name of one, a pair of precisions, or a DotAlgorithm"
        ) from None
