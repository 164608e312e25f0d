"""The subset of Pallas that the backend compiles, against the interpreter."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from jdnn.pallas import llvm
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.llvm.call import kernel_ir
from tests.guarded import guarded_call
from tests.pallas.llvm.harness import (
    CAPS,
    Shape,
    all_pairs,
    check,
    check_rows,
    compiled,
    every_target,
)
from tests.support import HOST, cpu_only, normal

pytestmark = cpu_only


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


@pytest.mark.parametrize("cap", CAPS)
def test_float_arithmetic_and_saturating_casts(cap):
    def function(a, b):
        tests = [a < b, a <= b, a > b, a >= b, a == b, a != b, a.astype(bool), jnp.isfinite(a)]
        casts = [a.astype(kind) for kind in (jnp.int32, jnp.uint32, jnp.int16, jnp.int8, jnp.uint8)]
        values = [a + b, a - b, a * b, a / b, -a, abs(a), jnp.floor(a), jnp.where(a < b, a, b)]
        values += [
            lax.rem(a, b),
            jnp.round(a),
            lax.round(a),
            jnp.ceil(a),
            jnp.sign(a),
            jnp.sqrt(a),
            a**3,
        ]
        extremes = [jnp.maximum(a, b), jnp.minimum(a, b)]
        return [*values, *extremes, *casts, *(test.astype(jnp.int32) for test in tests)]

    values = [0, -1.5, 2.25, 2.5, 300, 3e9, -1e30, np.inf, -np.inf, np.nan]
    assert_elementwise(function, *all_pairs(values, np.float32), target=llvm.host_target(cap))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int8])
def test_integer_arithmetic_never_traps(dtype):
    def function(a, b):
        names = "add sub mul div rem max min bitwise_and bitwise_or bitwise_xor shift_left"
        binary = [getattr(lax, name)(a, b) for name in [*names.split(), "shift_right_logical"]]
        binary += [lax.shift_right_arithmetic(a, b), lax.select_n((a & 1) + (b & 1), a, b, a ^ b)]
        others = [
            ~a,
            -a,
            abs(a),
            lax.sign(a),
            lax.population_count(a),
            a.astype(jnp.float32),
            a.astype(jnp.int16),
        ]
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


TRAPPING = dataclasses.replace(HOST, traps=True)
# Each reads a row of 8 at the first of 5 indices, or at all of them. The last index that fits.
ACCESSES = {
    "scalar": (lambda row, at, mark: row[mark(at[0])][None], 7),
    "slice": (lambda row, at, mark: row[pl.ds(mark(at[0]), 3)], 5),
    "view": (lambda row, at, mark: row.reshape(2, 4).at[mark(at[0])][...], 1),
    "vector": (lambda row, at, mark: row[mark(at[...])], 7),
    "runs": (lambda row, at, mark: simd.gather_runs(row, mark(at[...]), 2)[1], 6),
}


@pytest.mark.parametrize(("access", "last"), ACCESSES.values(), ids=ACCESSES)
def test_a_target_that_traps_reports_an_index_that_is_not_meant_to_be_clamped(access, last):
    def reading(mark):
        def kernel(row, at, out):
            simd.prefetch(row, at[0] + 99)
            out[0] = access(row, at, mark)[0]

        return kernel

    row, results = normal(8), [Shape((1,), np.float32)]
    plain, marked = (
        guarded_call(reading(mark), results, (1,), TRAPPING, [row, np.zeros(5, np.int32)])
        for mark in (lambda index: index, simd.clamped)
    )
    at_last, *outside = (np.int32([index, 0, 0, 0, 0]) for index in (last, last + 1, -1))
    assert plain(row, at_last) == marked(row, at_last) == marked(row, outside[0])
    for at in outside:
        with pytest.raises(IndexError, match=r"not `clamped`(.|\n)*test_lowering.py"):
            plain(row, at)
    interpreted = pl.pallas_call(reading(simd.clamped), results, grid=(1,), interpret=True)
    assert interpreted(row, outside[0])[0] == marked(row, outside[0])[0]
    texts = (
        kernel_ir(reading(mark), results, (1,), HOST, [row, at_last])
        for mark in (lambda index: index, simd.clamped)
    )
    assert len(set(texts)) == 1


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (lambda x: jnp.sin(x[0, :]), "'sin'"),
        (lambda x: jnp.cumsum(x[0, :]), "'cumsum'"),
        (lambda x: x[:, 0], "not contiguous"),
        (lambda x: x.reshape(16)[pl.ds(0, 4, 2)], "strided"),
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


@every_target
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_vectors_of_awkward_lengths_cross_loops_and_stay_in_their_refs(dtype, target):
    lengths = 1, 2, 3, 7, 15, 21, 47, 150

    def kernel(*refs):
        steps, *xs = refs[: 1 + len(lengths)]
        for x, out in zip(xs, refs[1 + len(lengths) :], strict=True):
            doubled = lax.fori_loop(0, steps[0], lambda _, v: v + v, x[...] + 1)
            out[...] = lax.cond(
                steps[0] > 1, lambda v: v + v.sum(dtype=dtype), lambda v: v, doubled
            )

    xs = [np.arange(length, dtype=dtype) for length in lengths]
    doubled = [4 * (x + 1) for x in xs]
    check(kernel, [np.int32([2]), *xs], [v + v.sum(dtype=dtype) for v in doubled], target)


def test_views_of_refs():
    def kernel(x, at, flat, row, block):
        flat[...] = x.reshape(-1)[pl.ds(at[0], 5)]
        row.at[0][...] = x.at[at[1]].at[pl.ds(1, 2)][at[0], 1:]
        block[...] = x[at[1], 1:, :]

    x = normal(2, 3, 4)
    expected = [x.ravel()[10:15], x[1, 2:, 1:], x[1, 1:]]
    check(kernel, [x, np.int32([10, 7])], expected, HOST)


@every_target
def test_float_remainders_are_exact(target):
    """Each row has quotients of one size, up to far past 2²⁴, and just beside whole numbers."""
    rng = np.random.default_rng(0)
    divisors = rng.standard_normal((40, 16)).astype(np.float32)
    quotients = np.round(rng.uniform(-1, 1, divisors.shape) * 2.0 ** np.arange(40)[:, None])
    x = (quotients * divisors).astype(np.float32)
    check_rows(lambda a, b: [lax.rem(a, b)], [x, divisors], [np.fmod(x, divisors)], target)
