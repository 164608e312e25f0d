"""JAX's own functions, and the layers of Flax and Equinox."""

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import linen, nnx

import jdnn
from tests.peers.page import Each, Section, assert_one_neighbour, assert_row, ramp, resizes
from tests.support import assert_close, normal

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


@section.recipes("Flax `Conv`")
@pytest.mark.parametrize("padding", ["SAME", ((1, 2), (0, 1))])
def test_flax_conv_recipe(row, padding):
    w, b, x = normal(3, 4, 2, 6), normal(6), normal(2, 8, 7, 4)
    options = {"kernel_dilation": (2, 1), "feature_group_count": 2, "padding": padding}
    bound = linen.Conv(6, (3, 4), (2, 3), **options).bind({"params": {"kernel": w, "bias": b}})
    row.check(x=x, layer=bound, w=w, b=b)
    layer = nnx.Conv(4, 6, (3, 4), (2, 3), **options, rngs=nnx.Rngs(0))
    row.check(x=x, layer=layer, w=layer.kernel[...], b=layer.bias[...])


@section.recipes("Equinox `Conv2d`")
@pytest.mark.parametrize("padding", ["SAME", ((1, 2), (0, 1))])
def test_equinox_conv_recipe(row, padding):
    options = {"stride": (2, 3), "padding": padding, "dilation": (2, 1), "groups": 2}
    layer = eqx.nn.Conv2d(4, 6, (3, 4), **options, key=jax.random.key(0))
    row.check(x=normal(2, 4, 8, 7), layer=layer, w=layer.weight, b=layer.bias, options=options)


@section.pins("pads its input")
def test_flax_pads_the_input_of_a_transposed_convolution():
    x, w, b = normal(2, 5, 6, 4), normal(4, 4, 4, 3), normal(3)
    ours = section.row("Flax `ConvTranspose`").ours(x=x, w=w, b=b, s=2, padding=4 - 1 - 1)
    assert_close(ours, flax_layer(w, b, (2, 2), 1)(x))


def deformable_layers():
    names = section.run_code()
    flax = names["FlaxDeformConv"](4, 3, rngs=nnx.Rngs(0))
    return flax, names["EquinoxDeformConv"](4, 3, key=jax.random.key(0))


def test_the_deformable_layers_start_as_plain_ones():
    (flax, equinox), x = deformable_layers(), normal(2, 4, 5, 4)
    assert_close(flax(x), flax.conv(x))
    assert_close(jax.vmap(equinox)(x), jax.vmap(equinox.conv)(x))


@pytest.mark.exhaustive
def test_the_flax_layer_learns():
    (layer, _), x = deformable_layers(), normal(2, 5, 6, 4)
    ours, plain = (
        nnx.jit(nnx.grad(loss))(layer)
        for loss in (lambda m: (m(x) ** 2).sum(), lambda m: (m.conv(x) ** 2).sum())
    )
    assert_close(ours.conv.kernel[...], plain.conv.kernel[...])
    assert ours.to_offset[...].any()


@pytest.mark.exhaustive
def test_the_equinox_layer_learns():
    (_, layer), x = deformable_layers(), normal(2, 4, 5, 6)
    gradient = eqx.filter_jit(eqx.filter_grad(lambda m: (jax.vmap(m)(x) ** 2).sum()))
    ours = gradient(layer)
    assert_close(ours.conv.weight, gradient(layer.conv).weight)
    assert ours.to_offset.any()


@section.recipes("Flax `ConvTranspose`")
@paddings
@pytest.mark.parametrize("outputs", [4, 3])
def test_flax_recipe(row, outputs, padding):
    w, b = normal(3, 4, 4, outputs), normal(outputs)
    layer = flax_layer(w, b, (2, 3), padding)
    row.check(x=normal(2, 5, 6, 4), layer=layer, w=w, b=b, s=(2, 3), padding=padding)


@section.recipes("Equinox `ConvTranspose2d`")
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
