"""Values and gradients equal the reference's, in the programs that users run.

XLA's optimisations are on, and each element is judged against its own terms.
"""

import functools
import inspect

import jax
import numpy as np
import pytest

import jdnn
from tests import reference
from tests.examples import EXAMPLES, FILTERS, MAP, PLAIN, Example, route_cases
from tests.forcing import schedules_taken
from tests.random_calls import MAKERS
from tests.reference import crowd, f64
from tests.rounding import (
    assert_close,
    assert_close_to_reference,
    assert_same_up_to_rounding,
    roles,
    winograd_slack,
)
from tests.support import ROUTES, assert_gradients_match, cpu_only, moving, normal

pytestmark = pytest.mark.usefixtures("optimised")


def with_zeros(array):
    """As after letterboxing. The last item is blank, and so are the later columns of the others."""
    array = array.copy()
    array[-1] = array[..., array.shape[-2] * 5 // 8 :, :] = 0
    return array


def with_outlier(array):
    array = array.copy()
    array[(0, *(size // 3 for size in array.shape[1:]))] = -1e9
    return array


# What is made of an operator's data, and of its cotangent.
DATA = {
    "normal": (np.copy, np.copy),
    "regions of zeros": (with_zeros, with_zeros),
    "ties": (np.sign, np.sign),
    "a large mean": (lambda array: array + 1000, np.copy),
    "an outlier": (with_outlier, np.copy),
    "an outlier in the cotangent": (np.copy, with_outlier),
}


def stepper(function, wrt):
    """A function of the arrays and a cotangent, to the result and the gradients."""

    @jax.jit
    def step(*arrays):
        y, pull_back = jax.vjp(moving(function, arrays[:-1], wrt), *(arrays[k] for k in wrt))
        return [y, *pull_back(arrays[-1])]

    return step


def check_sums(name, example, route, takes_winograd=False):
    """The reference has no gradients. They come from the XLA route in float64, which is itself
    held to the reference: in its values, and wherever nothing ties in its slopes."""
    wrt, step = example.wrt, stepper(example.on(route), example.wrt)
    wide_step = stepper(example.on("xla"), wrt)

    @jax.enable_x64()
    def in_float64(*arrays):
        return list(map(f64, wide_step(*(f64(a) if a.dtype.kind == "f" else a for a in arrays))))

    x, *others = example.arrays
    cotangent = normal(*jax.eval_shape(example.call, *example.arrays).shape, seed=7)
    for kind, (of_x, of_cotangent) in DATA.items():
        arrays = [of_x(x), *others, of_cotangent(cotangent)]
        got, expected = step(*arrays), in_float64(*arrays)
        played = roles(name.split()[0], getattr(example.call, "keywords", {}), arrays)
        if takes_winograd:
            played["slack"] = winograd_slack(in_float64, arrays)
        try:
            assert_close_to_reference(expected[0], example.reference, arrays[:-1], np.float32)
            dtypes = [result.dtype for result in got]
            assert_same_up_to_rounding(got, expected, dtypes, in_float64, arrays, **played)
            if kind == "normal":
                assert_gradients_match(got[1:], cotangent, example.reference, arrays[:-1], wrt)
        except AssertionError as error:
            raise AssertionError(f"on data with {kind}") from error


def check_exact(example, route):
    """Bits and indices. The data is the first array, but for `nms` the scores."""
    k, call = int(example is EXAMPLES["nms"]), jax.jit(example.on(route))
    for kind, (of_x, _) in DATA.items():
        arrays = list(example.arrays)
        changed, dtype = of_x(f64(arrays[k])), arrays[k].dtype
        arrays[k] = (changed % 256 if dtype == np.uint8 else changed).astype(dtype)
        np.testing.assert_array_equal(call(*arrays), example.reference(*arrays), kind)


@pytest.mark.parametrize(("example", "route"), route_cases(routes=("xla", "cpu"), slow=("xla",)))
def test_values_and_gradients(example, route):
    if not example.wrt:
        return check_exact(example, route)
    check_sums(next(name for name in EXAMPLES if EXAMPLES[name] is example), example, route)


@cpu_only
@pytest.mark.parametrize("route", ["cpu", pytest.param("xla", marks=pytest.mark.slow)])
def test_a_convolution_that_takes_winograd(route):
    arrays = [normal(2, 28, 28, 64), normal(3, 3, 64, 64), normal(64)]
    call, expected = (functools.partial(module.conv, padding=1) for module in (jdnn, reference))
    example = Example(call, expected, arrays, [MAP, FILTERS, PLAIN], (0, 1, 2))
    with schedules_taken() as taken:
        check_sums("conv", example, ROUTES[route], takes_winograd=route == "cpu")
    assert list(taken.values()) == [{"winograd"}] * (route == "cpu")


@pytest.mark.parametrize("change", [of_x for of_x, _ in DATA.values()][:-1], ids=list(DATA)[:-1])
def test_the_functions_that_have_one_route(change):
    x, bias, theta = change(normal(2, 5, 6, 3)), normal(3), change(normal(3, 2, 3))
    assert_close(jdnn.bias_add(x, bias), f64(x) + bias, terms=0)
    expected = functools.partial(reference.affine_grid, size=(5, 6))
    terms = abs(f64(theta)).sum(-1)[:, None, None]
    assert_close(jdnn.affine_grid(theta, (5, 6)), expected(theta), terms=terms)
    boxes = change(crowd(24, extent=8).reshape(3, 8, 4)).reshape(-1, 4)
    assert_close(jdnn.box_iou(boxes, boxes), reference.box_iou(boxes, boxes), terms=0)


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
