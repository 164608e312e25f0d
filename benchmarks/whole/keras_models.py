"""Keras's own applications, run by the steps that its `predict` and `fit` compile."""

import math
from typing import Any
from unittest import mock

import keras
import numpy as np

from benchmarks.whole.program import (
    LEARNING_RATE,
    MOMENTUM,
    Network,
    count,
    perturbed,
    random_filters,
)


def application(name: str) -> Network:
    def zeros(_: Any, shape: tuple[int, ...], dtype: str | None = None) -> np.ndarray:
        return np.zeros(shape, dtype)

    # Keras would compile a random generator for each shape of weights, which takes many seconds.
    with mock.patch.object(keras.initializers.VarianceScaling, "__call__", zeros):
        make = getattr(keras.applications, name)
        model = make(weights=None, input_shape=(224, 224, 3), classifier_activation=None)
    for seed, variable in enumerate(model.trainable_variables):
        variable.assign(_random_weight(variable, seed))
    model.compile(
        keras.optimizers.SGD(LEARNING_RATE, MOMENTUM),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    weights = _values(model.trainable_variables, model.non_trainable_variables)

    def forward(weights: Any, x: Any) -> Any:
        return model.predict_step(weights, x)[0]

    def step(state: Any, x: Any, labels: Any) -> tuple[Any, Any]:
        logs, state = model.train_step(state, (x, labels))
        return state, logs["loss"]

    def initial_state() -> tuple[Any, ...]:
        model.optimizer.build(model.trainable_variables)
        return *weights, *_values(model.optimizer.variables, model.metrics_variables)

    return Network(forward, weights, step, initial_state, count(weights[0]))


def _values(*groups: list[keras.Variable]) -> tuple[list[Any], ...]:
    return tuple([variable.value for variable in group] for group in groups)


def _random_weight(variable: keras.Variable, seed: int) -> np.ndarray:
    shape = tuple(variable.shape)
    if len(shape) == 1:
        return perturbed(variable.numpy(), seed)
    is_depthwise = shape[-1] == 1
    return random_filters(shape, math.prod(shape[: -2 if is_depthwise else -1]), seed)
