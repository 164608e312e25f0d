"""The programs that the XLA route of conv_transpose builds."""

import re
from functools import partial

import jax
import pytest

import jdnn
from tests import reference
from tests.support import assert_matches_reference, both_routes, normal, step


def lowered_step(stride, route):
    def loss(x, weight):
        return (jdnn.conv_transpose(x, weight, stride=stride, implementation=route) ** 2).sum()

    return jax.jit(jax.grad(loss, (0, 1))).lower(
        normal(1, 6, 6, 64), normal(2 * stride, 2 * stride, 64, 64)
    )


@both_routes
def test_the_program_does_not_grow_with_the_stride(route):
    small, large = (
        len(re.findall(r"stablehlo\.", lowered_step(s, route).as_text())) for s in (2, 16)
    )
    assert large <= small + 8


def test_the_xla_form_multiplies_no_inserted_zeros():
    text = lowered_step(4, "xla").as_text()
    assert "convolution" not in text
    useful = 3 * 2 * (6 * 6) * (8 * 8) * 64 * 64
    assert lowered_step(4, "xla").cost_analysis()["flops"] < 1.1 * useful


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
