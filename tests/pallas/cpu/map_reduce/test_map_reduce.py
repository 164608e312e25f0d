"""The map-reduce form, with every pattern of broadcasts and sums, against float64 NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jdnn import forms
from jdnn.geometry.formula import OPERATIONS, Formula, Step
from jdnn.geometry.options import MapReduceOptions
from jdnn.primitive.rules import contract
from jdnn.typing import Result
from tests.guarded import GuardedCpu
from tests.rounding import assert_close
from tests.support import CPU_MACHINES, HOST, cpu_only, normal

pytestmark = cpu_only
F32 = np.dtype(np.float32)
GUARDED = GuardedCpu(HOST, 2)


def run(formula, arrays, likes, route):
    form = forms.map_reduce_form(("",) * len(arrays), ("",) * len(likes))
    options = MapReduceOptions(formula, (1,) * arrays[0].ndim)
    wanted = dict(zip(form.results, likes, strict=True))
    operands = dict(zip(form.indices, map(jnp.asarray, arrays), strict=True))
    return list(contract(form, options, route, wanted, **operands).values())


def scaled_and_summed(domain, scale, sums, route):
    """Stores x·scale, and adds it up to each of the shapes in `sums`."""
    steps = Step("operand", (), F32, 0), Step("operand", (), F32, 1), Step("mul", (0, 1), F32)
    arrays, shapes = [normal(*domain), normal(*scale, seed=1)], [domain, *sums]
    found = run(Formula(steps, (2,) * len(shapes)), arrays, [Result(s, F32) for s in shapes], route)
    product = np.float64(arrays[0]) * arrays[1]
    for got, shape in zip(found, shapes, strict=True):
        axes = tuple(k for k, size in enumerate(shape) if size == 1)
        expected, terms = (a.sum(axes, keepdims=True) for a in (product, abs(product)))
        assert_close(got, expected, terms=terms)
    return found


CASES = {
    "batch norm": ((700, 48), (1, 48), [(1, 48)]),
    "three channels": ((4096, 3), (1, 3), [(1, 3)]),
    "three channels, a prime of rows": ((1021, 3), (1, 3), [(1, 3)]),
    "groups of three": ((2, 40, 8, 3), (2, 1, 8, 1), [(2, 1, 8, 1), (1, 1, 8, 3)]),
    "layer norm": ((300, 37), (300, 1), [(300, 1), (1, 37)]),
    "planes": ((3, 5, 49), (1, 5, 1), [(1, 5, 1)]),
    "long rows with a tail": ((2, 9001), (2, 1), [(2, 1), (1, 9001), (1, 1)]),
    "one axis": ((20_001,), (1,), [(1,)]),
}


@pytest.mark.parametrize("route", [GUARDED, "xla"], ids=["guarded", "xla"])
@pytest.mark.parametrize("case", CASES)
def test_norms_and_ragged_shapes(case, route):
    scaled_and_summed(*CASES[case], route)


@pytest.mark.slow
@pytest.mark.parametrize("machine", CPU_MACHINES)
def test_other_machines(machine):
    scaled_and_summed(*CASES["groups of three"], CPU_MACHINES[machine])


@settings(max_examples=12)
@given(st.data())
def test_any_broadcast_and_any_sum(data):
    sizes = st.lists(st.sampled_from([2, 3, 8, 17, 40]), min_size=1, max_size=4)
    domain = tuple(data.draw(sizes.filter(lambda shape: np.prod(shape) < 30_000)))
    part = st.tuples(*(st.sampled_from([1, size]) for size in domain))
    scaled_and_summed(domain, data.draw(part), [data.draw(part), data.draw(part)], GUARDED)


def test_bits_do_not_depend_on_the_threads():
    few, many = (
        scaled_and_summed(*CASES["batch norm"], dataclasses.replace(GUARDED, threads=threads))
        for threads in (1, 32)
    )
    jax.tree.map(np.testing.assert_array_equal, few, many)


def test_a_product_is_rounded_before_it_is_added():
    """Otherwise two kernels that compute one value could disagree on `value == max(value, 0)`."""
    x, shift = normal(4096), normal(4096, seed=1)
    operands = Step("operand", (), F32, 0), Step("operand", (), F32, 1)
    formula = Formula((*operands, Step("mul", (0, 0), F32), Step("add", (2, 1), F32)), (3,))
    (got,) = run(formula, [x, shift], [Result(x.shape, F32)], None)
    np.testing.assert_array_equal(got, np.asarray(x) * np.asarray(x) + np.asarray(shift))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_every_operation_on_special_values(dtype):
    """Each step has the value, and the rounding, that JAX gives it alone."""
    dtype, flag = np.dtype(dtype), np.dtype(bool)
    numbers = [0, 0.5, -1.5, 2.5, 3, -7, 300, np.inf, -np.inf, np.nan]
    x, y = (np.ravel(a).astype(dtype) for a in np.meshgrid(numbers, numbers))
    steps = [Step("operand", (), dtype, 0), Step("operand", (), dtype, 1)]
    steps += [Step("lt", (0, 1), flag), Step("is_finite", (0,), flag)]
    special = {
        **dict.fromkeys("add sub mul div max min pow eq ne lt le gt ge".split(), (0, 1)),
        **{"clamp": (1, 0, 1), "select_n": (2, 0, 1), "and": (2, 3), "or": (2, 3), "not": (2,)},
    }
    parameters = {"integer_pow": -3, "round": 1, "convert_element_type": np.dtype(jnp.bfloat16)}
    values, expected = [x, y, x < y, np.isfinite(x)], []
    for name, operation in OPERATIONS.items():
        args, more = special.get(name, (0,)), [parameters[name]] if name in parameters else []
        expected.append(jnp.asarray(operation.function(*(values[k] for k in args), *more)))
        steps.append(Step(name, args, expected[-1].dtype, *more))
    likes = [Result(a.shape, np.uint8 if a.dtype == bool else a.dtype) for a in expected]
    found = run(Formula(tuple(steps), tuple(range(4, len(steps)))), [x, y], likes, None)
    for name, got, want in zip(OPERATIONS, found, expected, strict=True):
        info = jnp.finfo(dtype if want.dtype == bool else want.dtype)
        allowed = 4 * float(info.eps), float(info.tiny)  # A denormal number counts as 0.
        np.testing.assert_allclose(np.float64(got), np.float64(want), *allowed, err_msg=name)
