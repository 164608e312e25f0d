"""PyTorch's pools: sizes, values, indices and gradients on seeded random windows."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import jdnn
from benchmarks.peers import to_numpy, torch_runner
from tests.pool_support import awkward
from tests.random_calls import Chooser
from tests.support import assert_close, both_routes, normal, step

seeds = pytest.mark.parametrize("seed", range(6))
FIRST = {"layout": "channels_first"}


def random_window(seed):
    """PyTorch pads by at most half a window."""
    choose, rank = Chooser(seed), 1 + seed % 3
    window = choose.between(1, 4, rank)
    options = {"stride": choose.between(1, 3, rank), "ceil_mode": seed % 2 == 0}
    options["padding"] = tuple(choose.between(0, k // 2) for k in window)
    return (2, choose(1, 3, 9), *choose.between(7, (60, 20, 9)[rank - 1], rank)), window, options


def assert_same_step(ours, theirs, x):
    y, cotangent, (gradient,) = step(ours, [x], [0])
    expected = torch_runner(theirs, [x], gradients=[0], cotangent=np.asarray(cotangent))()
    assert_close(y, to_numpy(expected[0]))
    assert_close(gradient, to_numpy(expected[1]))


@both_routes
@seeds
def test_max_pool_on_ties_and_infinities(seed, route):
    shape, window, options = random_window(seed)
    options["dilation"] = 1 + seed // 4
    x = np.nan_to_num(awkward(*shape), nan=-1, posinf=np.inf, neginf=-np.inf)
    x[0, 0].flat[5] = np.nan
    ours = partial(jdnn.max_pool, window=window, **options, **FIRST, implementation=route)
    theirs = partial(getattr(F, f"max_pool{len(window)}d"), kernel_size=window, **options)
    found = ours(x, return_indices=True), theirs(torch.from_numpy(x), return_indices=True)
    for got, expected in zip(*found, strict=True):
        np.testing.assert_array_equal(got, to_numpy(expected))
    assert_same_step(ours, theirs, x)


@both_routes
@seeds
def test_avg_pool(seed, route):
    shape, window, options = random_window(seed)
    options["count_include_pad"] = seed < 3
    ours = partial(jdnn.avg_pool, window=window, **options, **FIRST, implementation=route)
    theirs = partial(getattr(F, f"avg_pool{len(window)}d"), kernel_size=window, **options)
    assert_same_step(ours, theirs, normal(*shape))


def test_sizes_and_refusals_in_ceil_mode():
    """They include last windows that would start in the padding, and windows wider than the map."""
    for size, window, stride in itertools.product(range(1, 6), range(1, 7), range(1, 5)):
        for padding in range(window // 2 + 1):
            x, options = normal(1, 1, size), {"stride": stride, "padding": padding}
            ours = partial(jdnn.avg_pool, x, window, **options, ceil_mode=True, **FIRST)
            try:
                expected = F.avg_pool1d(torch.from_numpy(x), window, **options, ceil_mode=True)
            except RuntimeError:
                with pytest.raises(ValueError, match="window spans"):
                    ours()
            else:
                assert jax.eval_shape(ours).shape == expected.shape
