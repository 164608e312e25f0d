"""What the tests of `accelerate` under each layer library share."""

import jax
import numpy as np

import jdnn
from tests.support import normal

STEPS, CLASSES = 3, 5
IMAGES = normal(STEPS, 4, 24, 24, 8)
LABELS = np.random.default_rng(0).integers(CLASSES, size=IMAGES.shape[:2], dtype=np.int32)


def snapshot(state):
    """Copies on the host, which no later step can change. Random keys become their numbers."""

    def copy(leaf):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.array(jax.random.key_data(leaf) if is_key else leaf)

    return list(map(copy, jax.tree.leaves(state)))


def assert_trains_alike(train):
    """`train(wrap)` gives snapshots from before and after, the losses and the step's program.

    Every float must have moved, and as it does in the plain model, to a thousandth of the way.
    """
    # The libraries themselves mix integers with floats, and arrays of several ranks.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        start, plain, plain_losses, plain_text = train(lambda step: step)
        same_start, state, losses, text = train(jdnn.accelerate)
    assert "@jdnn_" in text and "stablehlo.convolution" not in text
    assert "@jdnn_" not in plain_text
    np.testing.assert_equal(same_start, start)
    np.testing.assert_allclose(losses, plain_losses, rtol=1e-5)
    for got, expected, before in zip(state, plain, start, strict=True):
        assert got.dtype == expected.dtype
        if got.dtype.kind == "f":
            distance = abs(expected - before).max()
            assert distance > 0
            np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-3 * distance)
        else:
            np.testing.assert_array_equal(got, expected)
