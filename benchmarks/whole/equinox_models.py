"""ResNet-18 as Equinox's users write it: for one channels-first image, under `vmap`."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax

from benchmarks.whole.program import LEARNING_RATE, MOMENTUM, Network, count, zeros_like

State = eqx.nn.State


class ConvNorm(eqx.Module):
    conv: eqx.nn.Conv2d
    norm: eqx.nn.BatchNorm

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, key: jax.Array):
        self.conv = eqx.nn.Conv2d(inputs, outputs, size, stride, size // 2, use_bias=False, key=key)
        self.norm = eqx.nn.BatchNorm(outputs, "batch", mode="batch")

    def __call__(self, x: jax.Array, state: State) -> tuple[jax.Array, State]:
        return self.norm(self.conv(x), state)


class Block(eqx.Module):
    first: ConvNorm
    second: ConvNorm
    shortcut: ConvNorm | None

    def __init__(self, inputs: int, outputs: int, key: jax.Array):
        keys, stride = jax.random.split(key, 3), outputs // inputs
        self.first = ConvNorm(inputs, outputs, 3, stride, keys[0])
        self.second = ConvNorm(outputs, outputs, 3, 1, keys[1])
        self.shortcut = ConvNorm(inputs, outputs, 1, stride, keys[2]) if stride > 1 else None

    def __call__(self, x: jax.Array, state: State) -> tuple[jax.Array, State]:
        y, state = self.first(x, state)
        y, state = self.second(jax.nn.relu(y), state)
        if self.shortcut:
            x, state = self.shortcut(x, state)
        return jax.nn.relu(x + y), state


class ResNet18(eqx.Module):
    stem: ConvNorm
    pool: eqx.nn.MaxPool2d
    blocks: list[Block]
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array):
        first, last, *keys = jax.random.split(key, 10)
        widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
        self.stem, self.pool = ConvNorm(3, 64, 7, 2, first), eqx.nn.MaxPool2d(3, 2, 1)
        self.blocks = list(map(Block, widths, widths[1:], keys))
        self.head = eqx.nn.Linear(512, 1000, key=last)

    def __call__(self, x: jax.Array, state: State) -> tuple[jax.Array, State]:
        x, state = self.stem(x, state)
        x = self.pool(jax.nn.relu(x))
        for block in self.blocks:
            x, state = block(x, state)
        return self.head(x.mean((1, 2))), state


def resnet18() -> Network:
    model, statistics = eqx.nn.make_with_state(ResNet18)(jax.random.key(0))
    weights, static = eqx.partition(model, eqx.is_inexact_array)
    statistics, optimizer = _as_if_trained(model, statistics), optax.sgd(LEARNING_RATE, MOMENTUM)

    def batched(model: ResNet18) -> Any:
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")

    def forward(arrays: Any, x: jax.Array) -> jax.Array:
        weights, statistics = arrays
        return batched(eqx.nn.inference_mode(eqx.combine(weights, static)))(x, statistics)[0]

    def loss(weights: Any, statistics: State, x: jax.Array, labels: jax.Array) -> Any:
        logits, statistics = batched(eqx.combine(weights, static))(x, statistics)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), statistics

    def step(state: Any, x: jax.Array, labels: jax.Array) -> tuple[Any, jax.Array]:
        weights, statistics, momentum = state
        differentiated = jax.value_and_grad(loss, has_aux=True)
        (value, statistics), gradients = differentiated(weights, statistics, x, labels)
        updates, momentum = optimizer.update(gradients, momentum)
        return (eqx.apply_updates(weights, updates), statistics, momentum), value

    def initial_state() -> tuple[Any, ...]:
        return weights, statistics, zeros_like(jax.eval_shape(optimizer.init, weights))

    return Network(forward, (weights, statistics), step, initial_state, count(weights))


def _as_if_trained(model: ResNet18, state: State) -> State:
    """Gives each batch norm a variance of 1. It starts at 0, with which inference overflows."""

    def is_norm(node: Any) -> bool:
        return isinstance(node, eqx.nn.BatchNorm)

    for norm in filter(is_norm, jax.tree.leaves(model, is_norm)):
        ones = np.ones(norm.input_size, np.float32)
        state = state.set(norm.batch_state_index, (0 * ones, ones))
        state = state.set(norm.batch_counter, state.get(norm.batch_counter) + 1000)
    return state
