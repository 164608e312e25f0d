"""Every schedule reads the margins in place, and the gradient of x takes them back at its edges."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn import post_ops
from jdnn.geometry.convolution import Convolution
from jdnn.geometry.polyphase import Axis
from jdnn.pallas.cpu.conv.margins import _Cut
from tests import reference
from tests.pallas.cpu.conv.support import check_epilogue, exact_step, forcing, in_layout
from tests.support import assert_close, cpu_only, normal

pytestmark = cpu_only

LAST, FIRST = "channels_last", "channels_first"


def exact_padded_step(x, weight, cotangent, *, padding, padding_mode, **options):
    """Gathers a padded copy, and scatters its gradient back."""
    pixels = np.arange(x[0, ..., 0].size).reshape(1, *x.shape[1:-1], 1)
    pixels = reference.convolution.pad(pixels, padding, padding_mode)[0, ..., 0]
    flat = x.reshape(len(x), -1, x.shape[-1])
    y, d_padded, d_weight = exact_step(jdnn.conv, flat[:, pixels], weight, cotangent, **options)
    dx = np.zeros(flat.shape)
    with np.errstate(invalid="ignore"):
        np.add.at(dx, (slice(None), pixels), d_padded)
    return y, dx.reshape(x.shape), d_weight


# By schedule, layout and mode: the shapes of x and the weights, and the options.
CASES = {
    ("winograd", LAST, "reflect"): ((1, 37, 42, 16), (3, 3, 16, 16), {"padding": 1}),
    ("direct", LAST, "reflect"): ((2, 9, 23, 3), (7, 7, 3, 19), {"padding": 3, "stride": 2}),
    ("depthwise", FIRST, "circular"): ((2, 5, 40, 19), (3, 3, 1, 19), {"padding": 1, "groups": 19}),
    ("overlap_add", LAST, "replicate"): ((1, 6, 9, 35), (3, 4, 35, 2), {"padding": 2}),
    ("direct", "nCw4c", "circular"): ((2, 90, 10), (3, 5, 6), {"padding": [(4, 7)], "groups": 2}),
}
FURTHER = {
    ("direct", LAST, "circular"): ((1, 60, 64), (1, 64, 64), {"padding": [(2, 3)], "stride": 3}),
    ("winograd", "nChw8c", "circular"): ((2, 9, 8, 20), (4, 4, 20, 9), {"padding": 1, "stride": 2}),
    ("direct", FIRST, "replicate"): ((1, 50, 2, 53, 3), (3, 2, 3, 3, 4), {"padding": (1, 0, 2)}),
    ("depthwise", LAST, "reflect"): ((1, 2, 1, 3, 8), (2, 3, 5, 2, 4), {"padding": 4, "groups": 4}),
}


@pytest.mark.parametrize(
    ("schedule", "layout", "mode"),
    [*CASES, *(pytest.param(*key, marks=pytest.mark.exhaustive) for key in FURTHER)],
)
@pytest.mark.slow
def test_each_schedule_and_layout(schedule, layout, mode):
    """With finite data, and then with a NaN in a corner of each array in turn."""
    x, weight, options = (CASES | FURTHER)[schedule, layout, mode]
    options = options | {"padding_mode": mode}
    call = partial(in_layout(jdnn.conv, layout), implementation=forcing(schedule), **options)
    x, weight = normal(*x), normal(*weight)
    finite = [x, weight, normal(*jax.eval_shape(call, x, weight).shape, seed=1)]

    @jax.jit
    def step(x, weight, cotangent):
        y, pull_back = jax.vjp(call, x, weight)
        return y, *pull_back(cotangent)

    for spoiled in (None, 0, 1, 2):
        arrays = [array.copy() for array in finite]
        if spoiled is not None:
            arrays[spoiled].flat[0] = np.nan
        for got, expected in zip(step(*arrays), exact_padded_step(*arrays, **options), strict=True):
            assert_close(got, expected)


def terms(axis, mode, sources):
    """For each target pixel of a transposed convolution, its pairs of a source pixel and a tap."""
    far, found = 40, [set() for _ in range(axis.output)]
    homes = reference.convolution.pad(np.arange(axis.output)[None, :, None], far, mode, -1).ravel()
    for (j, source), k in itertools.product(enumerate(sources), range(axis.taps)):
        if (home := homes[far + j * axis.stride + k * axis.dilation - axis.low]) >= 0:
            found[home].add((source, k))
    return found


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_the_middle_that_is_cut_out_changes_no_edge(mode):
    sizes = itertools.product((4, 9, 14), (1, 2, 5), (1, 2, 4), (1, 3), (0, 1, 4), (-2, 0, 1, 5))
    for steps, taps, stride, dilation, low, high in sizes:
        size = (steps - 1) * stride + (taps - 1) * dilation + 1 - low - high
        axis = Axis(steps, size, taps, stride, dilation, low)
        cut = _Cut.along(Convolution((axis,), True, 1, 1, 1, "kgio"), 0)
        (left,), edge = cut.conv.axes, cut.edge
        if left != axis:
            ends = terms(
                left, mode, np.delete(range(steps), range(cut.kept, cut.kept + steps - left.input))
            )
            middle = terms(axis, "zeros", range(steps))[edge:-edge]
            assert ends[:edge] + middle + ends[-edge:] == terms(axis, mode, range(steps)), axis


@pytest.mark.slow
def test_the_epilogue_of_a_plain_convolution():
    arrays = normal(3, 5, 4, 8), normal(3, 3, 8, 10)
    check_epilogue(forcing("direct"), *arrays, LAST, padding=1, padding_mode="reflect")


@pytest.mark.parametrize("size", [3, 30], ids=["whole", "edges"])
@pytest.mark.slow
def test_the_epilogue_of_a_transposed_one_follows_the_folding(size):
    x, weight, bias = normal(2, size, 4), normal(4, 3, 4), normal(3)
    options = {"stride": 2, "padding": 1, "padding_mode": "circular"}
    y = reference.conv_transpose(x, weight, bias, **options)
    old, scale = normal(*y.shape), normal(3, seed=1)
    steps = [post_ops.sum(old), post_ops.eltwise("relu"), post_ops.binary("mul", scale)]
    got = jdnn.conv_transpose(x, weight, bias, post_ops=steps, dtype=jnp.float16, **options)
    assert_close(got, np.maximum(y + old, 0) * scale)


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [(LAST, "float32"), pytest.param(FIRST, "bfloat16", marks=pytest.mark.exhaustive)],
)
@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_no_pass_makes_a_padded_copy(layout, dtype):
    shapes = (
        [(1, 256, 256, 8), (3, 3, 8, 8)] if layout == LAST else [(1, 8, 256, 256), (8, 8, 3, 3)]
    )
    x, weight = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)

    @jax.jit
    def step(x, weight, cotangent):
        y, pull_back = jax.vjp(partial(jdnn.conv, padding="REFLECT", layout=layout), x, weight)
        return y, *pull_back(cotangent)

    memory = step.lower(x, weight, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < x.size * x.dtype.itemsize / 2
