"""Holds a program to the XLA route, as closely as docs/rules.md says that they agree."""

import jax
import numpy as np

from jdnn.primitive.form import Accelerator
from tests.examples import FILTERS
from tests.random_calls import Data
from tests.stress.programs import Program
from tests.stress.variations import CallWithPostOps
from tests.support import GUARDED_GPU, TOLERANCE

EXACT = "binarize", "binary_conv", "nms"
CONVOLUTIONS = "conv", "conv_transpose"


def assert_same(got, expected, tolerance):
    """Sums in another order can turn an infinity into NaN, but never either into a number."""
    is_rounded = got.dtype == np.uint8 != expected.dtype
    got, expected = (np.asarray(array).astype(np.float64) for array in (got, expected))
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(got), finite)
    error = tolerance * max(np.abs(expected[finite]).max(initial=0), 1)
    if is_rounded:
        expected, error = expected.clip(0, 255), error + 0.5
    np.testing.assert_allclose(got[finite], expected[finite], rtol=0, atol=error)


def tolerance_of(program, *results):
    """That of the coarsest type that the numbers pass through."""
    if program.call.name in EXACT or results[0].dtype == np.uint8:
        return 0
    dtypes = [array.dtype for array in results]
    if program.call.name == "deform_conv" and program.route is GUARDED_GPU:
        dtypes.append(program.dtype)  # That of its samples.
    return max(TOLERANCE[dtype.name] for dtype in dtypes)


def taps_that_meet_nan(x, weight, *, stride, dilation, padding, output_padding, **_):
    """Which of conv_transpose's weights meet an x that is not finite: at an output that is kept,
    and at one that padding cuts off."""
    spoiled, low, high = ~np.isfinite(x.astype(np.float64)).all(0), *np.transpose(padding)
    pixels, kernel = np.moveaxis(np.indices(x.shape[1:-1]), 0, -1), weight.shape[:-2]
    last = np.subtract(x.shape[1:-1], 1) * stride + np.subtract(kernel, 1) * dilation
    kept, cut = np.zeros((2, *weight.shape), bool)
    for tap in np.ndindex(kernel):
        at = pixels * stride + np.multiply(tap, dilation)
        inside = ((at >= low) & (at <= last - high + output_padding)).all(-1)
        kept[tap], cut[tap] = spoiled[inside].any(0), spoiled[~inside].any(0)
    return kept, cut


def check_program(seed, draws, route=None):
    program = Program.of(seed, route)
    call, dtype = program.call, program.dtype
    compiled, plain = jax.jit(program.results), jax.jit(program.on_xla().results)
    with jax.enable_x64(dtype == np.float64):
        for draw in range(draws):
            data = Data([seed, draw], dtype, hostile=draw > 0)
            drawn = call.draw(data)
            arrays = list(map(program.place, drawn, call.kinds))
            if draw == 0:
                shape = jax.eval_shape(program.forward, *arrays).shape
            cotangent = data.finite(*shape)
            got, expected = compiled(arrays, cotangent), plain(arrays, cotangent)
            if call.name in CONVOLUTIONS and isinstance(call, CallWithPostOps) and call.wrt:
                # Post-ops can put a NaN in the cotangent, which XLA spreads through padding.
                expected[2] = np.where(np.isfinite(expected[2]), expected[2], got[2])
            elif call.name == "conv_transpose" and call.wrt:
                # By docs/rules.md, on the XLA route a NaN in x also reaches the weight gradient
                # of taps that padding cuts off. The kernel's is there as if x were finite.
                kept, cut = (
                    program.place(taps, FILTERS)
                    for taps in taps_that_meet_nan(*drawn[:2], **call.options)
                )
                assert np.isnan(np.asarray(expected[2])[cut]).all(), f"draw {draw}"
                finite = np.where(np.isfinite(arrays[0]), arrays[0], dtype.type(0))
                unharmed = plain([finite, *arrays[1:]], cotangent)[2]
                expected[2] = np.where(cut & ~kept, unharmed, expected[2])
            is_lax_conv = call.name in CONVOLUTIONS and program.route == Accelerator()
            if is_lax_conv and not all(np.isfinite(array).all() for array in arrays):
                # By the same rules, it may spread a NaN further, though never drop one.
                pairs = zip(got, expected, strict=True)
                expected = [np.where(np.isfinite(ours), theirs, ours) for ours, theirs in pairs]
            for k, pair in enumerate(zip(got, expected, strict=True)):
                try:
                    assert_same(*pair, tolerance_of(program, expected[0], expected[k]))
                except AssertionError as error:
                    what = f"draw {draw}, result {k}: {program}"
                    raise AssertionError(what) from error
