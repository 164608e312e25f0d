"""The types that every operator takes and returns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.examples import FILTERS, every_example, over_examples, over_routes
from tests.support import assert_close, assert_matches_reference


@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(jnp.float16, marks=pytest.mark.slow)])
@over_routes(
    lambda name, example: example.arrays[0].dtype == np.float32, slow=("xla", "gpu"), variants=False
)
def test_half_types(example, route, dtype):
    # Boxes stay float32: rounded ones would put samples exactly on the kinks.
    coordinates = {1} if example.wrt and FILTERS not in example.kinds[:2] else set()
    arrays = [a if k in coordinates else a.astype(dtype) for k, a in enumerate(example.arrays)]
    assert jax.eval_shape(example.call, *arrays).dtype == (dtype if example.wrt else jnp.uint8)
    smooth = [k for k in example.wrt if k or not example.ties]
    precision = dtype if example.wrt else None
    assert_matches_reference(example.on(route), example.reference, arrays, smooth, precision)


@over_routes()
def test_float64(example, route, x64):
    """Gradients in float64 are checked with the second derivatives."""
    arrays = [a.astype(np.float64) if a.dtype == np.float32 else a for a in example.arrays]
    assert_matches_reference(example.on(route), example.reference, arrays)


@every_example
def test_x64_does_not_widen_float32(example, x64):
    y = example.call(*example.arrays)
    assert y.dtype.itemsize <= 4
    assert_close(y, example.reference(*example.arrays))


@over_examples(lambda name, example: example.wrt and name != "resample")
def test_integer_images_become_float32(example):
    x = (4 * example.arrays[0]).astype(np.int8)
    assert jax.eval_shape(example.call, x, *example.arrays[1:]).dtype == jnp.float32
