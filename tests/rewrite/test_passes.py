"""Each pass alone: which nodes it leaves in the graph. `tests/accelerate` checks their values."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jdnn.rewrite import domains
from jdnn.rewrite.convolutions import replace_convolutions
from jdnn.rewrite.fuse import fuse
from jdnn.rewrite.graph import ordered
from jdnn.rewrite.layouts import sink_transposes
from jdnn.rewrite.lowering import PASSES
from jdnn.rewrite.padding import fold_padding
from jdnn.rewrite.pools import replace_pools
from jdnn.rewrite.read import read

X, W = (2, 24, 24, 16), (3, 3, 16, 16)
FUSED = "convolution with an epilogue"


def nodes(function, shapes, *passes):
    likes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    _, outputs = read(jax.make_jaxpr(function)(*likes).jaxpr)
    for each_pass in passes:
        outputs = each_pass(outputs)
    return [node for node in ordered(outputs) if node.name != "reshape"]


def names(*args):
    return collections.Counter(node.name for node in nodes(*args))


def conv(x, w, stride=1, padding="SAME"):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (stride, stride), padding, dimension_numbers=numbers)


def normalised(x, axes=(0, 1, 2)):
    mean = x.mean(axes, keepdims=True)
    return (x - mean) * lax.rsqrt((x * x).mean(axes, keepdims=True) - mean * mean + 1e-5)


def pulled_back(function):
    def gradients(cotangent, *args):
        return jax.vjp(function, *args)[1](cotangent)

    return gradients


def test_reading_inlines_calls_and_builds_nothing_twice():
    def function(x):
        return jax.nn.relu(x.T.T) + jax.jit(jax.nn.relu)(x[None].squeeze(0))

    assert names(function, [X]) == {"max": 1, "add": 1}


def test_work_on_a_broadcast_is_done_before_it():
    negation, broadcast = nodes(lambda v: -jnp.broadcast_to(v, X), [(16,)])
    assert (negation.outputs[0].size, broadcast.name) == (16, "broadcast")


def test_a_pad_and_its_gradient_join_the_convolutions():
    def layer(x, w):
        return conv(jnp.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0))), w, 2, "VALID")

    shapes = (2, 12, 12, 16), X, W
    assert names(pulled_back(layer), shapes, fold_padding) == {"conv_general_dilated": 2, "rev": 1}
    replaced = names(pulled_back(layer), shapes, fold_padding, replace_convolutions)
    assert replaced == {"convolution": 1, "filter gradient": 1}


def test_a_pad_of_ones_stays():
    def layer(x, w):
        return conv(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=1), w)

    assert names(layer, [X, W], fold_padding)["pad"] == 1


def test_a_dense_layer_is_taken_only_for_its_epilogue():
    shapes = (4, 64, 256), (256, 256)
    assert names(jnp.matmul, shapes, *PASSES) == {"dot_general": 1}
    assert names(lambda x, w: jnp.tanh(x @ w), shapes, *PASSES) == {FUSED: 1}


def test_the_gradient_of_dense_weights_transposes_nothing():
    def gradient(cotangent, x, w):
        return pulled_back(jnp.matmul)(cotangent, x, w)[1]

    shapes = (4, 64, 512), (4, 64, 256), (256, 512)
    assert names(gradient, shapes, *PASSES) == {"filter gradient": 1}


def test_channels_first_maps_stay_channels_last_between_convolutions():
    def model(x, w):
        y = jax.nn.relu(normalised(lax.conv(x, w, (1, 1), "SAME"), (0, 2, 3)))
        y = lax.reduce_window(y, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        y = jnp.concatenate([y, y[None].reshape(y.shape)], axis=1)[:, 8:24]
        return lax.conv(y, w, (1, 1), "SAME").mean((2, 3))

    shapes = (2, 16, 24, 24), (16, 16, 3, 3)
    assert names(model, shapes, replace_convolutions)["transpose"] == 4
    assert "transpose" not in names(model, shapes, replace_convolutions, sink_transposes)


@pytest.mark.parametrize("reduce", [(-np.inf, lax.max), (0.0, lax.add)])
def test_a_pool_and_its_gradient_are_two_kernels(reduce):
    def step(cotangent, x):
        window = (1, 3, 3, 1), (1, 2, 2, 1), "SAME"
        y, pull_back = jax.vjp(lambda x: lax.reduce_window(x, *reduce, *window), x)
        return y, pull_back(cotangent)

    assert names(step, [(2, 12, 12, 16), X], replace_pools) == {"pool": 2}


def test_a_residual_block_is_its_convolutions():
    def block(x, w, scale):
        y = jax.nn.silu(conv(x, w) * lax.rsqrt(scale))
        return jax.nn.relu(conv(y, w) * scale + conv(x, w, padding=((2, 0), (2, 0))))

    found = names(block, [X, W, (1, 1, 1, 16)], *PASSES)
    assert found == {FUSED: 2, "convolution": 1, "rsqrt": 1}


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2), (3,)])
def test_a_norm_takes_two_passes_and_its_gradient_two_more(axes):
    def layer(x):
        return jax.nn.relu(normalised(x, axes))

    assert names(layer, [X], fuse)["map-reduce"] == 2
    step = names(lambda g, x: (layer(x), pulled_back(layer)(g, x)), [X, X], fuse)
    assert step["map-reduce"] == 3  # Its result shares a pass with the gradient's sums.


def test_group_norm_is_fused_across_its_reshapes():
    def layer(x, scale):
        return normalised(x.reshape(2, -1, 4, 4), (1, 3)).reshape(X) * scale

    assert names(layer, [X, (1, 1, 1, 16)], fuse)["map-reduce"] == 2


def test_work_on_one_number_is_left():
    def critic(x, w):
        return jnp.tanh(conv(x, w, padding="VALID").sum()) * 2

    assert "map-reduce" not in names(critic, [(1, 8, 8, 512), (8, 8, 512, 1)], *PASSES)


def test_work_on_weights_is_left():
    def update(w, g):
        return w - 0.1 * g * lax.rsqrt((g * g).sum())

    assert "map-reduce" not in names(update, [(3, 3, 64, 64)] * 2, fuse)


def test_a_deep_residual_stream_is_not_computed_again_at_every_level():
    def stream(x, *branches):
        for branch in branches:
            x = x + branch * (x * branch).sum((0, 1, 2), keepdims=True)
        return x

    passes = [node for node in nodes(stream, [X] * 31, fuse) if node.name == "map-reduce"]
    assert max(len(node.inputs) for node in passes) <= 8


def test_domains():
    assert domains.common_shape([(2, 6, 12), (12, 4, 3)]) == (2, 6, 4, 3)
    assert domains.common_shape([(6, 4), (4, 6)]) is None
    groups = domains.spans((12, 4, 3), (1, 4, 1))
    assert domains.shape_in((2, 6, 4, 3), groups) == (1, 1, 4, 1)
    assert domains.shape_in((2, 6, 12), groups) is None
