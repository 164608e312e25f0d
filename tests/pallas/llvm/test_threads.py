"""What a GPU's threads add to the backend: run on the host, and read in PTX."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from jdnn.pallas import llvm
from jdnn.pallas.llvm import elementary
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.llvm.cuda import BLOCK_THREADS, kernel_ptx
from tests.pallas.gpu.cuda import kernels_of, lower_for_cuda
from tests.pallas.llvm.harness import HOST, Shape, all_pairs, check, check_rows, on_rows
from tests.support import ON_GPU, normal

THREADS = HOST.as_gpu()
# Whichever runs kernels through XLA here.
DEVICE = llvm.CUDA if ON_GPU else THREADS


def ptx_of(kernel, results, args, grid=(1,)):
    return kernel_ptx("test", kernel, results, grid, llvm.CUDA, args)


def bytes_moved(ptx, verb):
    """The width of each load or store."""
    found = re.findall(rf"{verb}\.global(?:\.nc)?(?:\.v(\d))?\.[a-z](\d+)", ptx)
    return sorted(int(count or 1) * int(bits) // 8 for count, bits in found)


def histogram(bins, terms, total):
    point = pl.program_id(0)
    simd.atomic_add(total, bins[point], terms[point])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint64"])
def test_atomic_adds_keep_every_duplicate(dtype, x64):
    random = np.random.default_rng(0)
    bins, terms = random.integers(0, 3, 100_003, np.int32), random.integers(0, 9, (100_003, 3))
    start, terms = np.arange(9, dtype=dtype).reshape(3, 3), terms.astype(dtype)

    def call(target):
        options = {"grid": (len(bins),), "target": target, "name": "test", "updated": [0]}
        return llvm.compiled_call(histogram, Shape(start.shape, dtype), **options)

    expected = start.copy()
    np.add.at(expected, bins, terms)
    np.testing.assert_array_equal(jax.jit(call(DEVICE))(bins, terms, start), expected)
    lowered = lower_for_cuda(call(llvm.CUDA), bins, terms, start)
    ((_, ptx),) = kernels_of(lowered)
    assert ptx.count("red.relaxed.gpu.global.add") == 3
    # The result is the fourth pointer, and the third operand's buffer.
    assert re.findall(r"ld\.param.*_param_(\d)", ptx).count("3") == 1
    assert "_param_2]" not in ptx
    assert "operand_index = 2" in lowered.as_text()
    assert f"grid_x = {math.ceil(len(bins) / BLOCK_THREADS)}," in lowered.as_text()


def row_sums(x, sums):
    row, member = pl.program_id(0), pl.program_id(1)
    total = simd.warp_sum(x[row, member])

    @pl.when(member == x.shape[1] - 1)
    def store_total():
        sums[row] = total


@pytest.mark.parametrize(
    ("threads", "lanes", "dtype"),
    [(1, (), "float32"), (4, (3,), "float32"), (8, (), "float64"), (32, (2,), "float32")],
)
def test_a_sum_across_a_warp(threads, lanes, dtype, x64):
    x = np.round(9 * normal(37, threads, *lanes)).astype(dtype)
    result, grid = Shape((37, *lanes), dtype), (37, threads)
    call = llvm.compiled_call(row_sums, result, grid=grid, target=DEVICE, name="test")
    np.testing.assert_array_equal(jax.jit(call)(x), x.sum(1))
    distances = re.findall(r"shfl.sync.bfly.* (\d+), 31, -1", ptx_of(row_sums, result, [x], grid))
    words = x[0, 0].nbytes // 4
    assert sorted(map(int, distances)) == sorted([2**k for k in range(5) if 2**k < threads] * words)


def _in_a_branch(x, out):
    pl.when(x[0] > 0)(lambda: out.__setitem__(0, simd.warp_sum(x[0])))


def _summing(x, out):
    out[0] = simd.warp_sum(x[0])


def _with_scratch(x, out):
    pl.run_scoped(
        lambda scratch: out.__setitem__(0, scratch[0]), pl.MemorySpace.ANY((4,), np.float32)
    )


def _in_float64(x, out):
    out[0] = jnp.exp(x[0].astype(np.float64)).astype(np.float32)


def _adding_halves(x, out):
    simd.atomic_add(out, 0, x[1])


@pytest.mark.parametrize("target", [llvm.CUDA, THREADS], ids=["cuda", "host"])
@pytest.mark.parametrize(
    ("kernel", "threads", "dtype", "message"),
    [
        (_in_a_branch, 4, "float32", "inside a loop or a branch"),
        (_summing, 6, "float32", "over 6 grid points"),
        (_summing, 64, "float32", "over 64 grid points"),
        (_with_scratch, 1, "float32", "scratch"),
        (_in_float64, 1, "float32", "'exp' on float64"),
        (_adding_halves, 1, "float16", "atomic add of float16"),
    ],
)
def test_what_a_gpu_cannot_do_is_refused(kernel, threads, dtype, message, target, x64):
    like = Shape((4,), dtype)
    call = llvm.compiled_call(kernel, like, grid=(threads,), target=target, name="test")
    with pytest.raises(NotImplementedError, match=message):
        jax.eval_shape(call, like)


@pytest.mark.parametrize(
    ("dtype", "row", "lanes", "start", "widths"),
    [
        ("float32", 24, 4, lambda k: 4 * k, [16]),
        ("float32", 24, 8, lambda k: 8 * k + 4, [16, 16]),
        ("bfloat16", 24, 8, lambda k: 8 * k, [16]),
        ("uint8", 48, 16, lambda k: 16 * k, [16]),
        ("float32", 24, 4, lambda k: 4 * k + 2, [8, 8]),
        ("float32", 22, 4, lambda k: 4 * k, [8, 8]),  # Odd rows, and the clamp, are 8 bytes out.
        ("float32", 24, 4, lambda k: pl.multiple_of(k, 4), [4] * 4),
        ("float32", 24, 4, lambda k: jnp.minimum(4 * k, 7), [4] * 4),
    ],
)
def test_loads_are_as_wide_as_can_be_proven(dtype, row, lanes, start, widths):
    def kernel(x, numbers, out):
        point = pl.program_id(0)
        out[point] = x[point, pl.ds(start(numbers[point]), lanes)]

    x, numbers = np.arange(6 * row).reshape(6, row).astype(dtype), np.int32([0, 1, 2, 3, 999, -1])
    firsts = [int(start(jnp.int32(k))) for k in numbers]
    firsts = [np.clip(first + row * (first < 0), 0, row - lanes) for first in firsts]
    expected = np.stack([line[first:][:lanes] for line, first in zip(x, firsts, strict=True)])
    check(kernel, [x, numbers], [expected], THREADS, (6,))
    ptx = ptx_of(kernel, Shape(expected.shape, dtype), [x, numbers], (6,))
    assert bytes_moved(ptx, "ld") == sorted([4, *widths])
    assert set(bytes_moved(ptx, "st")) == {16}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_are_exact(dtype, x64):
    info = np.finfo(dtype)
    numbers = [0, -0.0, 1, -1, 0.3, 6, 7.5, 254, -1e9, 3e37, info.max, np.inf, -np.inf, np.nan]
    x, divisor = (side.reshape(-1, 4) for side in all_pairs(numbers, dtype))
    with np.errstate(invalid="ignore"):
        expected = np.fmod(x, divisor)
    check_rows(lambda *pair: [lax.rem(*pair)], [x, divisor], [expected], THREADS)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.int32, jnp.uint8])
def test_every_float32_function_compiles_with_no_call(dtype):
    def functions(x):
        unary = [getattr(lax, name) for name in elementary.FLOAT32 if name != "pow"]
        others = lax.round, jnp.round, lax.sqrt, lax.rsqrt, lax.logistic, lax.floor, lax.ceil
        values = [f(x) for f in (*unary, *others)] + [x**x, x % 7, jnp.maximum(x, 1)]
        return [sum(values).astype(dtype)]

    x = Shape((5, 2), np.float32)
    assert "call" not in ptx_of(on_rows(functions, 1), [Shape(x.shape, dtype)], [x], (5,))


def test_a_grid_past_two_to_the_32():
    """Too large to run. Its number and its addresses must not pass through 32 bits."""

    def copy(x, out):
        at = pl.program_id(0), pl.program_id(1)
        out[at] = x[at]

    like = Shape((70_001, 70_001), np.uint8)
    call = llvm.compiled_call(copy, like, grid=like.shape, target=llvm.CUDA, name="test")
    lowered = lower_for_cuda(call, like)
    ((_, ptx),) = kernels_of(lowered)
    assert f"grid_x = {math.ceil(like.size / BLOCK_THREADS)}," in lowered.as_text()
    assert re.search(rf"setp\.gt\.u64.* {like.size - 1};", ptx)
    assert not re.search(r"(mul|mad)\.lo\.[su]32.*70001", ptx)
    huge = llvm.compiled_call(copy, like, grid=(2**30, 2**8), target=llvm.CUDA, name="test")
    with pytest.raises(NotImplementedError, match="fewer than 2³¹ blocks"):
        jax.eval_shape(huge, like)
