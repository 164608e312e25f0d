"""Compiled kernels under XLA: its interface, its threads and its cache."""

import os
import pathlib
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest
from jax.experimental import pallas as pl

from jdnn.pallas import llvm
from jdnn.pallas.llvm import abi
from tests.pallas.llvm.harness import (
    Shape,
    compiled,
)
from tests.support import cpu_only, normal, run_python

pytestmark = cpu_only


def test_scratch_larger_than_any_stack_and_a_refusal_of_more():
    def using(rows):
        def kernel(x, out):
            def through(buffer):
                buffer[x[0], x[1]] = x[1]
                out[0] = buffer[x[2], x[1]]

            pl.run_scoped(through, pl.MemorySpace.ANY((rows, 2**24), jnp.int32))

        return compiled(kernel, Shape((1,), np.int32))(np.int32([3, 2**24 - 1, 3]))

    assert using(4)[0] == 2**24 - 1
    with pytest.raises(jax.errors.JaxRuntimeError, match="no memory for a kernel"):
        using(2**30).block_until_ready()


def test_reshapes_that_move_an_axis_of_length_1_cost_no_copy():
    def kernel(x, out):
        out[...] = x[...]

    call = compiled(kernel, Shape((2, 1, 12), np.float32))
    reshaping = jax.jit(lambda x: call(x.reshape(2, 1, 12)).reshape(x.shape))
    assert " copy(" not in reshaping.lower(normal(2, 3, 4, 1)).compile().as_text()


def test_many_python_threads_compile_and_run_at_once():
    def worker(number):
        def kernel(x, out):
            out[pl.program_id(0), :] = x[pl.program_id(0), :] + number % 4

        run, x = (
            compiled(kernel, Shape((512, 64), np.float32), (512,)),
            normal(512, 64, seed=number),
        )
        return all(np.array_equal(run(x), x + number % 4) for _ in range(100))

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(worker, range(16)))


DIGEST = """
import hashlib, os, sys
if sys.argv[1] == "pinned":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
import jax, numpy as np, jdnn
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
rng = np.random.default_rng(0)
shapes = (1, 20, 21, 9), (1, 18, 19, 18), (3, 3, 9, 7)
arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
gradients = jax.jit(jax.grad(lambda *a: (jdnn.deform_conv(*a) ** 2).sum(), (0, 1, 2)))(*arrays)
print(hashlib.sha256(b"".join(np.asarray(g).tobytes() for g in gradients)).hexdigest(), sum(hits))
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="pins a process to a core")
@pytest.mark.slow
def test_the_same_bits_from_the_persistent_cache_and_on_one_core(tmp_path):
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    cold, warm = (run_python(DIGEST, "free", **cache).split() for _ in range(2))
    assert (cold[1], warm[1]) == ("0", "1")
    assert cold[0] == warm[0] == run_python(DIGEST, "pinned").split()[0]


HEADER = pathlib.Path(jaxlib.__file__).parent / "include/xla/ffi/api/c_api.h"


def header_fields(struct):
    """(name, LLVM type) for each field of a struct in jaxlib's header."""
    text = re.sub(r"//.*", "", HEADER.read_text())
    extension = "(?:Extension_Base|InternalExtension)"
    body = re.search(
        rf"struct XLA_FFI_{extension if struct == 'Extension' else struct} {{(.*?)}}", text, re.S
    )
    for declaration in body[1].split(";")[:-1]:
        if function := re.search(r"STRUCT_FIELD\(XLA_FFI_(\w+)\)", declaration):
            yield function[1], "ptr"
            continue
        kind, name = declaration.strip().rsplit(None, 1)
        kind = re.sub(f"{extension}$", "Extension", kind).removeprefix("XLA_FFI_")
        known = {"size_t": "i64", "int64_t": "i64"} | {other: f"%{other}" for other in abi.STRUCTS}
        yield name, "ptr" if "*" in kind else known.get(kind, "i32")


@pytest.mark.parametrize("struct", abi.STRUCTS)
def test_structs_match_the_header_that_jaxlib_ships(struct):
    fields = header_fields(struct)
    for name, kind in abi.STRUCTS[struct].items():
        if skipped := re.fullmatch(r"\[(\d+) x ptr\]", kind):
            assert {next(fields)[1] for _ in range(int(skipped[1]))} == {"ptr"}
        else:
            assert next(fields) == (name, kind)


def test_constants_match_the_header():
    for name, value in abi.CONSTANTS.items():
        assert f"XLA_FFI_{name} = {value}," in HEADER.read_text()


def test_this_jaxlib_takes_the_kernels():
    assert llvm.why_unavailable() is None


REFUSED = """
import warnings
import jax, numpy as np, pytest, jdnn
from jdnn.pallas.llvm import abi
abi.VERSION = 7, 0
jax.config.update("jax_num_cpu_devices", 2)  # Raises if importing jdnn started a backend.
x = np.arange(13, dtype=np.float32).reshape(1, 13, 1)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for size in (17, 19):
        assert (jdnn.resample(x, size) == jdnn.resample(x, size, implementation="xla")).all()
assert ["could not register" in str(w.message) for w in caught] == [True]
with pytest.raises(RuntimeError, match="could not register"):
    jdnn.resample(x, 23, implementation="pallas")
"""


def test_a_refused_registration_warns_once_and_takes_xla():
    run_python(REFUSED)
