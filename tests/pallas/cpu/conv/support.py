"""Holds one schedule's result and both gradients to float64 sums over the taps."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jdnn
from jdnn import post_ops
from tests import reference
from tests.support import HOST, GuardedCpu, assert_close, normal


def _pairs(large, small, kernel, stride=1, padding=0, dilation=1):
    """For each tap, the pixels that it joins in a convolution's input and in its output."""
    rank = len(kernel)
    stride, low, dilation = (
        np.broadcast_to(option, rank) for option in (stride, padding, dilation)
    )
    for tap in itertools.product(*map(range, kernel)):
        reads = [
            np.arange(small[k]) * stride[k] + tap[k] * dilation[k] - low[k] for k in range(rank)
        ]
        kept = [
            np.flatnonzero((at >= 0) & (at < size)) for at, size in zip(reads, large, strict=True)
        ]
        yield tap, np.ix_(*map(np.take, reads, kept)), np.ix_(*kept)


def exact_step(operator, x, weight, cotangent, *, groups=1, **steps):
    """The result and both gradients. Padding is in no sum, so it spreads no NaN."""
    is_plain = operator is jdnn.conv
    large, small = (
        np.float64(maps).reshape(*maps.shape[:-1], groups, -1)
        for maps in ((x, cotangent) if is_plain else (cotangent, x))
    )
    filters = np.float64(weight).reshape(*weight.shape[:-1], groups, -1)
    to_large, to_small, to_filters = map(np.zeros_like, (large, small, filters))
    with np.errstate(invalid="ignore"):
        for tap, a, b in _pairs(large.shape[1:-2], small.shape[1:-2], weight.shape[:-2], **steps):
            to_small[:, *b] += np.einsum("...gi,igo->...go", large[:, *a], filters[tap])
            to_large[:, *a] += np.einsum("...go,igo->...gi", small[:, *b], filters[tap])
            rows = (maps.reshape(-1, *maps.shape[-2:]) for maps in (large[:, *a], small[:, *b]))
            to_filters[tap] = np.einsum("pgi,pgo->igo", *rows)
    y, dx = (to_small, to_large) if is_plain else (to_large, to_small)
    return y.reshape(cotangent.shape), dx.reshape(x.shape), to_filters.reshape(weight.shape)


def in_layout(operator, layout):
    """A channels-last function that calls the operator in a layout, or on a blocked x."""

    def call(x, weight, *bias, **options):
        if layout == "channels_last":
            return operator(x, weight, *bias, **options)
        weight = jnp.moveaxis(weight, (-1, -2), (0, 1))
        if layout != "channels_first":
            y = operator(jdnn.to_blocked(x, layout), weight, *bias, **options)
            return jdnn.from_blocked(y)
        y = operator(jnp.moveaxis(x, -1, 1), weight, *bias, layout=layout, **options)
        return jnp.moveaxis(y, 1, -1)

    return call


def forcing(schedule, cpu=None):
    cpu = cpu or GuardedCpu(HOST, threads=3)
    return type(cpu)(cpu.target, cpu.threads, forced=(schedule,))


def check_step(cpu, operator, x, weight, *, layout="channels_last", hostile=True, **options):
    """With finite data, and then with NaN and infinity in each array in turn."""
    call = functools.partial(in_layout(operator, layout), implementation=cpu, **options)
    like = jax.eval_shape(call, x, weight)
    bias, cotangent = normal(like.shape[-1], dtype=x.dtype), normal(*like.shape, dtype=x.dtype)

    @jax.jit
    def step(x, weight, cotangent):
        y, pull_back = jax.vjp(lambda x, weight: call(x, weight, bias), x, weight)
        return y, *pull_back(cotangent)

    trials = [[x, weight, cotangent] for _ in range(1 + 3 * hostile)]
    for k, arrays in enumerate(trials[1:]):
        arrays[k] = arrays[k].copy()
        arrays[k].flat[[0, -1]] = np.nan, np.inf
    for arrays in trials:
        y, *gradients = exact_step(operator, *arrays, **options)
        expected = y + np.float64(bias), *gradients
        y, *gradients = exact_step(operator, *map(np.abs, arrays), **options)
        terms = y + np.abs(np.float64(bias)), *gradients
        for got, wanted, size in zip(step(*arrays), expected, terms, strict=True):
            assert_close(got, wanted, terms=size)


def check_epilogue(cpu, x, weight, layout, **options):
    """Operands for each element, channel, pixel and image, and then a conversion."""
    y = reference.conv(x, weight, **options)
    images, *sizes, channels = y.shape
    shapes = y.shape, (1, 1, 1, channels), (1, *sizes, 1), (images, 1, 1, 1)
    whole, by_channel, by_pixel, by_image = operands = [normal(*shape) for shape in shapes]
    expected = np.maximum((y + whole) * by_channel + by_pixel, 0) * by_image
    if layout != "channels_last":
        operands = [np.moveaxis(operand, -1, 1) for operand in operands]
    a, b, c, d = operands
    add, mul = (functools.partial(post_ops.binary, name) for name in ("add", "mul"))
    steps = [add(a), mul(b), add(c), post_ops.eltwise("relu"), mul(d)]
    options |= {"post_ops": steps, "dtype": jnp.float16, "implementation": cpu}
    assert_close(in_layout(jdnn.conv, layout)(x, weight, **options), expected)
