import re

import jax
import numpy as np
import pytest

from tests.examples import EXAMPLES
from tests.pallas.gpu.cuda import kernels_of, lower_for_cuda
from tests.support import assert_close, both_routes, cpu_only


@cpu_only
@pytest.mark.parametrize("name", ["deform_conv", "grid_sample", "deform_attention"])
def test_shared_gradients_take_one_call(name):
    example = EXAMPLES[name]
    gradients = jax.jit(jax.grad(lambda *arrays: example.call(*arrays).sum(), example.wrt))
    # Before XLA's passes, so that it does not hang on XLA's merging two calls.
    text = gradients.lower(*example.arrays).as_text()
    assert len(re.findall(r"@jdnn_(\w+_back|correlate)_", text)) == 1


@cpu_only
@pytest.mark.parametrize("name", ["roi_pool max", "roi_align max"])
def test_max_pooling_searches_once(name):
    example = EXAMPLES[name]
    both = jax.jit(jax.value_and_grad(lambda *arrays: example.call(*arrays).sum()))
    assert len(re.findall(r"@jdnn_roi_\w+_largest_", both.lower(*example.arrays).as_text())) == 1


def test_with_jit_disabled():
    example = EXAMPLES["resample"]
    with jax.disable_jit():
        assert_close(example.call(*example.arrays), example.reference(*example.arrays))


@both_routes
def test_float64_in_a_block_that_ends_before_lowering(route):
    example = EXAMPLES["grid_sample"]

    def error(*arrays):
        with jax.enable_x64():
            wide = example.on(route)(*(array.astype(np.float64) for array in arrays))
            return (wide - example.reference(*example.arrays)).astype(np.float32)

    assert np.abs(jax.jit(error)(*example.arrays)).max() < 1e-13


def test_the_route_is_chosen_when_lowering():
    example = EXAMPLES["grid_sample"]
    function = jax.jit(example.on("pallas"))
    assert kernels_of(lower_for_cuda(function, *example.arrays))
    assert_close(function(*example.arrays), example.reference(*example.arrays))


@pytest.mark.parametrize("name", ["deform_conv", "conv_transpose"])
def test_precision_reaches_the_xla_product(name):
    def inside_a_block(*arrays):
        with jax.default_matmul_precision("tensorfloat32"):
            return EXAMPLES[name].call(*arrays)

    text = lower_for_cuda(inside_a_block, *EXAMPLES[name].arrays).as_text()
    assert set(re.findall(r"\b(?:DEFAULT|HIGH|HIGHEST)\b", text)) == {"HIGH"}
