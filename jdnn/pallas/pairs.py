"""The gradients of x and of its taps' weights, which one kernel computes alone or together."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jdnn.dtypes import sum_type


def gradient_kernels(backward: Callable[..., dict[str, Array]]) -> dict[Any, Callable[..., Any]]:
    """A form's entries for "x", "weight" and both, from `backward(machine, wanted, x_shape)`."""

    def of(*names: str) -> Callable[..., Any]:
        def kernel(machine: Any, result: Any, **arguments: Any) -> Any:
            like = {names[0]: result} | arguments
            wanted = {n: jax.ShapeDtypeStruct(like[n].shape, sum_type(like[n])) for n in names}
            gradients = backward(machine, wanted, like["x"].shape, **arguments)
            if "weight" in names:  # A kernel need not write to a tap that is outside.
                inside = arguments["rows"] < like["x"].shape[1]
                gradients["weight"] = jnp.where(inside, gradients["weight"], 0)
            return gradients if len(names) > 1 else gradients[names[0]]

        return kernel

    return {"x": of("x"), "weight": of("weight"), ("x", "weight"): of("x", "weight")}
