"""A U-Net, and three small models that have little to gain, in Flax Linen."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.whole.program import (
    LEARNING_RATE,
    MOMENTUM,
    Network,
    count,
    perturbed,
    random_filters,
    zeros_like,
)


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def block(x: jax.Array, width: int) -> jax.Array:
            for _ in range(2):
                x = nn.silu(nn.GroupNorm(8)(nn.Conv(width, (3, 3), use_bias=False)(x)))
            return x

        skips = []
        for width in (32, 64, 128):
            skips.append(block(x, width))
            x = nn.max_pool(skips[-1], (2, 2), (2, 2))
        x = block(x, 256)
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2), (2, 2))(x)
            x = block(jnp.concatenate([skip, x], -1), skip.shape[-1])
        return nn.Conv(21, (1, 1))(x)


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.relu(nn.Dense(512)(x))
        return nn.Dense(10)(x)


class TransformerBlock(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + nn.MultiHeadAttention(num_heads=4)(nn.LayerNorm()(x))
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x)))
        return x + nn.Dense(x.shape[-1])(hidden)


class LeNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width, padding in ((6, "SAME"), (16, "VALID")):
            x = nn.max_pool(nn.relu(nn.Conv(width, (5, 5), padding=padding)(x)), (2, 2), (2, 2))
        x = x.reshape(len(x), -1)
        for width in (120, 84):
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(10)(x)


def network(module: nn.Module, example: tuple[int, ...]) -> Network:
    """`example` is the shape of one input, without the batch."""
    x = jax.ShapeDtypeStruct((1, *example), np.float32)
    named, tree = jax.tree.flatten_with_path(jax.eval_shape(module.init, jax.random.key(0), x))
    weights = tree.unflatten(
        _random_weight(path[-1].key, leaf.shape, seed) for seed, (path, leaf) in enumerate(named)
    )
    optimizer = optax.sgd(LEARNING_RATE, MOMENTUM)

    def loss(weights: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
        logits = module.apply(weights, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(state: Any, x: jax.Array, labels: jax.Array) -> tuple[Any, jax.Array]:
        weights, momentum = state
        value, gradients = jax.value_and_grad(loss)(weights, x, labels)
        updates, momentum = optimizer.update(gradients, momentum)
        return (optax.apply_updates(weights, updates), momentum), value

    def initial_state() -> tuple[Any, ...]:
        return weights, zeros_like(jax.eval_shape(optimizer.init, weights))

    return Network(module.apply, weights, step, initial_state, count(weights))


def _random_weight(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    if name == "kernel":
        return random_filters(shape, math.prod(shape[:-1]), seed)
    return perturbed(np.full(shape, name == "scale", np.float32), seed)
