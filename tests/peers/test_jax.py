"""JAX's own functions, and the layers of Flax and Equinox."""

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import linen

import jdnn
from tests.peers.page import Each, Section, assert_one_neighbour, assert_row, ramp, resizes
from tests.support import normal

section = Section("JAX", {"jax": jax, "lax": jax.lax})
paddings = pytest.mark.parametrize("padding", ["SAME", "VALID"])


def flax_layer(w, b, strides, padding):
    layer = linen.ConvTranspose(len(b), w.shape[:2], strides, padding)
    return layer.bind({"params": {"kernel": w, "bias": b}})


def equinox_layer(inputs, outputs, **options):
    return eqx.nn.ConvTranspose2d(inputs, outputs, (3, 4), **options, key=jax.random.key(0))


@section.recipes("jax.image.resize")
@resizes
def test_resize_recipes(row, before, size, scale):
    row.check(x=normal(2, *before, 3), n=2, c=3, size=size, method=Each("linear", "cubic"))


def test_linear_resize_drops_taps_outside():
    x = np.float32([0, 0, 0, 9, 0, 0, 0, 0, 9]).reshape(1, 9, 1)
    row, given = section.row("linear"), {"x": x, "n": 1, "c": 1, "size": [3], "method": "linear"}
    for side in (row.ours, row.theirs):
        assert_row(side(**given), [1.125, 2, 2.25])


@section.recipes("lax.conv_transpose")
@paddings
def test_lax_recipes(row, padding):
    row.check(x=normal(2, 5, 6, 4), w=normal(3, 4, 4, 4), s=Each((2, 3), (4, 1)), padding=padding)


@section.recipes("Flax")
@paddings
@pytest.mark.parametrize("outputs", [4, 3])
def test_flax_recipe(row, outputs, padding):
    w, b = normal(3, 4, 4, outputs), normal(outputs)
    layer = flax_layer(w, b, (2, 3), padding)
    row.check(x=normal(2, 5, 6, 4), layer=layer, w=w, b=b, s=(2, 3), padding=padding)


@section.recipes("Equinox")
@pytest.mark.parametrize("outputs", [4, 3])
def test_equinox_recipe(row, outputs):
    options = {"stride": (2, 3), "padding": 1, "output_padding": 1, "dilation": (2, 1)}
    layer = equinox_layer(4, outputs, **options)
    row.check(x=normal(2, 4, 5, 6), layer=layer, w=layer.weight, b=layer.bias, options=options)


@section.pins("as many inputs as outputs")
def test_a_square_kernel_passed_as_it_is():
    x, w, layer = normal(2, 4, 4, 4), normal(3, 4, 4, 4), equinox_layer(4, 4, use_bias=False)
    flax = flax_layer(w, np.zeros(4, np.float32), (1, 1), "VALID")(x), jdnn.conv_transpose(x, w)
    equinox = jax.vmap(layer)(x), jdnn.conv_transpose(x, layer.weight, layout="channels_first")
    for theirs, ours in (flax, equinox):
        assert ours.shape == theirs.shape
        assert np.linalg.norm(ours - theirs) > np.linalg.norm(theirs)


@section.pins("14 to 41")
def test_nearest_ties():
    assert_one_neighbour(section.row('"nearest"'), x=ramp(14), n=1, c=1, size=(1, 41))
