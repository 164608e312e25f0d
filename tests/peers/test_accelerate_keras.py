"""An unchanged Keras model fits and predicts under `accelerate` as it does without it."""

import pytest

from tests.support import run_python


@pytest.mark.parametrize("method", ["fit", "predict"])
def test_keras(method):
    """A process has one backend for Keras, and the other tests want TensorFlow."""
    code = f"from tests.peers import keras_on_jax; keras_on_jax.check_{method}()"
    run_python(code, KERAS_BACKEND="jax")
