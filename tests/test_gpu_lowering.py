"""What can be shown of the GPU route with JAX alone, and no GPU."""

import sys
import warnings

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import jdnn
from tests.examples import EXAMPLES, WITHOUT_GPU_KERNELS, over_examples
from tests.support import ON_GPU, assert_close, step

TRITON = "__gpu$xla.gpu.triton"
CARDS = {80: "NVIDIA A100-SXM4-80GB", 90: "NVIDIA H100 80GB HBM3"}


def lower_for_cuda(function, *arrays, capability=90):
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(CARDS[capability], None, "cuda"))
    with use_abstract_mesh(mesh), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Triton backend is deprecated")
        return jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",))


@over_examples(lambda name, example: name not in WITHOUT_GPU_KERNELS)
def test_pallas_lowers_to_triton_in_both_directions(example):
    def run(*arrays):
        return step(example.on("pallas"), arrays, example.wrt)

    text = lower_for_cuda(run, *example.arrays).as_text()
    assert text.count(TRITON) >= 2
    assert "stablehlo.scatter" not in text


@over_examples()
def test_the_default_on_a_gpu_is_xla(example):
    assert "custom_call" not in lower_for_cuda(example.call, *example.arrays).as_text()


def test_the_route_is_chosen_when_lowering():
    example = EXAMPLES["grid_sample"]
    function = jax.jit(example.on("pallas"))
    assert TRITON in lower_for_cuda(function, *example.arrays).as_text()
    assert_close(function(*example.arrays), example.reference(*example.arrays))


@pytest.mark.parametrize("name", WITHOUT_GPU_KERNELS)
def test_a_named_route_does_not_fall_back(name):
    with pytest.raises(NotImplementedError, match=r"has no .* kernel for cuda"):
        lower_for_cuda(EXAMPLES[name].on("pallas"), *EXAMPLES[name].arrays)


def test_without_triton_only_that_route_is_lost(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    x, grid = np.ones((1, 3, 3, 7), "f"), np.zeros((1, 1, 1, 2), "f")
    with pytest.raises(NotImplementedError, match="needs Pallas's Triton backend"):
        lower_for_cuda(lambda x: jdnn.grid_sample(x, grid, implementation="pallas"), x)
    assert lower_for_cuda(lambda x: jdnn.grid_sample(x, grid), x)
    assert jdnn.grid_sample(x, grid, implementation=None if ON_GPU else "pallas").sum() == 7


@pytest.mark.parametrize("name", ["deform_conv", "conv_transpose"])
def test_precision_reaches_the_xla_product(name):
    def inside_a_block(*arrays):
        with jax.default_matmul_precision("tensorfloat32"):
            return EXAMPLES[name].call(*arrays)

    text = lower_for_cuda(inside_a_block, *EXAMPLES[name].arrays).as_text()
    assert "precision = [HIGH, HIGH]" in text
    assert "HIGHEST" not in text
