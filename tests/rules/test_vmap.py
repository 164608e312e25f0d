import jax
import numpy as np
import pytest

from tests.examples import over_examples
from tests.support import assert_close, moving


@over_examples(costly=True)
@pytest.mark.slow
def test_vmap_of_each_argument_and_of_all(example):
    """The rule is the same on every route: it only reshapes a contraction's operands."""
    count = len(example.arrays)
    for mapped in dict.fromkeys([*((k,) for k in range(count)), tuple(range(count))]):
        other = [a[::-1] if k in mapped else a for k, a in enumerate(example.arrays)]
        stacks = [np.stack([example.arrays[k], other[k]], axis=1) for k in mapped]
        got = jax.vmap(moving(example.call, example.arrays, mapped), in_axes=1)(*stacks)
        assert_close(got, np.stack([example.call(*example.arrays), example.call(*other)]))
