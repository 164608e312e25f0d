"""Every precision that `jnp.dot` accepts."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

import jdnn
from jdnn import checks
from tests.examples import EXAMPLES
from tests.pallas.gpu.cuda import lower_for_cuda
from tests.support import assert_close, both_routes, cpu_only

FULL = [
    "F32_F32_F32",
    DotAlgorithmPreset.F64_F64_F64,
    ("highest", "highest"),
    [Precision.DEFAULT, Precision.HIGHEST],
    DotAlgorithm(jnp.float32, jnp.float32, jnp.float32),
]


def test_each_preset_keeps_its_operands_digits():
    levels = {preset.name: checks.precision(preset) for preset in DotAlgorithmPreset}
    high = {"F16_F16_F16", "F16_F16_F32", "TF32_TF32_F32"}
    highest = {"F32_F32_F32", "F64_F64_F64", "TF32_TF32_F32_X3"}
    highest |= {f"BF16_BF16_F32_X{passes}" for passes in (3, 6, 9)}
    assert {name for name, level in levels.items() if level == Precision.HIGH} == high
    assert {name for name, level in levels.items() if level == Precision.HIGHEST} >= highest
    assert levels["DEFAULT"] == levels["BF16_BF16_F32"] == Precision.DEFAULT


@pytest.mark.parametrize("precision", ["best", ("highest",), ("high", "F32_F32_F32"), 1.5])
def test_what_is_no_precision_is_refused(precision):
    with pytest.raises(ValueError, match=r"^precision is"):
        checks.precision(precision)


@cpu_only
def test_full_precision_by_any_name_takes_the_same_kernel():
    like = [jax.ShapeDtypeStruct(s, np.float32) for s in [(1, 32, 32, 64), (3, 3, 64, 64)]]

    def kernels(**options):
        text = jax.jit(lambda x, w: jdnn.conv(x, w, padding=1, **options)).lower(*like).as_text()
        return re.findall(r"@jdnn_\w+", text)

    exact = kernels(precision="highest")
    assert all(kernels(precision=precision) == exact for precision in FULL)
    with jax.default_matmul_precision("F32_F32_F32"):
        assert kernels() == exact
    assert kernels(precision="default") != exact


@pytest.mark.parametrize("name", ["conv", "conv_transpose", "deform_conv"])
def test_full_precision_by_any_name_reaches_xla(name):
    for precision in FULL:
        call = EXAMPLES[name].on("xla", precision=precision)
        text = lower_for_cuda(call, *EXAMPLES[name].arrays).as_text()
        assert set(re.findall(r"\b(?:DEFAULT|HIGH|HIGHEST)\b", text)) == {"HIGHEST"}


@cpu_only
@both_routes
def test_a_preset_that_xla_refuses_on_a_cpu(route):
    example = EXAMPLES["conv"]
    with jax.default_matmul_precision("TF32_TF32_F32"):
        assert_close(example.on(route)(*example.arrays), example.reference(*example.arrays))
