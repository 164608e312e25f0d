"""PyTorch's own objects as arguments."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torchvision.transforms import InterpolationMode

import jdnn
from tests.support import normal


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_layers_parameters(dtype):
    layer = torch.nn.Conv2d(2, 3, 1, dtype=getattr(torch, dtype))
    x = torch.tensor(normal(1, 4, 5, 2), dtype=layer.weight.dtype).permute(0, 3, 1, 2)

    def call(x, weight, bias):
        steps = [jdnn.post_ops.prelu(bias)]
        return jdnn.conv(x, weight, bias, post_ops=steps, layout="channels_first")

    tensors = x, layer.weight, layer.bias
    arrays = [jnp.array(tensor.tolist(), dtype) for tensor in tensors]
    np.testing.assert_array_equal(call(*tensors), call(*arrays), strict=True)


def test_a_list_of_boxes_that_want_gradients():
    x, corners = normal(1, 4, 5, 2), np.float32([[0, 1, 3, 2.5]])
    y = jdnn.roi_align(x, [torch.tensor(corners, requires_grad=True)], 2)
    np.testing.assert_array_equal(y, jdnn.roi_align(x, [corners], 2))


def test_an_interpolation_mode():
    x = normal(1, 4, 5, 2)
    y = jdnn.resize_image(x, 3, method=InterpolationMode.BILINEAR)
    np.testing.assert_array_equal(y, jdnn.resize_image(x, 3, method="linear"))
