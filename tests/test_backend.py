"""The CPU backend for Pallas, on its own."""

import os
import pathlib
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from jdnn.pallas import llvm
from jdnn.pallas.cpu.machine import Cpu
from jdnn.pallas.llvm import abi, jit
from jdnn.pallas.llvm.call import kernel_ir
from tests.examples import EXAMPLES, every_example
from tests.support import HOST, cpu_only, normal, run_python, step

pytestmark = cpu_only
Shape = jax.ShapeDtypeStruct
CAPS = ["sse4.2", "avx2", "avx512"]


def compiled(kernel, result, grid=(1,), target=HOST):
    return jax.jit(llvm.compiled_call(kernel, result, grid=grid, target=target, name="test"))


def assert_matches_interpreter(kernel, result, *args, grid=(1,), target=HOST):
    expected = pl.pallas_call(kernel, result, grid=grid, interpret=True)(*args)
    for got, want in zip(
        *map(jax.tree.leaves, (compiled(kernel, result, grid, target)(*args), expected)),
        strict=True,
    ):
        np.testing.assert_array_equal(np.asarray(got, np.float64), np.asarray(want, np.float64))


def assert_elementwise(function, *args, target=HOST):
    """`function` returns a list of vectors."""

    def kernel(*refs):
        values = function(*(ref[...] for ref in refs[: len(args)]))
        for ref, value in zip(refs[len(args) :], values, strict=True):
            ref[...] = value

    assert_matches_interpreter(kernel, jax.eval_shape(function, *args), *args, target=target)


def all_pairs(values, dtype):
    return [grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype)] * 2)]


@pytest.mark.parametrize("cap", CAPS)
def test_float_arithmetic_and_saturating_casts(cap):
    def function(a, b):
        tests = [a < b, a <= b, a > b, a >= b, a == b, a != b, a.astype(bool), jnp.isfinite(a)]
        casts = [a.astype(kind) for kind in (jnp.int32, jnp.uint32, jnp.int8, jnp.uint8)]
        values = [a + b, a - b, a * b, a / b, -a, abs(a), jnp.floor(a), jnp.where(a < b, a, b)]
        values += [lax.rem(a, b), jnp.round(a)]
        extremes = [jnp.maximum(a, b), jnp.minimum(a, b)]
        return [*values, *extremes, *casts, *(test.astype(jnp.int32) for test in tests)]

    values = [0, -1.5, 2.25, 2.5, 300, 3e9, -1e30, np.inf, -np.inf, np.nan]
    assert_elementwise(function, *all_pairs(values, np.float32), target=llvm.host_target(cap))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int8])
def test_integer_arithmetic_never_traps(dtype):
    def function(a, b):
        names = "add sub mul div rem max min bitwise_and bitwise_or bitwise_xor shift_left"
        binary = [getattr(lax, name)(a, b) for name in [*names.split(), "shift_right_logical"]]
        others = [~a, -a, lax.population_count(a), a.astype(jnp.float32), a.astype(jnp.int16)]
        return [
            *binary,
            *others,
            (a < b).astype(dtype),
            a + lax.iota(dtype, len(a)) + b.sum(dtype=dtype),
        ]

    limits = np.iinfo(dtype)
    values = np.array([0, 1, -1, 7, 31, 32, -9, limits.min, limits.max]).astype(dtype)
    assert_elementwise(function, *all_pairs(values, dtype))


@pytest.mark.parametrize("cap", CAPS[:2])
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_every_half_value_and_every_tie_between_two(dtype, cap):
    def convert(values, to):
        def kernel(source, out):
            lanes = pl.ds(pl.program_id(0) * 16, 16)
            out[lanes] = source[lanes].astype(to)

        run = compiled(kernel, Shape(values.shape, to), (len(values) // 16,), llvm.host_target(cap))
        return np.asarray(run(values)).astype(np.float32)

    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        singles = halves.astype(np.float32)
        ties = (singles.astype(np.float64) / 2 + np.roll(singles, 1) / 2.0).astype(np.float32)
        near = np.concatenate(
            [singles, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), 2 * ties]
        )
        expected = near.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(convert(halves, np.float32), singles)
    np.testing.assert_array_equal(convert(near, dtype), expected)


def test_control_flow_scratch_and_a_grid():
    def kernel(x, counts, out):
        i, j = pl.program_id(0), pl.program_id(1)

        def with_scratch(rows):
            @pl.loop(0, 7, unroll=3)
            def _(k):
                rows[k, :] = x[i, k, :] + j.astype(jnp.float32)

            total = lax.fori_loop(0, counts[j], lambda k, t: t + rows[k, :], jnp.zeros(5))
            out[i, j, :] = lax.switch(
                j, [lambda: total, lambda: -total, lambda: total + total.sum()]
            )

            @pl.when(i == 1)
            def _():
                out[i, j, 2] = 9.0

        pl.run_scoped(with_scratch, pl.MemorySpace.ANY((7, 5), jnp.float32))

    x = np.round(9 * normal(4, 7, 5))
    assert_matches_interpreter(
        kernel, Shape((4, 3, 5), np.float32), x, np.int32([7, 0, 3]), grid=(4, 3)
    )


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_indices_out_of_range_are_clamped(dtype):
    def kernel(x, rows, starts, loaded, stored):
        k = pl.program_id(0)
        loaded[k, :] = x[rows[k], pl.ds(starts[k], 3)]
        stored[k, :] = jnp.zeros(8)
        stored[k, pl.ds(starts[k], 3)] = jnp.ones(3)

    wild = [0, 4, 5, 6, 99, 2**31 - 1] + ([-1, -5, -7, -99, -(2**31)] if dtype == np.int32 else [])
    rows, starts = all_pairs(wild, dtype)
    results = [Shape((len(rows), size), np.float32) for size in (3, 8)]
    assert_matches_interpreter(kernel, results, normal(5, 8), rows, starts, grid=rows.shape)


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


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (lambda x: jnp.sin(x[0, :]), "'sin'"),
        (lambda x: lax.round(x[0, :]), "'round' with"),
        (lambda x: jnp.cumsum(x[0, :]), "'cumsum'"),
        (lambda x: x[...].sum(0), "last axis"),
        (lambda x: jnp.broadcast_to(x[0, :], (2, 4)).sum(0), "'broadcast_in_dim' from shapes"),
        (lambda x: (x[0, :].astype(jnp.bfloat16) * 2).astype(jnp.float32), "'mul' on bfloat16"),
        (lambda x: lax.scan(lambda c, v: (c, v + c), 1.0, x[0, :])[1], "'scan' over arrays"),
    ],
)
def test_what_is_unsupported_names_itself(value, named):
    def kernel(x, out):
        out[...] = value(x)

    with pytest.raises(NotImplementedError, match=named):
        compiled(kernel, Shape((4,), np.float32))(normal(4, 4))


def test_an_axis_past_32_bits_is_refused():
    with pytest.raises(NotImplementedError, match="32-bit indices"):
        compiled(lambda x, out: None, Shape((1,), np.uint8)).lower(Shape((2**31,), np.uint8))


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
def test_the_same_bits_from_the_persistent_cache_and_on_one_core(tmp_path):
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    cold, warm = (run_python(DIGEST, "free", **cache).split() for _ in range(2))
    assert (cold[1], warm[1]) == ("0", "1")
    assert cold[0] == warm[0] == run_python(DIGEST, "pinned").split()[0]


def assemblies(example, target):
    """The assembly text of every kernel of a step, compiled but never run."""
    texts = []

    class Assembler(Cpu):
        def compile(self, kernel, results, grid, name):
            def call(*args):
                text = kernel_ir(kernel, results, grid, target, args)
                with jit.optimised(text, target) as (machine, module):
                    texts.append(machine.emit_assembly(module))
                return [jnp.zeros(like.shape, like.dtype) for like in results]

            return call

    call = example.on(Assembler(target, threads=4))
    run = (lambda *arrays: step(call, arrays, example.wrt)) if example.wrt else call
    jax.jit(run).lower(*example.arrays)
    return texts


@every_example
def test_kernels_compile_for_aarch64(example):
    neon = llvm.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 16, 32, True, True)
    texts = assemblies(example, neon)
    assert texts
    assert any(re.search(r"\bv\d+\.(4s|16b)", text) for text in texts)


def test_kernels_compile_for_avx512():
    triple, features = "x86_64-unknown-linux-gnu", "-prefer-256-bit"
    target = llvm.Target(triple, "icelake-server", features, 64, 32, True, True)
    assert re.search(r"vfmadd\w+.*zmm", "".join(assemblies(EXAMPLES["deform_conv"], target)))
    assert re.search(r"vpopcntd.*zmm", "".join(assemblies(EXAMPLES["binary_conv"], target)))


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
