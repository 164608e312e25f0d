"""What all operators have in common: they are jitted, and they take either layout."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jdnn import checks
from jdnn.pallas.cpu.machine import Cpu

Layout = Literal["channels_last", "channels_first"]
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def operator(
    *traced: str,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Jits a function. The named arguments are arrays, and all others are static."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def checked(**arguments: Any) -> Any:
            return _trace(function, arguments)

        static = [name for name in signature.parameters if name not in traced]
        jitted = jax.jit(checked, static_argnames=static)

        @functools.wraps(function)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            given = signature.bind(*args, **kwargs).arguments
            return jitted(
                **{
                    name: _static(name, value) if name in static else _array(signature, name, value)
                    for name, value in given.items()
                }
            )

        return call

    return decorate


def _static(name: str, value: Any) -> Any:
    """Makes an option hashable."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced, but must be static: name it in jit's static_argnames")
    if isinstance(value, np.ndarray | np.generic | Array):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(_static(name, entry) for entry in value)
    if type(value).__hash__ is None:
        raise TypeError(f"{name} is a {type(value).__name__}, which no option of jdnn's takes")
    return value


def _array(signature: inspect.Signature, name: str, value: Any) -> Any:
    if isinstance(value, Array) or value is signature.parameters[name].default:
        return value
    try:
        return jnp.asarray(value) if not isinstance(value, float | int) else value
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} is a {type(value).__name__}, but must be an array") from error


def _trace(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    layout = arguments.get("layout", "channels_last")
    checks.choice("layout", layout, checks.LAYOUTS)
    if not isinstance(arguments.get("implementation"), Cpu):
        checks.choice("implementation", arguments.get("implementation"), (None, "pallas", "xla"))
    try:
        return function(**arguments)
    except checks.ShapeError as error:
        (other,) = set(checks.LAYOUTS) - {layout}
        try:
            function(**arguments | {"layout": other})
        except (TypeError, ValueError):
            raise ValueError(str(error)) from None
        raise ValueError(f'{error}. The arrays would fit layout="{other}"') from None


def channels_last(name: str, array: Array, layout: Layout, ranks: tuple[int, ...]) -> Array:
    """An activation with so many spatial axes, as [N, ..., C]."""
    axes = " or ".join(str(rank + 2) for rank in ranks)
    checks.shape(name, array, array.ndim - 2 in ranks, f"have {axes} axes, with batch and channels")
    return array if layout == "channels_last" else jnp.moveaxis(array, 1, -1)


def in_layout(array: Array, layout: Layout) -> Array:
    """The reverse of `channels_last`."""
    return array if layout == "channels_last" else jnp.moveaxis(array, -1, 1)


def filters_last(name: str, array: Array, layout: Layout, rank: int) -> Array:
    """Convolution weights as [K..., I, O]."""
    checks.shape(name, array, array.ndim == rank + 2, f"have {rank + 2} axes")
    last = array if layout == "channels_last" else jnp.moveaxis(array, (0, 1), (-1, -2))
    checks.shape(name, array, 0 not in last.shape[:-2], "have a kernel of at least one tap")
    return last
