"""The checks of test_accelerate_keras.py, for a process whose Keras runs on JAX."""

import jax
import keras
import numpy as np
from keras import layers

import jdnn
from tests.peers.training import CLASSES, IMAGES, LABELS, assert_trains_alike, snapshot
from tests.support import assert_close

X, Y = np.concatenate(IMAGES), np.concatenate(LABELS)


def network():
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input(X.shape[1:]),
            layers.ZeroPadding2D(1),
            layers.Conv2D(16, 3, use_bias=False),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(6.0),
            layers.Dropout(0.2),
            layers.DepthwiseConv2D(3, padding="same", activation="swish"),
            layers.AveragePooling2D(3, 1, "same"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(CLASSES, activation="softmax"),
        ]
    )


def values(*groups):
    return tuple([variable.value for variable in group] for group in groups)


def check_fit():
    def train(wrap):
        model = network()
        model.compile(keras.optimizers.SGD(0.05, 0.9), "sparse_categorical_crossentropy")
        model.train_step = wrap(model.train_step)
        start = snapshot(values(model.variables))
        losses = model.fit(X, Y, len(IMAGES[0]), verbose=0, shuffle=False).history["loss"]
        groups = model.trainable_variables, model.non_trainable_variables
        state = values(*groups, model.optimizer.variables, model.metrics_variables)
        text = jax.jit(model.train_step).lower(state, (IMAGES[0], LABELS[0])).as_text()
        return start, snapshot(values(model.variables)), losses, text

    assert_trains_alike(train)


def check_predict():
    plain, model = network(), network()
    model.predict_step = jdnn.accelerate(model.predict_step)
    got, expected = (each.predict(X, 8, verbose=0) for each in (model, plain))
    assert_close(got, expected)
    state = values(model.trainable_variables, model.non_trainable_variables)
    assert "@jdnn_" in jax.jit(model.predict_step).lower(state, X[:8]).as_text()
