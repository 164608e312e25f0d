"""The types that every operator takes and returns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.examples import EXAMPLES, FILTERS, over_examples, route_cases
from tests.support import assert_close, assert_matches_reference


def half_cases():
    """bfloat16 on the CPU's kernels always. The other cases take turns, or run exhaustively."""
    cases = route_cases(
        lambda name, example: example.arrays[0].dtype == np.float32,
        slow=("xla", "gpu"),
        variants=False,
    )
    for case in cases:
        name, route = case.id.rsplit("-", 1)
        for turn, dtype in enumerate((jnp.bfloat16, jnp.float16)):
            is_its_turn = (list(EXAMPLES).index(name) + (route == "gpu")) % 2 == turn
            later = not is_its_turn and (route, dtype) != ("cpu", jnp.bfloat16)
            marks = [*case.marks, *[pytest.mark.exhaustive] * later, *[pytest.mark.slow] * turn]
            yield pytest.param(*case.values, dtype, id=f"{case.id}-{np.dtype(dtype)}", marks=marks)


@pytest.mark.parametrize(("example", "route", "dtype"), list(half_cases()))
def test_half_types(example, route, dtype):
    # Boxes stay float32: rounded ones would put samples exactly on the kinks.
    has_places = FILTERS not in example.kinds[:2] and example is not EXAMPLES["correlation"]
    coordinates = {1} if example.wrt and has_places else set()
    arrays = [a if k in coordinates else a.astype(dtype) for k, a in enumerate(example.arrays)]
    expected = dtype if example.wrt else jax.eval_shape(example.call, *example.arrays).dtype
    assert jax.eval_shape(example.call, *arrays).dtype == (
        np.float32 if example.widens else expected
    )
    smooth = [k for k in example.wrt if k or not example.ties]
    precision = dtype if example.wrt else None
    assert_matches_reference(example.on(route), example.reference, arrays, smooth, precision)


@pytest.mark.parametrize(
    ("example", "route"),
    route_cases(lambda name, example: example.variant, routes=("xla",), slow=("xla",))
    + route_cases(lambda name, example: not example.wrt)
    + route_cases(routes=("gpu",)),
)
def test_float64(example, route, x64):
    """The cases that the test of second derivatives, which is in float64, leaves out."""
    arrays = [a.astype(np.float64) if a.dtype == np.float32 else a for a in example.arrays]
    assert_matches_reference(example.on(route), example.reference, arrays)


@over_examples(costly=True)
def test_x64_does_not_widen_float32(example, x64):
    y = example.call(*example.arrays)
    assert y.dtype.itemsize <= 4
    assert_close(y, example.reference(*example.arrays))


@over_examples(lambda name, example: example.wrt and name not in ("resample", "max_pool"))
def test_integer_images_become_float32(example):
    x = (4 * example.arrays[0]).astype(np.int8)
    assert jax.eval_shape(example.call, x, *example.arrays[1:]).dtype == jnp.float32
