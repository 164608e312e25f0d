"""The programs that the XLA route of conv_transpose builds."""

import re
from functools import partial

import jax
import pytest

import jdnn
from tests import reference
from tests.support import assert_matches_reference, both_routes, normal, step


def lowered_step(stride, route, taps=None):
    def loss(x, weight):
        return (jdnn.conv_transpose(x, weight, stride=stride, implementation=route) ** 2).sum()

    return jax.jit(jax.grad(loss, (0, 1))).lower(
        normal(1, 6, 6, 64), normal(*[taps or 2 * stride] * 2, 64, 64)
    )


@both_routes
def test_the_program_does_not_grow_with_the_stride(route):
    small, large = (
        len(re.findall(r"stablehlo\.", lowered_step(s, route).as_text())) for s in (2, 16)
    )
    assert large <= small + 8


def test_the_xla_form_multiplies_no_inserted_zeros():
    """With one slab of taps, since XLA counts a loop's body once."""
    lowered, useful = lowered_step(4, "xla", taps=4), 3 * 2 * (6 * 6) * (4 * 4) * 64 * 64
    assert "convolution" not in lowered.as_text()
    assert useful <= lowered.cost_analysis()["flops"] < 1.1 * useful


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(
    ("x", "weight", "stride", "dtype"),
    [
        ((1, 32, 32, 32, 32), (3, 3, 3, 32, 32), 1, "float32"),
        ((1, 16, 16, 16, 64), (3, 3, 3, 32, 64), 2, "float32"),
        ((1, 16, 16, 21), (64, 64, 21, 21), 32, "float32"),
        ((8, 32, 32, 256), (4, 4, 128, 256), 2, "bfloat16"),
    ],
)
def test_temporary_memory_is_within_four_times_the_data(x, weight, stride, dtype):
    call = partial(jdnn.conv_transpose, stride=stride, padding="SAME", implementation="xla")
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in (x, weight)]

    def backward(cotangent, *arrays):
        return jax.vjp(call, *arrays)[1](cotangent)

    for function, given in (call, arrays), (backward, [jax.eval_shape(call, *arrays), *arrays]):
        memory = jax.jit(function).lower(*given).compile().memory_analysis()
        data = memory.argument_size_in_bytes + memory.output_size_in_bytes
        assert memory.temp_size_in_bytes <= 4 * data


@pytest.mark.parametrize("inputs", [1, 2])
def test_the_xla_form_sums_over_fewer_than_seven_axes(inputs):
    """With more, jaxlib 0.10.2 crashed in the gradient of this depthwise case."""
    options = {"stride": (4, 4, 2), "dilation": (3, 2, 2), "groups": 5, "output_padding": (2, 3, 1)}
    options["padding"] = (3, 2), (1, 1), (0, 1)
    arrays = [normal(2, 4, 2, 4, 5 * inputs), normal(2, 3, 4, 1, 5 * inputs), normal(5)]
    call = partial(jdnn.conv_transpose, implementation="xla", **options)
    text = jax.jit(lambda *arrays: step(call, arrays, range(3))).lower(*arrays).as_text()
    sums = " ".join(re.findall(r"stablehlo\.(?:reduce|dot_general).*", text))
    assert 0 < max(shape.count("x") for shape in re.findall(r"tensor<([\dx]*)f32>", sums)) < 7
    assert_matches_reference(call, partial(reference.conv_transpose, **options), arrays, range(3))
