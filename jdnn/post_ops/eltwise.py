"""oneDNN's eltwise algorithms. A parameter's default gives the function's ordinary form.

All propagate NaN, and each has oneDNN's slope at its kinks. `post_ops.eltwise` reads their
signatures, which is why even the plain ones are lambdas.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def leaky(v: Array, slope: Array | float, passes: Array) -> Array:
    """v where it `passes`, and slope·v elsewhere. A slope of 0 takes even -inf to 0."""
    return jnp.where(passes, v, slope * jnp.where(passes | (jnp.isinf(v) & (slope == 0)), 0, v))


def _relu(v: Array, alpha: Array | None = None) -> Array:
    return jax.nn.relu(v) if alpha is None else leaky(v, alpha, v > 0)


def _elu(v: Array, alpha: Array | float = 1.0) -> Array:
    return jnp.where(v > 0, v, alpha * jnp.expm1(jnp.where(v > 0, 0, v)))


def _clip(v: Array, alpha: Array | float = -math.inf, beta: Array | float = math.inf) -> Array:
    return jnp.where(v <= alpha, alpha, jnp.where(v > beta, beta, v))


def _clip_v2(v: Array, alpha: Array | float = -math.inf, beta: Array | float = math.inf) -> Array:
    return jnp.where(v <= alpha, alpha, jnp.where(v >= beta, beta, v))


def _hardsigmoid(v: Array, alpha: Array | float = 1 / 6, beta: Array | float = 0.5) -> Array:
    return _clip_v2(alpha * v + beta, 0.0, 1.0)


ALGORITHMS: dict[str, Any] = {
    "abs": lambda v: v * lax.sign(v),
    "clip": _clip,
    "clip_v2": _clip_v2,
    "elu": _elu,
    "exp": lambda v: jnp.exp(v),
    "gelu_erf": lambda v: jax.nn.gelu(v, approximate=False),
    "gelu_tanh": lambda v: jax.nn.gelu(v, approximate=True),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda v, alpha=1 / 6, beta=0.5: v * _hardsigmoid(v, alpha, beta),
    "linear": lambda v, alpha=1.0, beta=0.0: alpha * v + beta,
    "log": lambda v: jnp.log(v),
    "logistic": lambda v: jax.nn.sigmoid(v),
    "mish": lambda v: jax.nn.mish(v),
    "pow": lambda v, alpha=1.0, beta=1.0: jnp.where(jnp.isnan(v), v, alpha * v**beta),
    "relu": _relu,
    "round": lambda v: jnp.round(v),
    "soft_relu": lambda v, alpha=1.0: jax.nn.softplus(alpha * v) / alpha,
    "sqrt": lambda v: jnp.sqrt(v),
    "square": lambda v: jnp.square(v),
    "swish": lambda v, alpha=1.0: v * jax.nn.sigmoid(alpha * v),
    "tanh": lambda v: jnp.tanh(v),
}
ALGORITHMS |= {
    f"{name}_use_dst_for_bwd": ALGORITHMS[name]
    for name in ("clip_v2", "elu", "exp", "logistic", "relu", "sqrt", "tanh")
}
# What PyTorch and JAX call the same functions.
OTHER_NAMES = {
    "hard_sigmoid": "hardsigmoid",
    "hard_silu": "hardswish",
    "hard_swish": "hardswish",
    "sigmoid": "logistic",
    "silu": "swish",
    "softplus": "soft_relu",
}
