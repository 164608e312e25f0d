"""Unchanged Flax models train under `accelerate` as they do without it."""

import functools

import flax.linen as nn
import jax
import optax
from flax import nnx

from tests.peers.training import CLASSES, IMAGES, LABELS, assert_trains_alike, snapshot

SGD = optax.sgd(0.05, momentum=0.9)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(False, momentum=0.9)(nn.Conv(16, (3, 3), use_bias=False)(x)))
        y = nn.ConvTranspose(16, (2, 2), (2, 2))(nn.max_pool(x, (2, 2), (2, 2)))
        return nn.Dense(CLASSES)(nn.silu(x + nn.GroupNorm(4)(y)).mean((1, 2)))


def test_linen():
    model = Linen()
    variables = jax.jit(model.init)(jax.random.key(0), IMAGES[0])

    def step(state, x, labels):
        def loss(params):
            variables = {"params": params, **state["statistics"]}
            logits, statistics = model.apply(variables, x, mutable="batch_stats")
            return cross_entropy(logits, labels), statistics

        (value, statistics), gradients = jax.value_and_grad(loss, has_aux=True)(state["params"])
        updates, momentum = SGD.update(gradients, state["momentum"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "statistics": statistics, "momentum": momentum}, value

    def train(wrap):
        params, statistics = variables["params"], {"batch_stats": variables["batch_stats"]}
        state = {"params": params, "statistics": statistics, "momentum": SGD.init(params)}
        start, jitted, losses = snapshot(state), jax.jit(wrap(step)), []
        for batch in zip(IMAGES, LABELS, strict=True):
            state, loss = jitted(state, *batch)
            losses.append(loss)
        return start, snapshot(state), losses, jitted.lower(state, *batch).as_text()

    assert_trains_alike(train)


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(8, 16, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.head = nnx.Linear(16, CLASSES, rngs=rngs)

    def __call__(self, x):
        x = self.dropout(nnx.relu(self.norm(self.conv(x))))
        return self.head(nnx.avg_pool(x, (2, 2), (2, 2)).mean((1, 2)))


def test_nnx_changes_its_arguments_in_place():
    def step(model, optimizer, x, labels):
        loss, gradients = nnx.value_and_grad(lambda model: cross_entropy(model(x), labels))(model)
        optimizer.update(model, gradients)
        return loss

    def train(wrap):
        model = Nnx(nnx.Rngs(0))
        optimizer, jitted = nnx.Optimizer(model, SGD, wrt=nnx.Param), nnx.jit(wrap(step))
        start, run = (
            snapshot(nnx.state((model, optimizer))),
            functools.partial(jitted, model, optimizer),
        )
        losses = list(map(run, IMAGES, LABELS))
        assert optimizer.step[...] == len(losses)
        text = jitted.lower(model, optimizer, IMAGES[0], LABELS[0]).as_text()
        return start, snapshot(nnx.state((model, optimizer))), losses, text

    assert_trains_alike(train)
