"""The pooling forms in XLA, as its windows. No gradient scatters, so none needs atomics."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.pool import NOWHERE, PoolAxis, Pooling, lowest
from jdnn.typing import FUSED, Arrays, Index, Kernels, Result, Results
from jdnn.xla.transpose import for_each, solve

# So many overlapping windows are taken in one step. More are taken by axis, or in a loop.
_MOST_AT_ONCE = 9


def _windows(pooling: Pooling) -> list[dict[str, tuple]]:
    """The arguments of each `reduce_window` that the pool takes, for arrays in blocks."""
    last = max((k for k, axis in enumerate(pooling.axes) if axis.overlap > 1), default=0)
    is_single = sum(axis.overlap > 1 for axis in pooling.axes) < 2
    if not is_single and math.prod(axis.overlap for axis in pooling.axes) > _MOST_AT_ONCE:
        return [window for part in pooling.split(last) for window in _windows(part)]
    axes = PoolAxis(1, 1), PoolAxis(1, 1), *pooling.axes, PoolAxis(1, 1)
    names = "window_dimensions", "window_strides", "padding", "window_dilation"
    columns = zip(*((a.taps, a.stride, a.padding, a.dilation) for a in axes), strict=True)
    return [dict(zip(names, columns, strict=True))]


def _positions(like: Array, axis: int) -> Array:
    """0, 1, 2... along a spatial axis, with the rank of an array in blocks."""
    shape = [size if k == 2 + axis else 1 for k, size in enumerate(like.shape)]
    return lax.broadcasted_iota(jnp.int32, shape, 2 + axis)


def _sum(name: str, pooling: Pooling, result: Result, **linear: Array) -> Array:
    def forward(x: Array) -> Array:
        total = x.astype(accumulator_type(x, result))
        for window in _windows(pooling):
            total = lax.reduce_window(total, total.dtype.type(0), lax.add, **window)
        counts = (axis.divisor(_positions(total, k)) for k, axis in enumerate(pooling.axes))
        return total / math.prod(jnp.asarray(count, total.dtype) for count in counts)

    return solve(forward, name, result, **linear)


def _first_maximum(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
    """Of two values with their places. XLA may combine a window's pixels in any order."""
    top = lax.max(a[0], b[0])
    places = (jnp.where((value == top) | (value != value), at, NOWHERE) for value, at in (a, b))
    return top, lax.min(*places)


def _search(pooling: Pooling, wanted: Results, *, x: Array) -> Arrays:
    floor, windows = lowest(x.dtype), _windows(pooling)
    if "argmax" not in wanted:
        for window in windows:
            x = lax.reduce_window(x, floor, lax.max, **window)
        return {"out": x}
    pixels = jnp.arange(math.prod(pooling.sizes), dtype=jnp.uint32).reshape(*pooling.sizes, 1)
    found = x, jnp.broadcast_to(pixels, x.shape)
    for window in windows:
        found = lax.reduce_window(found, (floor, NOWHERE), _first_maximum, **window)
    return {"out": found[0], "argmax": found[1]}


def _pick(pooling: Pooling, result: Result, *, x: Array, argmax: Array) -> Array:
    x, argmax = (lax.collapse(array, 2, -1) for array in (x, argmax.astype(jnp.int32)))
    return jnp.take_along_axis(x, argmax, 2, "fill", 0, wrap_negative_indices=False)


def _spread_along(pooling: Pooling, k: int, cotangent: Array, argmax: Array) -> tuple[Array, Array]:
    """Takes axis k from windows to pixels. `argmax` then counts within what the later axes span.

    The windows that chose a pixel of one row, in the same columns, all chose the same pixel.
    """
    axis, span = pooling.axes[k], math.prod(pooling.sizes[k + 1 :])
    pixel = jnp.arange(axis.size, dtype=jnp.int32)
    count, first = axis.windows_over(pixel)
    shape = *cotangent.shape[: 2 + k], axis.size, *cotangent.shape[3 + k :]
    along = functools.partial(lax.broadcast_in_dim, shape=shape, broadcast_dimensions=[2 + k])

    def add_window(m: Index, state: tuple[Array, Array]) -> tuple[Array, Array]:
        window = first + jnp.asarray(m, jnp.int32)
        value, place = (jnp.take(a, window, 2 + k, mode="clip") for a in (cotangent, argmax))
        place -= along(pixel * span).astype(jnp.uint32)
        is_chosen = (place < span) & along(window < first + count)
        return state[0] + jnp.where(is_chosen, value, 0), jnp.where(is_chosen, place, state[1])

    nothing = jnp.zeros(shape, cotangent.dtype), jnp.full(shape, NOWHERE)
    return lax.fori_loop(0, axis.overlap, add_window, nothing, unroll=_MOST_AT_ONCE)


def _spread(pooling: Pooling, result: Result, *, out: Array, argmax: Array) -> Array:
    state = out.astype(accumulator_type(out)), argmax.astype(np.uint32)
    for k in range(len(pooling.axes)):
        state = _spread_along(pooling, k, *state)
    return state[0]


SUM_KERNELS: Kernels = for_each(_sum, "out", "x")
MAX_KERNELS: Kernels = {FUSED: _search}
PICK_KERNELS: Kernels = {"out": _pick, "x": _spread}
