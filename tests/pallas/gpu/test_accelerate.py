"""`accelerate` leaves a GPU's program as it was."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.mlir import passmanager

import jdnn
from tests.pallas.gpu.cuda import lower_for_cuda
from tests.support import cpu_only, normal


def loss(weight, x):
    y = lax.conv(x, weight, (1, 1), "SAME")
    y = jnp.maximum(y - y.mean((0, 2, 3), keepdims=True), 0)
    return lax.reduce_window(y, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID").sum()


def operations(lowered):
    """The program's text, with its calls inlined and its repeated constants merged."""
    module = lowered.compiler_ir()
    with module.context:
        passmanager.PassManager.parse("builtin.module(inline,cse)").run(module.operation)
    return str(module).splitlines()[1:]


@cpu_only
@pytest.mark.parametrize("function", [loss, jax.value_and_grad(loss, (0, 1))], ids=["loss", "step"])
def test_the_program_for_cuda_is_unchanged(function):
    arrays, accelerated = (normal(32, 32, 3, 3), normal(2, 32, 28, 28)), jdnn.accelerate(function)
    assert "@jdnn_" in jax.jit(accelerated).lower(*arrays).as_text()
    ours, plain = (operations(lower_for_cuda(each, *arrays)) for each in (accelerated, function))
    assert ours == plain
