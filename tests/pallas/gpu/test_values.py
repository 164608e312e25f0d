"""The GPU kernels on a card if there is one, and otherwise compiled for the host."""

from tests.examples import over_routes
from tests.support import assert_matches_reference


@over_routes(routes=("gpu",), slow=())
def test_values_and_gradients(example, route):
    assert_matches_reference(example.on(route), example.reference, example.arrays, example.wrt)
