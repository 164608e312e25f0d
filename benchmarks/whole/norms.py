"""Four norms with a ReLU, written in `jax.numpy`, beside PyTorch's fused layers."""

from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks.peers import functional, torch_runner
from benchmarks.whole.program import Program
from benchmarks.workload import Peer, normal

SHAPE, GROUPS = (8, 56, 56, 96), 32


def norm(kind: str, weights: Any, x: jax.Array) -> jax.Array:
    scale, bias = weights
    if kind == "group":
        view, axes = x.reshape(*x.shape[:3], GROUPS, -1), (1, 2, 4)
    else:
        view, axes = x, {"batch": (0, 1, 2), "instance": (1, 2), "layer": (3,)}[kind]
    mean, variance = view.mean(axes, keepdims=True), view.var(axes, keepdims=True)
    normalized = ((view - mean) * jax.lax.rsqrt(variance + 1e-5)).reshape(x.shape)
    return jax.nn.relu(normalized * scale + bias)


def _torch_norm(kind: str, x: Any, scale: Any, bias: Any) -> Any:
    layers = functional()
    match kind:
        case "batch":
            y = layers.batch_norm(x, None, None, scale, bias, training=True)
        case "group":
            y = layers.group_norm(x, GROUPS, scale, bias)
        case "instance":
            y = layers.instance_norm(x, weight=scale, bias=bias)
        case _:
            y = layers.layer_norm(x, scale.shape, scale, bias)
    return y.relu_()


def program(kind: str, is_step: bool) -> Program:
    """A step is the result and the gradients of x, the scale and the bias."""
    x, cotangent = normal(*SHAPE), normal(*SHAPE, seed=9)
    weights = 1 + normal(SHAPE[-1], seed=1) / 10, normal(SHAPE[-1], seed=2) / 10

    def step(weights: Any, x: jax.Array, cotangent: jax.Array) -> Any:
        y, pull_back = jax.vjp(partial(norm, kind), weights, x)
        return y, *pull_back(cotangent)

    # PyTorch's layer norm takes the last axis. The others are timed in both of its layouts.
    axis, layouts = (-1, [False]) if kind == "layer" else (1, [False, True])
    make = partial(
        torch_runner,
        partial(_torch_norm, kind),
        [np.moveaxis(x, -1, axis), *weights],
        gradients=range(3) if is_step else (),
        cotangent=np.moveaxis(cotangent, -1, axis),
    )
    peers = [Peer("PyTorch", partial(make, channels_last=layout)) for layout in layouts]
    if is_step:
        return Program(step, (weights, x, cotangent), peers=peers)
    return Program(partial(norm, kind), (weights, x), peers=peers)
