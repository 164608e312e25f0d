"""`resample(method="area")` against PyTorch's `interpolate`."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

import jdnn
from tests.support import assert_close, normal


@pytest.mark.parametrize(
    ("shape", "size", "scale"),
    [((2, 3, 37), None, 0.3), ((1, 3, 45, 9), (14, 20), None), ((1, 2, 8, 5, 13), (4, 5, 1), None)],
)
def test_values_and_gradients(shape, size, scale):
    x = torch.tensor(normal(*shape), requires_grad=True)
    expected = functional.interpolate(x, size, scale, mode="area")
    cotangent = normal(*expected.shape)
    expected.backward(torch.tensor(cotangent))
    area = partial(jdnn.resample, size=size, scale=scale, method="area", layout="channels_first")
    y, pull_back = jax.vjp(area, np.asarray(x.detach()))
    assert_close(y, expected.detach())
    assert_close(*pull_back(cotangent), x.grad)
