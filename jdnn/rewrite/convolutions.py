"""The first pass: `lax`'s convolution, in each of its three uses, becomes jdnn's.

JAX has one primitive for a convolution, its transpose and its filters' gradient. The new nodes take
and give channels-last maps, with transposes around them that `layouts` then cancels.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from jdnn import forms
from jdnn.dtypes import FLOATS, accumulator_type
from jdnn.geometry.convolution import Convolution
from jdnn.geometry.epilogue import Epilogue
from jdnn.geometry.formula import Formula
from jdnn.geometry.options import ConvOptions
from jdnn.geometry.polyphase import Axis
from jdnn.pallas.cpu.tuning import accelerate as tuning
from jdnn.precision import precision_level
from jdnn.primitive.rules import contract
from jdnn.rewrite import report
from jdnn.rewrite.builder import Builder
from jdnn.rewrite.graph import Node, Value, count_reads, rearranged
from jdnn.rewrite.pages import zeros_after_reserving
from jdnn.rewrite.report import RefusedError
from jdnn.typing import Result, Shape

_CONV = "conv_general_dilated"
# How filters may lie, and the name of that in `Convolution`. Without groups, "g" is anywhere.
_ORDERS = {"kio": "kigo", "oik": "goik"}
_UNGROUPED_ORDERS = _ORDERS | {"koi": "kogi", "iok": "giok"}
_MOST_PIXELS = 2**31 - 2


def replace_convolutions(outputs: Sequence[Value]) -> list[Value]:
    builder, reads = Builder(), count_reads(outputs)

    def fold_padding(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if node.name == _CONV:
            return _with_pad_before(builder, node, inputs)
        is_alone = node.name in ("pad", "slice") and reads[node.inputs[0]] == 1
        conv = inputs[0].made_by(_CONV) if is_alone and node.inputs[0].made_by(_CONV) else None
        return _with_crop_after(builder, conv, node) if conv else None

    def replace(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        return [_replaced(builder, node, *inputs)]

    folded = builder.rebuild(outputs, fold_padding)
    return builder.rebuild(folded, report.unless_refused([_CONV], replace))


def zero_padding(value: Value) -> np.ndarray | None:
    """If the value is another with zeros added, how many on each axis: low, high and between."""
    pad = value.made_by("pad")
    if not pad or not pad.inputs[1].is_literal or pad.inputs[1].constant != 0:
        return None
    config = np.array(pad.params["padding_config"])
    return None if (config < 0).any() else config


def _with_pad_before(
    builder: Builder, conv: Node, inputs: Sequence[Value]
) -> Sequence[Value] | None:
    (x, filters), (batch, feature, *space) = inputs, conv.params["dimension_numbers"].lhs_spec
    edges = zero_padding(x)
    if not x.maker or edges is None or edges[[batch, feature]].any() or edges[:, 2].any():
        return None
    if any(step > 1 for step in conv.params["lhs_dilation"]):
        return None
    padding = edges[space, :2] + conv.params["padding"]
    return builder.copy(conv, [x.maker.inputs[0], filters], padding=_pairs(padding))


def _with_crop_after(builder: Builder, conv: Node, crop: Node) -> Sequence[Value] | None:
    """The gradient of a pad is a crop, by `slice` or by a negative `pad`."""
    if crop.name == "pad":
        cuts = -np.array(crop.params["padding_config"])
    else:
        limits = np.subtract(conv.outputs[0].shape, crop.params["limit_indices"])
        gaps = np.subtract(crop.params["strides"] or 1, np.ones_like(limits))
        cuts = np.stack([crop.params["start_indices"], limits, gaps], axis=1)
    batch, feature, *space = conv.params["dimension_numbers"].out_spec
    if (cuts < 0).any() or cuts[:, 2].any() or cuts[[batch, feature]].any():
        return None
    padding = conv.params["padding"] - cuts[space, :2] * np.c_[conv.params["window_strides"],]
    return builder.copy(conv, conv.inputs, [crop.outputs[0].aval], padding=_pairs(padding))


def _pairs(padding: np.ndarray) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, padding.tolist()))


def _replaced(builder: Builder, node: Node, x: Value, other: Value) -> Value:
    params, (result,) = node.params, node.outputs
    (batch, feature, *space), (_, inputs, *taps), out = params["dimension_numbers"]
    window, pixels = math.prod(other.shape[k] for k in taps), [result.shape[k] for k in out[2:]]
    if not 1 <= len(space) <= 3:
        raise RefusedError(f"it has {len(space)} spatial axes")
    if x.dtype not in FLOATS or result.dtype not in (x.dtype, accumulator_type(x)):
        raise RefusedError(f"it sums {x.dtype} in {result.dtype}")
    if result.size * window * other.shape[inputs] < tuning.FEWEST_PRODUCTS:
        raise RefusedError("it is tiny")
    if max(x.size, other.size, result.size) > _MOST_PIXELS:
        raise RefusedError("it has over 2³¹ elements")
    # A filters' gradient sums along the batch, which lies first, and has a small result.
    is_gradient = feature < batch and math.prod(pixels) <= max(window, tuning.SMALL_FILTER)
    if params["batch_group_count"] > 1 or (is_gradient and params["feature_group_count"] == 1):
        return _filter_gradient(builder, node, x, other)
    return _convolution(builder, node, x, other)


def _axes(
    sources: Shape,
    targets: Shape,
    taps: Shape,
    params: Any,
    stride: str,
    dilation: str,
    *,
    transposed: bool,
) -> tuple[Axis, ...]:
    """The geometry of `lax`'s convolution. As a transposed one, it has its taps reversed."""
    if math.prod(taps) > tuning.MOST_TAPS:
        raise RefusedError(f"its filters have over {tuning.MOST_TAPS} taps")
    axes = []
    for k, (low, _) in enumerate(params["padding"]):
        step, gap = int(params[stride][k]), int(params[dilation][k])
        axis = Axis(targets[k], sources[k], taps[k], step, gap, int(low))
        if transposed:
            if step > 1:
                raise RefusedError("it has both a stride and a dilated input")
            step = int(params["lhs_dilation"][k])
            axis = Axis(sources[k], targets[k], taps[k], step, gap, axis.extent - 1 - axis.low)
        if axis.low < 0 or (transposed and -axis.high >= max(step, gap)):
            raise RefusedError("its padding crops the input, or is wider than a transpose's")
        axes.append(axis)
    return tuple(axes)


def _convolution(builder: Builder, node: Node, x: Value, filters: Value) -> Value:
    params, (result,) = node.params, node.outputs
    (batch, feature, *space), (outputs, inputs, *taps), out = params["dimension_numbers"]
    groups, kernel = params["feature_group_count"], tuple(filters.shape[k] for k in taps)
    x = builder.transpose(x, [batch, *space, feature])
    aval = rearranged(result.aval, last := [out[0], *out[2:], out[1]])
    if x.size == x.shape[0] * x.shape[-1] and groups == 1:
        raise RefusedError("it is a small matrix product")
    flip, long_taps = filters.made_by("rev"), {k for k in taps if filters.shape[k] > 1}
    flipped = {k for k in flip.params["dimensions"] if filters.shape[k] > 1} if flip else None
    is_flipped = flipped == long_taps and not _exceeds_one(params["window_strides"])
    is_flipped &= all(
        low <= (n - 1) * gap >= high
        for (low, high), n, gap in zip(
            params["padding"], kernel, params["rhs_dilation"], strict=True
        )
    ) or _exceeds_one(params["lhs_dilation"])
    transposed = is_flipped or _exceeds_one(params["lhs_dilation"])
    sizes = x.shape[1:-1], aval.shape[1:-1], kernel
    axes = _axes(*sizes, params, "window_strides", "rhs_dilation", transposed=transposed)
    if flip and is_flipped:
        filters = flip.inputs[0]
    elif transposed:
        filters = builder.add("flip", lax.rev, [filters], filters.aval, dimensions=tuple(taps))
    filters = builder.transpose(filters, [*taps, inputs, outputs])
    channels, order = (filters.shape[-2], filters.shape[-1] // groups), "kigo"
    if (moved := filters.made_by("transpose")) and (
        own := _order(moved.params["permutation"], groups)
    ):
        filters, order = moved.inputs[0], own
    conv = Convolution(axes, transposed, groups, *channels, order)
    static = {"conv": conv, "precision": precision_level(params["precision"]), "dtype": aval.dtype}
    y = builder.add("convolution", convolve, [x, filters], aval, planar=(False,), **static)
    return builder.transpose(y, np.argsort(last).tolist())


def _filter_gradient(builder: Builder, node: Node, x: Value, cotangent: Value) -> Value:
    """The strides and the filters' dilation have changed places, as have batch and channels."""
    params, (result,) = node.params, node.outputs
    (channel, image, *space), (output, images, *pixels), out = params["dimension_numbers"]
    x = builder.transpose(x, [image, *space, channel])
    cotangent = builder.transpose(cotangent, [images, *pixels, output])
    if x.size == x.shape[0] * x.shape[-1] and params["batch_group_count"] == 1:
        raise RefusedError("it is a small matrix product")
    groups, places = params["batch_group_count"], [*out[2:], *out[:2]]
    aval, transposed = rearranged(result.aval, places), _exceeds_one(params["lhs_dilation"])
    sizes = x.shape[1:-1], cotangent.shape[1:-1], aval.shape[:-2]
    axes = _axes(*sizes, params, "rhs_dilation", "window_strides", transposed=transposed)
    order = _order(places, groups)
    conv = Convolution(
        axes, transposed, groups, aval.shape[-2], aval.shape[-1] // groups, order or "kigo"
    )
    aval, taps = (result.aval, out[2:]) if order else (aval, range(len(axes)))
    static = {"conv": conv, "precision": precision_level(params["precision"])}
    like = Result(aval.shape, aval.dtype)
    y = builder.add(
        "filter gradient",
        _correlate,
        [x, cotangent],
        aval,
        like=like,
        planar=(False, False),
        **static,
    )
    y = builder.add("flip", lax.rev, [y], aval, dimensions=tuple(taps)) if transposed else y
    return y if order else builder.transpose(y, np.argsort(places).tolist())


def _exceeds_one(steps: Sequence[int]) -> bool:
    return max(steps) > 1


def _order(places: Sequence[int], groups: int) -> str | None:
    """How filters lie, given the places of their taps, inputs and outputs, if kernels take that."""
    *taps, inputs, outputs = places
    if taps != list(range(taps[0], taps[0] + len(taps))):
        return None
    letters = sorted({taps[0]: "k", inputs: "i", outputs: "o"}.items())
    return (_ORDERS if groups > 1 else _UNGROUPED_ORDERS).get("".join(c for _, c in letters))


def _as_blocks(maps: Array, is_planar: bool = False) -> Array:
    return lax.expand_dims(maps, [-1 if is_planar else 1])


def _options(
    conv: Convolution, precision: lax.Precision, x: Array, epilogue: Epilogue
) -> tuple[ConvOptions, Any]:
    zeros = np.zeros(conv.groups * conv.outputs, accumulator_type(x))
    return ConvOptions(conv, precision, epilogue, has_bias=False), zeros


def convolve(
    x: Array,
    filters: Array,
    *operands: Array,
    conv: Convolution,
    precision: lax.Precision,
    dtype: np.dtype,
    planar: tuple[bool],
    chain: Formula | None = None,
    reserved: int = 0,
) -> Array:
    """A channels-last result. The operands of `chain` have its rank. A `planar` x is not."""
    images, operands = x.shape[0], tuple(map(_as_blocks, operands))
    epilogue = Epilogue(chain, tuple(operand.shape[0] == images for operand in operands))
    options, bias = _options(conv, precision, x, epilogue)
    bias = zeros_after_reserving(reserved, bias) if reserved else bias
    like = Result((images, 1, *conv.target, bias.size), dtype)
    arrays = {"x": _as_blocks(x, *planar), "filters": filters.reshape(conv.filter_shape)}
    found = contract(
        forms.CONV, options, None, {"out": like}, bias=bias, **arrays, **epilogue.split(operands)
    )
    return lax.squeeze(found["out"], [1])


def _correlate(
    x: Array,
    cotangent: Array,
    *,
    conv: Convolution,
    precision: lax.Precision,
    like: Result,
    planar: tuple[bool, bool],
) -> Array:
    options, bias = _options(conv, precision, x, Epilogue())
    x, out = map(_as_blocks, (x, cotangent), planar)
    wanted = {"filters": Result(conv.filter_shape, like.dtype)}
    found = contract(forms.CONV, options, None, wanted, x=x, out=out, bias=bias)
    return found["filters"].reshape(like.shape)
