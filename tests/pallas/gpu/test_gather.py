"""The GPU's gather and `deform_conv`, at each way to share channels out among threads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn import post_ops
from jdnn.pallas.gpu.channels import Split
from jdnn.pallas.gpu.device import Gpu
from tests import reference
from tests.support import GPU, GUARDED_GPU, assert_close, assert_matches_reference, normal


@pytest.mark.parametrize(
    ("blocks", "depth", "dtype", "height", "width"),
    [
        (1, 256, "float32", 1, 4),
        (1, 256, "bfloat16", 1, 8),
        (1, 12, "float16", 1, 4),
        (1, 3, "float32", 1, 3),
        (1, 19, "float32", 1, 1),
        (64, 1, "float32", 4, 1),
        (6, 4, "bfloat16", 2, 4),
    ],
)
def test_a_thread_takes_up_to_16_bytes(blocks, depth, dtype, height, width):
    split = Split.for_loads(Gpu(), blocks, depth, jnp.dtype(dtype))
    assert split == Split(blocks, depth, height, width)


@pytest.mark.parametrize(
    ("channels", "layout", "dtype"),
    [
        (64, "channels_last", jnp.float32),
        (88, "channels_last", jnp.bfloat16),
        (12, "channels_first", jnp.float16),
    ],
)
def test_channels_and_layouts(channels, layout, dtype):
    def call(x, grid):
        if layout == "channels_last":
            return jdnn.grid_sample(x, grid, implementation=GUARDED_GPU)
        y = jdnn.grid_sample(
            jnp.moveaxis(x, -1, 1), grid, layout=layout, implementation=GUARDED_GPU
        )
        return jnp.moveaxis(y, 1, -1)

    arrays = [normal(2, 3, 4, channels, dtype=dtype), 0.7 * normal(2, 5, 3, 2)]
    assert_matches_reference(call, reference.grid_sample, arrays, (0, 1), dtype)


def test_every_point_scatters_to_one_pixel():
    def total(x):
        return jdnn.grid_sample(x, jnp.zeros((1, 300, 300, 2)), implementation=GPU).sum()

    expected = np.zeros((1, 3, 3, 5))
    expected[0, 1, 1] = 300 * 300
    np.testing.assert_array_equal(jax.grad(total)(jnp.ones((1, 3, 3, 5))), expected)


def test_deform_conv_in_slabs_with_a_tail_and_post_ops():
    """A prime number of points leaves a shorter last slab."""
    x, offset, weight = normal(2, 23, 8), 2 * normal(2, 23, 6), normal(3, 4, 6)
    gain = normal(2, 23, 1)

    def call(x, offset, weight):
        x, offset = (jnp.moveaxis(array, -1, 1) for array in (x, offset))
        steps = [post_ops.binary("mul", np.moveaxis(gain, -1, 1))]
        options = {"padding": 1, "layout": "channels_first", "implementation": GUARDED_GPU}
        y = jdnn.deform_conv(x, offset, weight.T, post_ops=steps, **options)
        return jnp.moveaxis(y, 1, -1)

    def expected(x, offset, weight):
        return reference.deform_conv(x, offset, weight, padding=1) * gain

    assert_close(call(x, offset, weight), expected(x, offset, weight))
    assert_matches_reference(call, expected, [x, offset, weight], (0, 1, 2))


@pytest.mark.large
def test_a_map_of_more_than_2_to_the_31_elements():
    corner = np.arange(2 * 2 * 128, dtype=np.uint8).reshape(2, 2, 128)
    x = np.zeros((1, 4200, 4200, 128), np.uint8)
    x[0, -2:, -2:] = corner
    y = jdnn.grid_sample(x, np.ones((1, 1, 1, 2), "f"), align_corners=True, implementation=GPU)
    np.testing.assert_array_equal(y[0, 0, 0], corner[1, 1])
