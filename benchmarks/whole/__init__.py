"""Unchanged models under `jdnn.accelerate`: `python -m benchmarks.whole --help`."""

import os

# Keras chooses its backend when it is imported.
os.environ["KERAS_BACKEND"] = "jax"
