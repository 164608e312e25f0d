"""Keeps a channels-first program's maps channels-last, from one convolution to the next.

The transpose after a convolution sinks through whatever does not care about the order of the axes,
until it cancels the one before the next convolution.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jdnn.geometry.formula import OPERATIONS
from jdnn.rewrite.builder import Builder, source
from jdnn.rewrite.graph import Node, Value, rearranged
from jdnn.typing import Shape

_SINKS = {
    *OPERATIONS,
    *"sum concatenate split pad slice rev select_and_scatter_add".split(),
    *(f"reduce_window_{kind}" for kind in ("sum", "max", "min")),
}
# Their parameters that have an entry for each axis, and those that name axes.
_PER_AXIS = """padding_config start_indices limit_indices strides padding window_dimensions
window_strides base_dilation window_dilation""".split()
_NAMING = "axes", "dimensions", "dimension", "axis"


def sink_transposes(outputs: Sequence[Value]) -> list[Value]:
    builder = Builder()
    in_kernels_order: set[Value] = set()

    def sinking(value: Value) -> Node | None:
        transpose = value.made_by("transpose")
        return transpose if transpose and source(transpose.inputs[0]) in in_kernels_order else None

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if "planar" in node.params:
            results = _reading_planes(builder, node, inputs)
            in_kernels_order.update(results if node.name == "convolution" else ())
            return results
        largest = max((x.size for x in inputs), default=0) if node.name in _SINKS else 0
        transposes = [sinking(x) for x in inputs if node.name == "reshape" or x.size == largest]
        if not (transpose := next(filter(None, transposes), None)):
            return None
        if node.name == "reshape":
            return _reshaped(builder, transpose, node.outputs[0])
        permutation = transpose.params["permutation"]
        back = np.argsort(permutation).tolist()
        if node.name == "select_and_scatter_add" and not _keeps_ties(node, permutation):
            return None
        avals = [rearranged(value.aval, back) for value in node.outputs]
        moved = [builder.transpose(x, back) for x in inputs]
        results = builder.copy(node, moved, avals, **_permuted(node, permutation, back))
        in_kernels_order.update(map(source, results))
        return [builder.transpose(y, permutation) for y in results]

    return builder.rebuild(outputs, rule)


def _keeps_ties(gradient: Node, permutation: Sequence[int]) -> bool:
    """A window's first maximum takes the gradient, so the window's axes must stay in order."""
    sizes = gradient.params["window_dimensions"]
    places = [place for place, size in zip(permutation, sizes, strict=True) if size > 1]
    return places == sorted(places)


def _permuted(node: Node, permutation: Sequence[int], back: Sequence[int]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for key, value in node.params.items():
        if key in _PER_AXIS and value is not None:
            changes[key] = tuple(value[k] for k in back)
        elif key in _NAMING:
            is_one = np.ndim(value) == 0
            changes[key] = permutation[value] if is_one else tuple(permutation[k] for k in value)
    return changes


def _reshaped(builder: Builder, transpose: Node, result: Value) -> list[Value] | None:
    """A reshape of a transpose as a transpose of a reshape, if no new axis lies in pieces."""
    x = transpose.inputs[0]
    runs: list[tuple[int, int]] = []
    for k in transpose.params["permutation"]:  # Each run is its size, and its stride in x.
        size, stride = x.shape[k], math.prod(x.shape[k + 1 :])
        if size > 1:
            continues = runs and runs[-1][1] == size * stride
            runs.append((size * runs.pop()[0] if continues else size, stride))
    strides = _strides(runs, result.shape)
    if strides is None:
        return None
    order = sorted(range(len(strides)), key=lambda k: -strides[k])
    y = builder.reshape(x, rearranged(result.aval, order))
    return [builder.transpose(y, np.argsort(order).tolist())]


def _strides(runs: list[tuple[int, int]], shape: Shape) -> list[float] | None:
    """Cuts the runs into the axes of `shape`. An axis of size 1 goes first."""
    strides: list[float] = []
    for size in shape:
        if size == 1:
            strides.append(math.inf)
            continue
        (rest, spare), stride = divmod(runs[0][0], size), runs[0][1]
        if spare:
            return None
        strides.append(rest * stride)
        runs[:1] = [(rest, stride)] * (rest > 1)
    return strides


def _reading_planes(builder: Builder, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    """A kernel reads a channels-first map where it lies, such as the program's input."""
    inputs, planar = list(inputs), []
    for k, x in enumerate(inputs[: len(node.params["planar"])]):
        first = builder.transpose(x, [0, x.aval.ndim - 1, *range(1, x.aval.ndim - 1)])
        planar.append(bool(x.made_by("transpose")) and not first.made_by("transpose"))
        inputs[k] = first if planar[-1] else x
    return builder.copy(node, inputs, planar=tuple(planar))
