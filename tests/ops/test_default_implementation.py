from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import jdnn
from tests.support import cpu_only, normal, run_python

pytestmark = cpu_only
X = normal(1, 3, 2)


def has_kernel(function):
    return "@jdnn_" in function.lower(X).as_text()


def jitted(**options):
    return jax.jit(lambda x: jdnn.resample(x, 5, **options))


@pytest.mark.parametrize("options", [{}, {"implementation": None}])
def test_a_function_jitted_outside_is_traced_again_inside(options):
    function = jitted(**options)
    assert has_kernel(function)
    with jdnn.default_implementation("xla"):
        assert not has_kernel(function)
        with jdnn.default_implementation(None):
            assert has_kernel(function)
        assert not has_kernel(jax.jit(jax.grad(lambda x: function(x).sum())))
    assert has_kernel(function)


def test_a_call_that_has_run_does_not_keep_its_executable():
    routes = []

    @jax.jit
    def function(x):
        routes.append(has_kernel(jitted()))
        return x

    function(X), function(X)
    with jdnn.default_implementation("xla"):
        function(X)
    assert routes == [True, False]


def test_a_named_route_and_another_thread_are_left_alone():
    with jdnn.default_implementation("xla"), ThreadPoolExecutor(1) as pool:
        assert has_kernel(jitted(implementation="pallas"))
        assert pool.submit(has_kernel, jitted()).result()


def test_an_unknown_route():
    with pytest.raises(ValueError, match="implementation is 'cuda'"):
        jdnn.default_implementation("cuda").__enter__()


def test_the_environment():
    code = """
import os, jax, numpy as np, pytest, jdnn
text = lambda: jax.jit(lambda x: jdnn.resample(x, 5)).lower(np.ones((1, 3, 2), "f")).as_text()
with pytest.raises(ValueError, match="JDNN_IMPLEMENTATION is 'fast'"):
    text()
os.environ["JDNN_IMPLEMENTATION"] = "XLA"
print("@jdnn_" in text())
with jdnn.default_implementation(None):
    print("@jdnn_" in text())
"""
    assert run_python(code, JDNN_IMPLEMENTATION="fast").split() == ["False", "True"]
