"""Folds a pad of zeros before a convolution, and a crop after one, into its own padding."""

from collections.abc import Sequence

import numpy as np

from jdnn.rewrite.builder import Builder
from jdnn.rewrite.convolutions import CONV
from jdnn.rewrite.graph import Node, Value, count_reads


def fold_padding(outputs: Sequence[Value]) -> list[Value]:
    builder, reads = Builder(), count_reads(outputs)

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if node.name == CONV:
            return _with_pad_before(builder, node, *inputs)
        if node.name in ("pad", "slice") and node.inputs[0].made_by(CONV):
            conv = inputs[0].maker if reads[node.inputs[0]] == 1 else None
            return _with_crop_after(builder, conv, node) if conv else None
        return None

    return builder.rebuild(outputs, rule)


def zero_padding(value: Value) -> tuple[Value, np.ndarray] | None:
    """What the value pads with zeros, if anything, and with how many: low, high and between."""
    if not (pad := value.made_by("pad")):
        return None
    (x, fill), config = pad.inputs, np.array(pad.params["padding_config"]).reshape(-1, 3)
    return (x, config) if fill.is_literal and fill.constant == 0 and (config >= 0).all() else None


def _with_pad_before(
    builder: Builder, conv: Node, x: Value, other: Value
) -> Sequence[Value] | None:
    if not (padded := zero_padding(x)) or max(conv.params["lhs_dilation"], default=2) > 1:
        return None
    (x, config), (batch, feature, *space) = padded, conv.params["dimension_numbers"].lhs_spec
    if config[[batch, feature]].any() or config[:, 2].any():
        return None
    return builder.copy(
        conv, [x, other], padding=_pairs(config[space, :2] + conv.params["padding"])
    )


def _with_crop_after(builder: Builder, conv: Node, crop: Node) -> Sequence[Value] | None:
    """The gradient of a pad is a crop, by `slice` or by a negative `pad`."""
    if crop.name == "pad":
        cuts = -np.array(crop.params["padding_config"])
    else:
        ends = np.subtract(conv.outputs[0].shape, crop.params["limit_indices"])
        gaps = np.subtract(crop.params["strides"] or 1, np.ones_like(ends))
        cuts = np.stack([crop.params["start_indices"], ends, gaps], axis=1)
    batch, feature, *space = conv.params["dimension_numbers"].out_spec
    if not space or (cuts < 0).any() or cuts[:, 2].any() or cuts[[batch, feature]].any():
        return None
    strides = np.array(conv.params["window_strides"])[:, None]
    padding = _pairs(conv.params["padding"] - cuts[space, :2] * strides)
    return builder.copy(conv, conv.inputs, [crop.outputs[0].aval], padding=padding)


def _pairs(padding: np.ndarray) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, padding.tolist()))
