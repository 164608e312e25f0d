"""The builder's bounds and simplifications, and the quick trace, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jdnn.pallas.cpu.device import Cpu, Varying
from jdnn.pallas.llvm import ir
from jdnn.pallas.llvm.call import kernel_ir
from jdnn.pallas.loops import each, fold
from tests.pallas.llvm.harness import HOST, Shape, compiled
from tests.support import GuardedCpu, cpu_only, normal

pytestmark = cpu_only


def _unsigned(function):
    return lambda a, b: function(a % 256, b % 256)


def _quotient(a, b):
    return np.trunc(a / b).astype(int)


def _named(method, name):
    return lambda builder, a, b: method(builder, name, a, b)


Builder = ir.Instructions
# How to write each, and what it gives for bytes that are held as signed numbers.
OPERATIONS = {
    "add": (Builder.add, np.add),
    "sub": (Builder.sub, np.subtract),
    "mul": (Builder.mul, np.multiply),
    "and": (Builder.and_, np.bitwise_and),
    "or": (Builder.or_, np.bitwise_or),
    "xor": (Builder.xor, np.bitwise_xor),
    "shl": (Builder.shl, np.left_shift),
    "ashr": (Builder.ashr, np.right_shift),
    "lshr": (Builder.lshr, _unsigned(np.right_shift)),
    "sdiv": (_named(Builder.divide, "sdiv"), _quotient),
    "srem": (_named(Builder.divide, "srem"), np.fmod),
    "udiv": (_named(Builder.divide, "udiv"), _unsigned(np.floor_divide)),
    "urem": (_named(Builder.divide, "urem"), _unsigned(np.mod)),
    "smin": (_named(Builder.extremum, "smin"), np.minimum),
    "smax": (_named(Builder.extremum, "smax"), np.maximum),
    "umin": (_named(Builder.extremum, "umin"), _unsigned(np.minimum)),
    "umax": (_named(Builder.extremum, "umax"), _unsigned(np.maximum)),
    "eq": (_named(Builder.icmp_signed, "=="), np.equal),
    "ne": (_named(Builder.icmp_unsigned, "!="), np.not_equal),
    "slt": (_named(Builder.icmp_signed, "<"), np.less),
    "sge": (_named(Builder.icmp_signed, ">="), np.greater_equal),
    "ule": (_named(Builder.icmp_unsigned, "<="), _unsigned(np.less_equal)),
    "ugt": (_named(Builder.icmp_unsigned, ">"), _unsigned(np.greater)),
    "zext": (lambda builder, a, _: builder.zext(a, ir.I32), lambda a, _: a % 256),
    "sext": (lambda builder, a, _: builder.sext(a, ir.I32), lambda a, _: a),
    "trunc": (lambda builder, a, _: builder.trunc(a, ir.integer(4)), lambda a, _: a),
}
EDGES = [-128, -127, -65, -9, -2, -1, 0, 1, 2, 3, 7, 8, 15, 64, 126, 127]


@pytest.mark.parametrize("name", OPERATIONS)
def test_bounds_hold_for_every_pair_of_bytes_within_bounds(name):
    (write, compute), rng = OPERATIONS[name], np.random.default_rng(0)
    for _ in range(500):
        builder = Builder(ir.Module())
        a, b = builder.parameter(ir.I8), builder.parameter(ir.I8)
        for operand in (a, b):
            edges = range(8) if operand is b and "sh" in name else EDGES
            operand.low, operand.high = sorted(rng.choice(edges, 2).tolist())
            operand.high = operand.low if rng.random() < 0.3 else operand.high
        x, y = (g.ravel() for g in np.mgrid[a.low : a.high + 1, b.low : b.high + 1])
        if name[1:] in ("div", "rem"):
            x, y = (g[(y != 0) & ((x != -128) | (y != -1))] for g in (x, y))
        result, exact = write(builder, a, b), compute(x, y).astype(int)
        wrapped = result.type.wrap(exact)
        assert ((result.low <= wrapped) & (wrapped <= result.high)).all()
        if result in (a, b):
            np.testing.assert_array_equal(wrapped, x if result is a else y)
        builder.define("f", result)
        text = str(builder.module)
        assert "nsw" not in text or (exact == wrapped).all()
        assert "nuw" not in text or (compute(x % 256, y % 256) == wrapped % 256).all()


def test_a_loop_has_no_idle_clamp_and_reads_a_fixed_argument_once():
    def kernel(x, scale, out):
        @each(8)
        def scale_one(k):
            out[2 * k + 1] = x[k] * scale[0] + scale[0]

    args = Shape((8,), np.float32), Shape((1,), np.float32)
    text = kernel_ir(kernel, Shape((16,), np.float32), (1,), HOST, args)
    before, inside = text.split("phi", 1)
    assert "min" not in text
    assert (before.count("load"), inside.count("load")) == (1, 1)


@pytest.mark.parametrize("count", [0, 2, 7, np.int32(0), np.int32(-3), np.int32(7)])
def test_the_quick_trace_agrees_with_jax(count):
    """Its loops nest with JAX's branches and transformations, and promote Python's numbers."""

    def compute(x, count):
        def step(k, carry):
            total, mixed = carry
            slope = jax.grad(lambda t: jax.nn.relu(t) * t)(x[k])
            inner = lambda: fold(k, lambda j, t: t + (k - 9) // (j + 1), mixed)  # noqa: E731
            return total + slope / 4, lax.cond(k % 2 == 0, inner, lambda: (3 - mixed) ^ k << 2)

        total, mixed = fold(count, step, (0, jnp.int32(1)), unroll=3)
        return jnp.float32(total) + mixed.astype(jnp.float32)

    def kernel(x, given, out):
        out[0] = compute(x, count if isinstance(count, int) else given[0])

    x = np.float32([1, -2, 3, 4, -5, 6, 7])
    with jax.numpy_dtype_promotion("standard"):
        got = compiled(kernel, Shape((1,), np.float32))(x, np.int32([count]))
        assert got[0] == compute(jnp.asarray(x), count)


def test_a_loop_that_changes_its_carrys_type_is_refused():
    def kernel(x, out):
        out[0] = fold(3, lambda k, total: x[k], jnp.int32(0))

    with pytest.raises(TypeError, match="keep its carry's types"):
        compiled(kernel, Shape((1,), np.float32))(normal(3))


@pytest.mark.parametrize("length", [1, 5])
def test_an_index_is_clamped_to_a_varying_length(length):
    def pick(ids, x, rows, out):
        out[ids[0]] = x[1, rows[ids[0]]]

    x, rows = normal(2, length, 3), np.int32([0, -1, 4, 9, -9])
    launch = pick, Shape((5, 3), np.float32), (5,), [Varying(x, 1), rows]
    expected = x[1, [0, -1, min(4, length - 1), -1, 0]]
    np.testing.assert_array_equal(Cpu(HOST, 2).run(*launch), expected)
    with pytest.raises(Exception, match="not `clamped`"):
        GuardedCpu(HOST, 2).run(*launch).block_until_ready()


def test_a_varying_axis_is_not_loaded_whole():
    def copy(ids, x, out):
        out[...] = x[...]

    with pytest.raises(NotImplementedError, match="length varies"):
        Cpu(HOST, 2).run(copy, Shape((4,), np.float32), (1,), [Varying(normal(4), 0)])
