"""Padding that repeats pixels, and the names that other libraries give their padding."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jdnn
from jdnn.geometry.margins import pad, repeated_pixel
from jdnn.primitive.form import Accelerator
from tests import reference
from tests.shards import MODES, check_sharded
from tests.support import (
    assert_close,
    assert_exact_in_bfloat16,
    assert_matches_reference,
    both_routes,
    cpu_only,
    normal,
)

REPEATING = "reflect", "replicate", "circular"
every_route = pytest.mark.parametrize(
    "route", [None, "xla", Accelerator()], ids=["default", "xla", "accelerator"]
)
SIGNAL, TAPS = np.float32([1, 2, 3, 4]).reshape(1, 4, 1), np.float32([1, 10, 100]).reshape(3, 1, 1)


@every_route
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"padding": "CIRCULAR"}, [214, 321, 432, 143]),
        ({"padding": 1, "padding_mode": "circular"}, [214, 321, 432, 143]),
        ({"padding": "REFLECT"}, [212, 321, 432, 343]),
        ({"padding": "same", "padding_mode": "REFLECT"}, [212, 321, 432, 343]),
        ({"padding": 1, "padding_mode": "replicate"}, [211, 321, 432, 443]),
        ({"padding": "CAUSAL"}, [100, 210, 321, 432]),
        ({"padding": "causal", "stride": None, "dilation": None}, [100, 210, 321, 432]),
        ({"padding": "SAME_LOWER", "stride": 2}, [210, 432]),
    ],
    ids=str,
)
def test_known_values(options, expected, route):
    assert jdnn.conv(SIGNAL, TAPS, implementation=route, **options).ravel().tolist() == expected


@pytest.mark.parametrize("mode", REPEATING)
@pytest.mark.parametrize("size", [1, 2, 5])
def test_margins_wider_than_the_map_are_numpys(size, mode):
    ramp = np.arange(size).reshape(1, size, 1)
    expected = reference.convolution.pad(ramp, [(11, 12)], mode).ravel()
    np.testing.assert_array_equal(repeated_pixel(mode, jnp.arange(-11, size + 12), size), expected)
    np.testing.assert_array_equal(pad(ramp[None], mode, [(11, 12)]).ravel(), expected)


def test_the_longest_axis_is_reflected():
    size = 2**31 - 6
    pixels = repeated_pixel("reflect", jnp.int32([-2, size - 1, size + 1]), size)
    assert pixels.tolist() == [2, size - 1, size - 3]


@every_route
@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((2, 70, 5), (4, 5, 3), {"stride": 3, "padding": [(5, 2)], "padding_mode": "reflect"}),
        pytest.param(
            *((2, 6, 7, 6), (2, 3, 1, 6)),
            {"dilation": (1, 2), "groups": 6, "padding": (1, 2), "padding_mode": "replicate"},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            *((1, 2, 3, 5, 4), (3, 1, 2, 2, 6)),
            {"groups": 2, "padding": [(3, 4), 0, (0, 1)], "padding_mode": "circular"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["1-D", "depthwise", "3-D"],
)
def test_values_and_gradients(x, weight, options, route):
    arrays = [normal(*x), normal(*weight), normal(weight[-1])]
    call = partial(jdnn.conv, implementation=route, **options)
    assert_matches_reference(call, partial(reference.conv, **options), arrays, range(3))


@every_route
def test_a_circular_transpose_and_its_gradients(route):
    arrays = [normal(2, 30, 4), normal(5, 3, 4), normal(3)]
    options = {"stride": 2, "padding": [(2, 1)], "padding_mode": "circular"}
    call = partial(jdnn.conv_transpose, implementation=route, **options)
    assert_matches_reference(call, partial(reference.conv_transpose, **options), arrays, range(3))


@every_route
@pytest.mark.slow
def test_bfloat16_edges_are_rounded_once(route):
    arrays = [np.round(8 * normal(*shape)) for shape in [(2, 40, 19), (3, 19, 19)]]
    options = {"padding": 1, "padding_mode": "reflect"}
    call = partial(jdnn.conv, implementation=route, **options)
    assert_exact_in_bfloat16(call, partial(reference.conv, **options), arrays)


REFLECTED = partial(jdnn.conv, padding=1, padding_mode="reflect")


@both_routes
@pytest.mark.slow
def test_second_derivatives_under_vmap(route):
    def by_hand(x, weight):
        padded = jnp.pad(x, [(0, 0), (1, 1), (0, 0)], "reflect")
        return lax.conv_general_dilated(
            padded, weight, [1], "VALID", None, None, ("NWC", "WIO", "NWC")
        )

    def curvature(conv, *arrays):
        gradient = jax.grad(lambda *arrays: jnp.sin(conv(*arrays)).sum(), (0, 1))
        return jax.jvp(gradient, arrays, tuple(map(jnp.cos, arrays)))[1]

    arrays = normal(2, 1, 24, 3), normal(3, 3, 2)
    ours, theirs = (
        jax.jit(jax.vmap(partial(curvature, conv), (0, None)))(*arrays)
        for conv in (partial(REFLECTED, implementation=route), by_hand)
    )
    jax.tree.map(assert_close, ours, theirs)


@cpu_only
@pytest.mark.parametrize(
    "mode", [MODES[0], *(pytest.param(m, marks=pytest.mark.exhaustive) for m in MODES[1:])]
)
@pytest.mark.slow
def test_a_sharded_batch(mode):
    check_sharded(REFLECTED, [normal(4, 24, 3), normal(3, 3, 2)], [P("data"), P()], (0, 1), mode)


@pytest.mark.parametrize("mode", REPEATING)
@pytest.mark.slow
def test_export_with_a_symbolic_batch(mode):
    arrays, options = [normal(3, 6, 2), normal(3, 2, 4)], {"padding": 2, "padding_mode": mode}
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 6, 2"), np.float32)
    export = jax.export.export(jax.jit(partial(jdnn.conv, implementation="xla", **options)))
    loaded = jax.export.deserialize(export(like, arrays[1]).serialize(vjp_order=1))
    assert_matches_reference(loaded.call, partial(reference.conv, **options), arrays, (0, 1))


@pytest.mark.parametrize("mode", REPEATING)
@both_routes
def test_binary_conv_repeats_signs(mode, route):
    x, weight = normal(2, 4, 5, 11), normal(3, 2, 11, 3)
    options = {"padding": [(2, 1), (0, 6)], "padding_mode": mode}
    bits = reference.convolution.pack(x > 0), reference.convolution.pack(weight > 0, -2)
    y = jdnn.binary_conv(*bits, channels=11, implementation=route, **options)
    np.testing.assert_array_equal(y, reference.conv(np.sign(x), np.sign(weight), **options))


def deform_conv(x, weight, **options):
    return jdnn.deform_conv(x, np.zeros((1, 4, len(weight)), np.float32), weight, **options)


def binary_conv(x, weight, **options):
    return jdnn.binary_conv(np.uint8(x), np.uint8(weight), channels=8, **options)


@pytest.mark.parametrize(
    ("function", "named", "plain"),
    [
        (deform_conv, {"padding": "CAUSAL"}, {"padding": [(1, 0)]}),
        (deform_conv, {"padding": "SAME_LOWER"}, {"padding": [(1, 0)]}),
        (binary_conv, {"padding": "REFLECT"}, {"padding": [(0, 1)], "padding_mode": "reflect"}),
        (jdnn.conv_transpose, {"padding": "SAME_LOWER"}, {"padding": [(1, 0)]}),
    ],
)
def test_names_and_none_in_the_other_operators(function, named, plain):
    call = partial(function, SIGNAL, TAPS[:2], implementation="xla")
    np.testing.assert_array_equal(call(stride=None, dilation=None, **named), call(**plain))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (jdnn.conv, {"padding_mode": "wrap"}, "padding_mode is 'wrap', but must be one of"),
        (jdnn.conv, {"padding": "REFLECT", "padding_mode": "circular"}, "means 'reflect'"),
        (jdnn.conv_transpose, {"padding_mode": "reflect"}, r"one of \['zeros', 'circular'\]"),
        (jdnn.conv_transpose, {"padding": "CAUSAL"}, "padding is 'CAUSAL', but must be one of"),
        (jdnn.conv_transpose, {"padding": "CIRCULAR", "stride": 2}, "two meanings in Flax"),
        (deform_conv, {"padding": "REFLECT"}, "padding is 'REFLECT', but must be one of"),
        (binary_conv, {"padding": "CIRCULAR", "pad_value": 1}, "pad_value is 1, but circular"),
    ],
)
def test_what_has_no_one_meaning_is_refused(function, options, message):
    with pytest.raises(ValueError, match=message):
        function(SIGNAL, TAPS, **options)


def test_causal_padding_needs_one_axis():
    with pytest.raises(ValueError, match="needs one spatial axis, but x has 2"):
        jdnn.conv(SIGNAL[None], TAPS[None], padding="CAUSAL")
