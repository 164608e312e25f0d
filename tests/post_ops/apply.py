import jax.numpy as jnp
import numpy as np

import jdnn


def apply(values, steps, dtype=None):
    """Resampling to the same size changes nothing, and leaves the chain."""
    x = jnp.asarray(values, np.float32).reshape(1, -1, 1)
    return jdnn.resample(x, scale=1, post_ops=steps, dtype=dtype, implementation="xla").ravel()
