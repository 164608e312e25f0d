"""Mask R-CNN as a workload, on seeded weights that give real detections."""

import copy
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks.peers import Runner
from benchmarks.workload import PLAIN, Peer, Workload
from examples.mask_rcnn.config import Config
from examples.mask_rcnn.model import detect
from examples.mask_rcnn.weights import from_state_dict

# Weights are drawn at He's scale, times these, so that scores spread out and boxes move a little.
_GAINS = {
    "inner_blocks": 0.3,
    "rpn.head.bbox_pred": 0.15,
    "cls_score": 2.5,
    "box_predictor.bbox_pred": 0.7,
    "mask_fcn_logits": 8,
}


def seeded_torchvision(**settings: Any) -> Any:
    """torchvision's model. With its own initial weights, it would score every box alike."""
    import torch
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    model = maskrcnn_resnet50_fpn(weights_backbone=None, **settings).eval().requires_grad_(False)
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            gain = next((gain for part, gain in _GAINS.items() if part in name), 1)
            tensor.normal_(0, gain * (2 / tensor[0].numel()) ** 0.5)
            tensor -= tensor.mean(tuple(range(1, tensor.ndim)), keepdim=True)
        elif name.endswith("bn3.weight"):  # Small residuals keep the activations near 1.
            tensor.uniform_(0.1, 0.3)
        elif name.endswith(("weight", "var")):
            tensor.uniform_(0.7, 1.3)
        elif name.endswith(("bias", "mean")):
            tensor.uniform_(-0.1, 0.1)
    return model


def _folded(model: Any) -> Any:
    """A copy with batch norm folded, which torchvision does not do itself."""
    from torch.fx.experimental.optimization import fuse

    model = copy.deepcopy(model)
    model.backbone.body = fuse(model.backbone.body)
    return model


def mask_rcnn(size: tuple[int, int] = (800, 1216)) -> Workload:
    """From a uint8 photo to the pasted masks of 100 detections, with torchvision's settings."""
    from PIL import Image
    from skimage import data

    photo = np.array(Image.fromarray(data.coffee()).resize(size[::-1]))
    peer = seeded_torchvision()

    def pytorch(channels_last: bool) -> Runner:
        import torch

        memory_format = torch.channels_last if channels_last else torch.contiguous_format
        model = _folded(peer).to(memory_format=memory_format)

        @torch.inference_mode()
        def run() -> list[Any]:
            (found,) = model([torch.from_numpy(photo).permute(2, 0, 1) / 255])
            return [found["masks"][:, 0]]

        # Its first call also prepares oneDNN's kernels, so that one must not be timed.
        assert len(run()[0]) == Config().detections
        return run

    leaves, tree = jax.tree.flatten(from_state_dict(peer.state_dict()))
    return Workload(
        [photo, *map(np.asarray, leaves)],
        [PLAIN] * (1 + len(leaves)),
        lambda photo, *leaves: detect(jax.tree.unflatten(tree, leaves), photo).masks,
        flops=5e11,
        peers=[Peer("PyTorch", partial(pytorch, k), channels_last=k) for k in (False, True)],
        result_kind=PLAIN,
        # A box within rounding of a whole pixel may move its mask by one.
        tolerance=0.03,
    )
