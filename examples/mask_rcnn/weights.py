"""The model's parameters, and how a torchvision state dict becomes them."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

BLOCKS_PER_STAGE = 3, 4, 6, 3

# The published checkpoint is older than torchvision's names for these layers.
RENAMED = {
    r"(fpn\.\w+_blocks\.\d)\.(?=weight|bias)": r"\1.0.",
    r"rpn\.head\.conv\.(?=weight|bias)": "rpn.head.conv.0.0.",
    r"mask_fcn(\d)": lambda found: f"{int(found[1]) - 1}.0",
}


class Conv(NamedTuple):
    weight: Array  # [H, W, I, O], or [H, W, O, I] if the convolution is transposed
    bias: Array


class Dense(NamedTuple):
    weight: Array  # [I, O]
    bias: Array

    def __call__(self, rows: Array) -> Array:
        return rows @ self.weight + self.bias[None]


class Bottleneck(NamedTuple):
    narrow: Conv
    spatial: Conv
    widen: Conv
    shortcut: Conv | None


class Backbone(NamedTuple):
    stem: Conv
    stages: list[list[Bottleneck]]
    laterals: list[Conv]
    outputs: list[Conv]


class RpnHead(NamedTuple):
    conv: Conv
    objectness: Dense
    deltas: Dense


class BoxHead(NamedTuple):
    hidden: list[Dense]
    classes: Dense
    deltas: Dense


class MaskHead(NamedTuple):
    convs: list[Conv]
    upsample: Conv
    classes: Dense


class Heads(NamedTuple):
    rpn: RpnHead
    box: BoxHead
    mask: MaskHead


class MaskRcnn(NamedTuple):
    backbone: Backbone
    heads: Heads


def load(path: str | Path, eps: float | None = None) -> MaskRcnn:
    """Reads a .safetensors file, or what `torch.save` wrote; only the latter needs PyTorch."""
    if Path(path).suffix == ".safetensors":
        from safetensors.numpy import load_file

        return from_state_dict(load_file(path), eps)
    import torch

    if torch.__version__ < "2.10":  # It compares as a version, not as text.
        raise RuntimeError(f"a .pth file could run code in torch {torch.__version__}; install 2.10")
    # torchvision's training script saves the model beside its optimiser and its arguments.
    with torch.serialization.safe_globals([argparse.Namespace]):
        saved = torch.load(path, map_location="cpu", weights_only=True)
    return from_state_dict(saved.get("model", saved), eps)


def from_state_dict(state: Mapping[str, ArrayLike], eps: float | None = None) -> MaskRcnn:
    """Takes the state dict of a `maskrcnn_resnet50_fpn` with any number of classes.

    Batch norm is folded into the convolutions. A state dict does not record its `eps`: by default
    that is 0 under the old names, as the published COCO_V1 weights need, and else 1e-5. A model
    that was fine-tuned from COCO_V1 has today's names, but still needs `eps=0`.
    """
    unread = {_todays_name(name): value for name, value in state.items()}
    if eps is None:
        eps = 1e-5 if unread.keys() == state.keys() else 0.0

    def read(name: str, *fields: str) -> list[np.ndarray]:
        try:
            return [_float32(unread.pop(f"{name}.{field}")) for field in fields]
        except KeyError as key:
            raise ValueError(f"the weights lack {key}, which maskrcnn_resnet50_fpn has") from None

    def conv(name: str) -> Conv:
        weight, bias = read(name, "weight", "bias")
        return Conv(weight.transpose(2, 3, 1, 0), bias)

    def dense(name: str, pixels: int = 1) -> Dense:
        """PyTorch flattens a map channels-first, and this model channels-last."""
        weight, bias = read(name, "weight", "bias")
        return Dense(weight.reshape(len(bias), -1, pixels).T.reshape(-1, len(bias)), bias)

    def folded(name: str, norm: str) -> Conv:
        (weight,) = read(name, "weight")
        gain, shift, mean, variance = read(norm, "weight", "bias", "running_mean", "running_var")
        scale = gain / np.sqrt(variance + eps)
        return Conv(weight.transpose(2, 3, 1, 0) * scale, shift - scale * mean)

    def bottleneck(name: str, is_first: bool) -> Bottleneck:
        path = [folded(f"{name}.conv{k}", f"{name}.bn{k}") for k in (1, 2, 3)]
        shortcut = folded(f"{name}.downsample.0", f"{name}.downsample.1") if is_first else None
        return Bottleneck(*path, shortcut)

    backbone = Backbone(
        stem=folded("backbone.body.conv1", "backbone.body.bn1"),
        stages=[
            [bottleneck(f"backbone.body.layer{stage}.{k}", is_first=k == 0) for k in range(count)]
            for stage, count in enumerate(BLOCKS_PER_STAGE, 1)
        ],
        laterals=[conv(f"backbone.fpn.inner_blocks.{k}.0") for k in range(4)],
        outputs=[conv(f"backbone.fpn.layer_blocks.{k}.0") for k in range(4)],
    )
    rpn = RpnHead(
        conv=conv("rpn.head.conv.0.0"),
        objectness=dense("rpn.head.cls_logits"),
        deltas=dense("rpn.head.bbox_pred"),
    )
    box = BoxHead(
        hidden=[dense("roi_heads.box_head.fc6", pixels=7 * 7), dense("roi_heads.box_head.fc7")],
        classes=dense("roi_heads.box_predictor.cls_score"),
        deltas=dense("roi_heads.box_predictor.bbox_pred"),
    )
    mask = MaskHead(
        convs=[conv(f"roi_heads.mask_head.{k}.0") for k in range(4)],
        upsample=conv("roi_heads.mask_predictor.conv5_mask"),
        classes=dense("roi_heads.mask_predictor.mask_fcn_logits"),
    )
    if extra := [name for name in unread if not name.endswith("num_batches_tracked")]:
        raise ValueError(f"the weights have {extra[0]!r}, which maskrcnn_resnet50_fpn lacks")
    return jax.device_put(MaskRcnn(backbone, Heads(rpn, box, mask)))


def _float32(tensor: ArrayLike) -> np.ndarray:
    """NumPy cannot read PyTorch's bfloat16, nor a tensor that wants a gradient."""
    is_pytorchs = hasattr(tensor, "detach")
    return np.asarray(tensor.detach().float() if is_pytorchs else tensor, np.float32)


def _todays_name(name: str) -> str:
    for old, new in RENAMED.items():
        name = re.sub(old, new, name)
    return name
