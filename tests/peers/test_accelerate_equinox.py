"""An unchanged Equinox model trains under `accelerate` as it does without it."""

import equinox as eqx
import jax
import numpy as np
import optax

from tests.peers.training import CLASSES, IMAGES, LABELS, assert_trains_alike, snapshot

SGD = optax.sgd(0.05, momentum=0.9)


def network(key):
    """Its activation, and its batch norm's mode of inference, are leaves that are no arrays."""
    keys = jax.random.split(key, 3)
    layers = [
        eqx.nn.Conv2d(8, 16, 3, padding=1, use_bias=False, key=keys[0]),
        eqx.nn.BatchNorm(16, "batch", mode="batch"),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.Conv2d(16, 16, 3, padding=1, groups=16, key=keys[1]),
        eqx.nn.MaxPool2d(3, 2, 1),
        eqx.nn.Lambda(lambda x: x.mean((1, 2))),
        eqx.nn.Linear(16, CLASSES, key=keys[2]),
    ]
    return eqx.nn.Sequential(layers)


def step(model, statistics, momentum, x, labels):
    def loss(model):
        logits, new = jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, statistics)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), new

    (value, statistics), gradients = eqx.filter_value_and_grad(loss, has_aux=True)(model)
    updates, momentum = SGD.update(gradients, momentum)
    return (eqx.apply_updates(model, updates), statistics, momentum), value


def test_filter_jit():
    def train(wrap):
        model, statistics = eqx.nn.make_with_state(network)(jax.random.key(0))
        state = model, statistics, SGD.init(eqx.filter(model, eqx.is_inexact_array))
        start, jitted, losses = (
            snapshot(eqx.filter(state, eqx.is_array)),
            eqx.filter_jit(wrap(step)),
            [],
        )
        for batch in zip(np.moveaxis(IMAGES, -1, 2), LABELS, strict=True):
            state, loss = jitted(*state, *batch)
            losses.append(loss)
        text = jitted.lower(*state, *batch).as_text()
        return start, snapshot(eqx.filter(state, eqx.is_array)), losses, text

    assert_trains_alike(train)
