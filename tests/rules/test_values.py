"""Values and gradients equal the reference's, in the programs that users run."""

import inspect

import jdnn
from tests.examples import EXAMPLES, over_routes
from tests.random_calls import MAKERS
from tests.support import assert_matches_reference


@over_routes(routes=("xla", "cpu"), slow=("xla",))
def test_values_and_gradients(example, route, optimised):
    assert_matches_reference(example.on(route), example.reference, example.arrays, example.wrt)


def test_every_operator_has_an_example_and_random_calls():
    functions = {name: getattr(jdnn, name) for name in jdnn.__all__}
    operators = {
        name
        for name, function in functions.items()
        if callable(function) and "implementation" in inspect.signature(function).parameters
    }
    operators.remove("default_implementation")
    assert operators == {name.split()[0] for name in EXAMPLES}
    assert operators == {maker.__name__ for maker in MAKERS}
