"""`lax`'s windows become jdnn's pools, in whichever layout their maps lie by now."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jdnn.dtypes import FLOATS
from jdnn.ops.avg_pool import sum_pool
from jdnn.ops.max_pool import max_pool
from jdnn.pallas.cpu.tuning import accelerate as tuning
from jdnn.rewrite import report
from jdnn.rewrite.builder import Builder
from jdnn.rewrite.graph import Node, Value, ordered
from jdnn.rewrite.padding import zero_padding
from jdnn.rewrite.report import RefusedError
from jdnn.typing import Result, Shape

_MAX_GRADIENT = "select_and_scatter_add"
_WINDOWS = "reduce_window_max", "reduce_window_min", "reduce_window_sum", _MAX_GRADIENT


class _Window(NamedTuple):
    """`lax`'s window along one axis. The default leaves the axis alone."""

    size: int = 1
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1


def replace_pools(outputs: Sequence[Value]) -> list[Value]:
    builder = Builder()
    searched = {node.inputs[1] for node in ordered(outputs) if node.name == _MAX_GRADIENT}

    def replace(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        function, inputs, windows = _chosen(node, inputs, node.inputs[0] in searched)
        (result,) = node.outputs
        _check(windows, inputs[-1], result)
        like = Result(result.shape, result.dtype)
        return [builder.add("pool", function, inputs, result.aval, windows=windows, like=like)]

    return builder.rebuild(outputs, report.unless_refused(_WINDOWS, replace))


def _chosen(
    node: Node, inputs: Sequence[Value], has_gradient: bool
) -> tuple[Callable[..., Array], Sequence[Value], tuple[_Window, ...]]:
    """What computes the node, and from what."""
    params, ones = node.params, [1] * node.outputs[0].aval.ndim
    padding = [(int(low), int(high)) for low, high in params["padding"]]
    shape = params["window_dimensions"], params["window_strides"]
    windows = tuple(map(_Window, *shape, padding, params.get("window_dilation", ones)))
    if max(params.get("base_dilation", ones), default=1) > 1:
        raise RefusedError("its input is dilated")
    match node.name:
        case "reduce_window_max":
            return _searching_max if has_gradient else _max, inputs, windows
        case "reduce_window_min":
            return _min, inputs, windows
        case "reduce_window_sum" if all(window.dilation == 1 for window in windows):
            return _with_pad_before(inputs[0], windows)
        case "select_and_scatter_add" if params["select_prim"] is lax.ge_p:
            return functools.partial(_max_gradient, original=node), inputs, windows
    raise RefusedError("it is a dilated sum, or the gradient of a minimum")


def _with_pad_before(
    x: Value, windows: tuple[_Window, ...]
) -> tuple[Callable[..., Array], Sequence[Value], tuple[_Window, ...]]:
    """A sum of zeros and a map. With zeros between its pixels, that is a strided sum's gradient."""
    if not (pad := zero_padding(x)) or not windows:
        return _sum, [x], windows
    small, config = pad
    edges = (config[:, :2] + [window.padding for window in windows]).tolist()
    if np.min(edges) < 0:
        return _sum, [x], windows
    if not config[:, 2].any():
        padded = (w._replace(padding=tuple(pair)) for w, pair in zip(windows, edges, strict=True))
        return _sum, [small], tuple(padded)
    forward = []
    for window, (low, high), gap in zip(windows, edges, config[:, 2].tolist(), strict=True):
        if window.stride > 1 or low >= window.size or high >= window.size + gap:
            return _sum, [x], windows
        pair = window.size - 1 - low, max(window.size - 1 - high, 0)
        forward.append(_Window(window.size, gap + 1, pair))
    return _sum_gradient, [small], tuple(forward)


def _pooled_axes(windows: Sequence[_Window]) -> range:
    moving = [k for k, window in enumerate(windows) if window != _Window()]
    return range(moving[0], moving[-1] + 1) if moving else range(0)


def _check(windows: Sequence[_Window], x: Value, result: Value) -> None:
    if x.dtype not in FLOATS:
        raise RefusedError(f"it pools {x.dtype}")
    if not 1 <= len(_pooled_axes(windows)) <= 3:
        raise RefusedError(f"it spans {len(_pooled_axes(windows))} axes")
    if min(min(window.padding) for window in windows) < 0:
        raise RefusedError("its padding is negative")
    if max(x.size, result.size) < tuning.FEWEST_ELEMENTS:
        raise RefusedError("it is tiny")


def _pool(pool: Callable[..., Any], x: Array, windows: Sequence[_Window]) -> Array:
    """The axes after the window's are channels, or if there are none, those after the first."""
    axes = _pooled_axes(windows)
    before, after = x.shape[: axes.start], x.shape[axes.stop :]
    sizes, strides, padding, dilation = zip(*windows[axes.start : axes.stop], strict=True)
    options: dict[str, Any] = {"stride": strides, "padding": padding}
    options |= {"dilation": dilation} if max(dilation) > 1 else {}
    shape: Shape = (math.prod(before), *x.shape[axes.start : axes.stop], math.prod(after))
    if shape[-1] == 1 and before:
        shape = before[0], math.prod(before[1:]), *shape[1:-1]
        options["layout"] = "channels_first"
    return pool(x.reshape(shape), sizes, **options)


def _max(x: Array, *, windows: Sequence[_Window], like: Result) -> Array:
    return _pool(max_pool, x, windows).reshape(like.shape)


def _min(x: Array, **static: Any) -> Array:
    return -_max(-x, **static)


def _sum(x: Array, *, windows: Sequence[_Window], like: Result) -> Array:
    return _pool(sum_pool, x, windows).reshape(like.shape)


def _sum_gradient(cotangent: Array, *, windows: Sequence[_Window], like: Result) -> Array:
    forward = functools.partial(_sum, windows=windows, like=Result(cotangent.shape, like.dtype))
    x = jax.typeof(cotangent).update(shape=like.shape)
    return jax.linear_transpose(forward, x)(cotangent)[0]


def _searching_max(x: Array, **static: Any) -> Array:
    """The very call that the gradient makes, so that XLA makes it once."""
    return jax.vjp(functools.partial(_max, **static), x)[0]


def _max_gradient(
    cotangent: Array, x: Array, *, windows: Sequence[_Window], like: Result, original: Node
) -> Array:
    """Where a window has NaN or nothing but -inf, `lax` picks another pixel than jdnn does."""
    forward = functools.partial(_max, windows=windows, like=Result(cotangent.shape, like.dtype))
    y, pull_back = jax.vjp(forward, x)
    branches = (
        lambda: pull_back(cotangent)[0],
        lambda: original.function(cotangent, x, **original.params)[0],
    )
    return lax.cond((y > -np.inf).all(), *branches)  # XLA's minimum may lose a NaN.
