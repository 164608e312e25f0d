"""Every model by name. `program("ResNet-50", "step")` gives a plain function and its arguments.

A library is imported only when a model needs it, and a model is built once for all its passes.
"""

import functools
from typing import Any

import jax
import numpy as np

from benchmarks.whole import norms
from benchmarks.whole.program import Network, Program
from benchmarks.workload import Peer, normal, uniform

_KERAS = {
    "ResNet-50": "ResNet50",
    "MobileNetV2": "MobileNetV2",
    "EfficientNet-B0": "EfficientNetB0",
    "ConvNeXt-T": "ConvNeXtTiny",
    "InceptionV3": "InceptionV3",
}
# These two take pixels from 0 to 255, and normalise them themselves.
_TAKE_BYTES = "EfficientNet-B0", "ConvNeXt-T"
# Each small model's class and the shape of its batch.
_SMALL = {
    "MLP": ("Mlp", (256, 784)),
    "Transformer block": ("TransformerBlock", (8, 128, 256)),
    "LeNet": ("LeNet", (64, 28, 28, 1)),
}
_IMAGES = {"one": 1, "eight": 8, "step": 4}

WHOLE = [*_KERAS, "U-Net", "ResNet-18"]
SMALL = list(_SMALL)
NORMS = ["Batch norm", "Group norm", "Instance norm", "Layer norm"]


def passes(name: str) -> list[str]:
    return list(_IMAGES) if name in WHOLE else ["forward", "step"]


def program(name: str, kind: str) -> Program:
    if name in NORMS:
        return norms.program(name.split()[0].lower(), kind == "step")
    model, x = network(name), _inputs(name, kind)
    # The peers take channels-first images.
    images = x if name == "ResNet-18" else np.moveaxis(x, -1, 1)
    if kind != "step":
        peers = [
            Peer("PyTorch", lambda: _twin(name).forward(images)),
            Peer("OpenVINO", lambda: _twin(name).openvino(images)),
        ]
        return Program(model.forward, (model.weights, x), peers=peers if name in WHOLE else ())
    *places, classes = jax.eval_shape(model.forward, model.weights, x).shape
    labels = np.random.default_rng(0).integers(classes, size=places, dtype=np.int32)
    peers = [
        Peer("PyTorch", lambda: _twin(name).step(images, labels)),
        Peer("torch.compile", lambda: _twin(name).step(images, labels, compiled=True)),
    ]
    args = model.initial_state(), x, labels
    return Program(model.step, args, trains=True, peers=peers if name in WHOLE else ())


@functools.lru_cache(maxsize=1)
def network(name: str) -> Network:
    if name in _KERAS:
        from benchmarks.whole import keras_models

        return keras_models.application(_KERAS[name])
    if name == "ResNet-18":
        from benchmarks.whole import equinox_models

        return equinox_models.resnet18()
    from benchmarks.whole import flax_models

    module, shape = ("UNet", (1, 224, 224, 3)) if name == "U-Net" else _SMALL[name]
    return flax_models.network(getattr(flax_models, module)(), shape[1:])


@functools.lru_cache(maxsize=1)
def _twin(name: str) -> Any:
    from benchmarks.whole.torch_models import Twin

    return Twin(name, network(name).parameters)


def _inputs(name: str, kind: str) -> np.ndarray:
    if name in SMALL:
        return normal(*_SMALL[name][1])
    shape = _IMAGES[kind], *((3, 224, 224) if name == "ResNet-18" else (224, 224, 3))
    return 255 * uniform(*shape) if name in _TAKE_BYTES else normal(*shape)
