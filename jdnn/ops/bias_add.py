"""The addition of one value per channel."""

import jax.numpy as jnp
from jax import Array

from jdnn import checks
from jdnn.dtypes import accumulator_type
from jdnn.layouts import Tensor
from jdnn.layouts.axes import channels_last
from jdnn.ops._jit import ARRAY, operator
from jdnn.typing import Layout


@operator(x=ARRAY, bias=ARRAY, batch_like=None)
def bias_add(x: Tensor, bias: Tensor, *, layout: Layout = "channels_last") -> Array:
    """y[n, ..., c] = x[n, ..., c] + bias[c].

    The gradient has one entry for each true channel, and is summed in at least float32.

    Args:
      x: `[N, ..., C]`, with 1 to 3 spatial axes.
      bias: `[C]`.
      layout: "channels_last", or "channels_first" for PyTorch's tensors.

    Returns:
      An array of x's shape and type.

    Example:
      >>> x = jdnn.to_blocked(jnp.zeros((2, 5, 5, 3)), "nChw8c")
      >>> jax.grad(lambda bias: jdnn.bias_add(x, bias).data.sum())(jnp.zeros(3)).tolist()
      [50.0, 50.0, 50.0]
    """
    x = checks.real("x", x)
    bias = read_bias(bias, channels_last("x", x, layout, (1, 2, 3)).shape[-1])
    sums = accumulator_type(x)
    return add_bias(x.astype(sums), bias.astype(sums), layout).astype(x.dtype)


def read_bias(bias: Tensor, channels: int) -> Array:
    checks.shape("bias", bias, bias.shape == (channels,), f"be ({channels},), one per channel")
    return checks.real("bias", bias)


def add_bias(y: Array, bias: Array, layout: Layout = "channels_last") -> Array:
    channel = y.ndim - 1 if layout == "channels_last" else 1
    return y + jnp.expand_dims(bias.astype(y.dtype), [k for k in range(y.ndim) if k != channel])
