"""JAX's own functions, and the layers of Flax and Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.nn.initializers import ones

import jdnn
from tests.peers.page import Each, Section, assert_one_neighbour, assert_row, ramp, resizes
from tests.support import assert_close, normal

section = Section("JAX", {"jax": jax, "lax": jax.lax, "nn": linen})
names = section.run_code()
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


def check_flax(row, kind, kernel, **options):
    """In Linen and in NNX. The weights are square, so that a missing swap would fit."""
    x = normal(2, *(8, 7, 5)[: len(kernel)], 4)
    layer = getattr(nnx, kind)(4, 4, kernel, **options, bias_init=ones, rngs=nnx.Rngs(0))
    w, b = layer.kernel[...], None if layer.bias is None else layer.bias[...]
    parameters = {"kernel": w} | ({} if b is None else {"bias": b})
    bound = getattr(linen, kind)(4, kernel, **options).bind({"params": parameters})
    row.check(assert_alike, x=x, layer=Each(layer, bound), w=w, b=b)


def check_equinox(row, kind, kernel, dtype=np.float32, **options):
    layer = kind(len(kernel), 4, 4, kernel, dtype=dtype, **options, key=jax.random.key(0))
    row.check(assert_alike, x=normal(2, 4, *(8, 7, 5)[: len(kernel)], dtype=dtype), layer=layer)


def assert_alike(ours, theirs):
    """A peer rounds a half type twice, so its error follows the largest value, not each one."""
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    ours, theirs, epsilon = np.float64(ours), np.float64(theirs), float(jnp.finfo(ours.dtype).eps)
    assert np.abs(ours - theirs).max() <= max(2 * epsilon, 2e-6) * np.abs(theirs).max()


STRIDED = {"strides": (2, 3), "kernel_dilation": (3, 1)}


@section.recipes("Flax `Conv`")
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        *(
            ((2, 4), STRIDED | {"padding": padding, "feature_group_count": 2})
            for padding in ("SAME", "SAME_LOWER", "CIRCULAR", "REFLECT", ((1, 2), (0, 1)))
        ),
        ((4,), {"padding": "CAUSAL", "strides": 2, "kernel_dilation": 2}),
        ((20,), {"padding": "REFLECT", "strides": None, "kernel_dilation": None}),
        ((2, 3, 2), {"padding": "CIRCULAR", "dtype": jnp.bfloat16}),
        ((3,), {"mask": np.tril(np.ones((3, 4, 4), np.float32)), "use_bias": False}),
    ],
)
def test_flax_conv_recipe(row, kernel, options):
    check_flax(row, "Conv", kernel, **options)


@section.recipes("Flax `ConvTranspose`")
@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        *(((3, 2), STRIDED | {"padding": p}) for p in ("SAME", "VALID", "CIRCULAR", ((1, 2), 1))),
        ((20,), {"padding": "CIRCULAR", "dtype": jnp.bfloat16}),
    ],
)
def test_flax_conv_transpose_recipe(row, kernel, options, transpose_kernel):
    check_flax(row, "ConvTranspose", kernel, transpose_kernel=transpose_kernel, **options)


def test_flaxs_circular_is_taken_by_name_where_it_has_one_meaning():
    x, w, b = normal(2, 5, 6, 4), normal(4, 3, 4, 3), normal(3)
    ours = jdnn.conv_transpose(
        x, np.flip(w, (0, 1)).swapaxes(2, 3), b, stride=(2, 1), padding="CIRCULAR"
    )
    assert_close(ours, flax_layer(w, b, (2, 1), "CIRCULAR")(x))


GROUPED = {"stride": (2, 3), "dilation": (3, 1), "groups": 2}


@section.recipes("Equinox `Conv`")
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((2, 4), GROUPED | {"padding": "SAME"}),
        ((2, 4), GROUPED | {"padding": "SAME", "padding_mode": "REFLECT"}),
        ((2, 4), GROUPED | {"padding": "SAME_LOWER", "padding_mode": "CIRCULAR"}),
        ((2, 4), GROUPED | {"padding": ((1, 2), (0, 1)), "padding_mode": "REPLICATE"}),
        ((3,), {"padding": 1, "padding_mode": "REFLECT", "dtype": jnp.bfloat16, "use_bias": False}),
    ],
)
def test_equinox_conv_recipe(row, kernel, options):
    check_equinox(row, eqx.nn.Conv, kernel, **options)


@section.recipes("Equinox `ConvTranspose`")
@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((3, 4), GROUPED | {"padding": 1, "output_padding": 1}),
        ((3, 2), GROUPED | {"padding": "VALID"}),
        ((3, 2), GROUPED | {"padding": "SAME_LOWER"}),
        ((3, 2), GROUPED | {"padding": "SAME", "padding_mode": "CIRCULAR"}),
        ((4,), {"padding": "SAME_LOWER", "padding_mode": "CIRCULAR", "dtype": jnp.bfloat16}),
    ],
)
def test_equinox_conv_transpose_recipe(row, kernel, options):
    check_equinox(row, eqx.nn.ConvTranspose, kernel, **options)


@section.pins("pads its input")
def test_flax_pads_the_input_of_a_transposed_convolution():
    x, w, b = normal(2, 5, 6, 4), normal(4, 4, 4, 3), normal(3)
    ours = jdnn.conv_transpose(x, np.flip(w, (0, 1)).swapaxes(2, 3), b, stride=2, padding=4 - 1 - 1)
    assert_close(ours, flax_layer(w, b, (2, 2), 1)(x))


def deformable_layers():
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


@section.recipes("_pool(x, k")
@pytest.mark.parametrize("padding", ["SAME", "VALID", ((2, 0), (1, 3))])
def test_flax_pooling_recipes(row, padding):
    x, options = -1 - abs(normal(2, 7, 8, 3)), Each({}, {"count_include_pad": False})
    with jax.numpy_dtype_promotion("standard"):  # Flax divides by an integer.
        row.check(x=x, k=(3, 4), s=Each(None, (2, 3)), padding=padding, options=options)


@section.recipes("an Equinox `MaxPool`")
@pytest.mark.parametrize("use_ceil", [False, True])
def test_equinox_pooling_recipe(row, use_ceil):
    layer = eqx.nn.MaxPool2d(3, 2, ((1, 1), (0, 1)), use_ceil=use_ceil)
    row.check(x=-1 - abs(normal(2, 3, 8, 9)), layer=layer)


@section.pins("a stride of 1")
def test_the_default_stride_of_pools():
    x = normal(1, 4, 4, 1)
    assert linen.max_pool(x, (2, 2)).shape == (1, 3, 3, 1)
    assert eqx.nn.MaxPool2d(2)(x[..., 0]).shape == (1, 3, 3)
    assert jdnn.max_pool(x, 2).shape == (1, 2, 2, 1)
