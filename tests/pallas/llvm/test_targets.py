"""The code that comes out for each processor, whichever this one is."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from jdnn.pallas import llvm
from jdnn.pallas.cpu.device import Cpu
from tests.examples import EXAMPLES, every_example
from tests.pallas.llvm.harness import ARM, AVX512, ICE_LAKE, Shape, assembly
from tests.support import HOST, cpu_only, step

pytestmark = cpu_only


def assemblies(example, target):
    """The assembly text of every kernel of a step, compiled but never run."""
    texts = []

    class Assembler(Cpu):
        def compile(self, kernel, results, grid, name):
            def call(*args):
                texts.append(assembly(kernel, results, args, target, grid))
                return [jnp.zeros(like.shape, like.dtype) for like in results]

            return call

    call = example.on(Assembler(target, threads=4))
    run = (lambda *arrays: step(call, arrays, example.wrt)) if example.wrt else call
    jax.jit(run).lower(*example.arrays)
    return texts


@every_example
@pytest.mark.slow
def test_kernels_compile_for_aarch64(example):
    texts = assemblies(example, ARM)
    assert texts
    assert any(re.search(r"\bv\d+\.(4s|16b)", text) for text in texts)


def test_kernels_compile_for_avx512():
    assert re.search(r"vfmadd\w+.*zmm", "".join(assemblies(EXAMPLES["deform_conv"], ICE_LAKE)))
    assert re.search(r"vpopcntd.*zmm", "".join(assemblies(EXAMPLES["binary_conv"], ICE_LAKE)))


@pytest.mark.skipif("x86" not in HOST.triple, reason="caps x86 extensions")
@pytest.mark.parametrize(("cap", "banned"), [("sse4.2", "[yz]mm|vmov"), ("avx2", "zmm")])
def test_a_cap_keeps_later_instructions_out(cap, banned):
    text = "".join(assemblies(EXAMPLES["conv_transpose"], llvm.host_target(cap)))
    assert "mm0" in text
    assert not re.search(banned, text)


def test_the_cap_is_read_from_the_environment(monkeypatch):
    fresh = llvm.host_target.__wrapped__
    monkeypatch.setenv("JDNN_MAX_CPU_ISA", "SSE4.2")
    assert fresh() == llvm.host_target("sse4.2")
    monkeypatch.setenv("JDNN_MAX_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match="JDNN_MAX_CPU_ISA is 'mmx'"):
        fresh()


@pytest.mark.parametrize("lanes", [3, 24, 80, 96, 112, 150, 200])
def test_no_length_of_vector_is_scalarised_on_avx512(lanes):
    def kernel(x, rows, out):
        def add_row(k, total):
            return lax.cond(rows[k] > 0, lambda: total + x[rows[k], :], lambda: total * x[k, :])

        out[...] = lax.fori_loop(0, rows[0], add_row, x[0, :])

    args = Shape((9, lanes), np.float32), Shape((9,), np.int32)
    text = assembly(kernel, Shape((lanes,), np.float32), args, AVX512)
    assert len(re.findall("vaddps", text)) == pl.cdiv(lanes, 16)
    assert not re.search(r"v(add|mul|mov)ss|vinsertps|vextractps|vunpck|vshuf", text)
