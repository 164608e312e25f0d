import chex
import jax
import numpy as np

from tests.examples import BATCHED, BOXES, MAP, over_routes
from tests.support import step


@over_routes()
def test_empty_batch_or_boxes(example, route):
    cut = (BOXES,) if BOXES in example.kinds else (MAP, BATCHED)
    arrays = [a[:0] if k in cut else a for a, k in zip(example.arrays, example.kinds, strict=True)]
    shape = jax.eval_shape(example.call, *example.arrays).shape
    assert example.on(route)(*arrays).shape == (0, *shape[1:])
    if example.wrt:
        _, _, gradients = step(example.on(route), arrays, example.wrt)
        chex.assert_trees_all_equal(gradients, tuple(np.zeros_like(arrays[k]) for k in example.wrt))
