"""Elementwise programs as data: hashable, and the same for all layers that compute the same."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.dtypes import FLOATS, accumulator_type
from jdnn.typing import Result, Shape


class Operation(NamedTuple):
    """`function` takes operands of one shape, and then the step's parameter if it has one."""

    function: Callable[..., Array]
    instructions: int = 1  # Roughly, for a vector of float32.
    rounds: bool = True


def _from_lax(names: str, instructions: int = 1, rounds: bool = True) -> dict[str, Operation]:
    return {name: Operation(getattr(lax, name), instructions, rounds) for name in names.split()}


# By the name of JAX's primitive, where there is one.
OPERATIONS: Mapping[str, Operation] = {
    **_from_lax("abs neg max min clamp floor ceil sign is_finite select_n", rounds=False),
    **_from_lax("eq ne lt le gt ge", rounds=False),
    **_from_lax("add sub mul square integer_pow convert_element_type"),
    **_from_lax("div sqrt rsqrt", 4),
    **_from_lax("exp expm1 logistic", 20),
    **_from_lax("log log1p tanh", 30),
    **_from_lax("erf erfc pow", 60),
    "and": Operation(lax.bitwise_and, rounds=False),
    "or": Operation(lax.bitwise_or, rounds=False),
    "not": Operation(lax.bitwise_not, rounds=False),
    "one_minus_square": Operation(lambda x: lax.mul(1 + x, 1 - x), 3),
    "round": Operation(lambda x, method: lax.round(x, lax.RoundingMethod(method)), rounds=False),
    "broadcast": Operation(lambda x: x, 0, rounds=False),
}


def apply(name: str, parameter: object, shape: Shape, *operands: Array) -> Array:
    """One of `OPERATIONS`, on operands that are scalars or have the rank of `shape`."""
    whole = [broadcast(operand, shape) for operand in operands]
    return OPERATIONS[name].function(*whole, *[parameter] * (parameter is not None))


def broadcast(x: Array, shape: Shape) -> Array:
    return x if np.shape(x) == shape else lax.broadcast_in_dim(x, shape, range(np.ndim(x)))


class Step(NamedTuple):
    """One of `OPERATIONS` on earlier steps, or else an "operand" or a "constant".

    The parameter of an operand is its position. That of a constant is its value in hexadecimal,
    which unlike a float tells -0 from 0, and equals itself as NaN.
    """

    name: str
    args: tuple[int, ...]
    dtype: np.dtype
    parameter: object = None


@dataclasses.dataclass(frozen=True)
class Formula:
    """Steps, and which of them are results.

    Every step is rounded to its own type, and none is fused with the next. So a value has the same
    bits in each kernel that computes it again, which a gradient that compares `x == max(x, 0)`
    relies on.
    """

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def evaluate(self, operands: Sequence[Array], shape: Shape) -> list[Array]:
        """The results, with half types as float32. An operand may come in a wider type."""
        values: list[Array] = []
        for name, args, dtype, parameter in self.steps:
            wide = accumulator_type(Result((), dtype)) if dtype in FLOATS else dtype
            convert = functools.partial(lax.convert_element_type, new_dtype=wide)
            if name == "operand" and isinstance(parameter, int):
                value = broadcast(
                    convert(lax.convert_element_type(operands[parameter], dtype)), shape
                )
            elif name == "constant":
                value = jnp.full(shape, float.fromhex(str(parameter)), wide)
            elif name == "convert_element_type":
                value = convert(lax.convert_element_type(values[args[0]], dtype))
            else:
                value = apply(name, parameter, shape, *(values[k] for k in args))
                value = _rounded(value, dtype) if OPERATIONS[name].rounds else value
            values.append(value)
        return [values[k] for k in self.results]

    def __call__(self, sums: Array, operands: Sequence[Array]) -> Array:
        """The formula as an `Epilogue`'s chain. Its first operand is the sums."""
        return self.evaluate([sums, *operands], sums.shape)[0]


def _rounded(value: Array, dtype: np.dtype) -> Array:
    if value.dtype != dtype:
        return lax.convert_element_type(lax.convert_element_type(value, dtype), value.dtype)
    info = np.finfo(dtype)
    return lax.reduce_precision(value, info.nexp, info.nmant)
