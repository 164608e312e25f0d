"""The same architectures in PyTorch, and their passes in PyTorch and OpenVINO."""

import copy
import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.fx.experimental.optimization import fuse
from torchvision import models

from benchmarks.peers import Runner, openvino_model_runner, torch_runner
from benchmarks.whole.program import LEARNING_RATE, MOMENTUM, perturbed, random_filters


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs: int, width: int) -> nn.Module:
            layers = []
            for channels in (inputs, width):
                conv = nn.Conv2d(channels, width, 3, padding=1, bias=False)
                layers += [conv, nn.GroupNorm(8, width), nn.SiLU(inplace=True)]
            return nn.Sequential(*layers)

        self.down = nn.ModuleList(map(block, (3, 32, 64), (32, 64, 128)))
        self.middle = block(128, 256)
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in (128, 64, 32))
        self.up = nn.ModuleList(block(2 * n, n) for n in (128, 64, 32))
        self.head = nn.Conv2d(32, 21, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([skips.pop(), enlarge(x)], 1))
        return self.head(x)


def _original_resnet50() -> nn.Module:
    """As in Keras, a block strides in its first 1x1 convolution, and convolutions have biases."""
    model = models.resnet50()
    for module in model.modules():
        if isinstance(module, models.resnet.Bottleneck):
            module.conv1.stride, module.conv2.stride = module.conv2.stride, (1, 1)
        if isinstance(module, nn.Conv2d):
            module.bias = nn.Parameter(torch.zeros(module.out_channels))
    return model


# The options turn off the dropout and the second head that Keras's models lack.
_ARCHITECTURES: dict[str, Callable[[], nn.Module]] = {
    "ResNet-50": _original_resnet50,
    "MobileNetV2": functools.partial(models.mobilenet_v2, dropout=0),
    "EfficientNet-B0": models.efficientnet_b0,
    "ConvNeXt-T": functools.partial(models.convnext_tiny, stochastic_depth_prob=0),
    "InceptionV3": functools.partial(
        models.inception_v3, aux_logits=False, dropout=0, init_weights=False
    ),
    "U-Net": UNet,
    "ResNet-18": models.resnet18,
}


class Twin:
    """PyTorch's version of a model, which must have about as many `parameters` as JAX's."""

    def __init__(self, name: str, parameters: int):
        torch.manual_seed(0)
        self.model = _ARCHITECTURES[name]()
        own = sum(weight.numel() for weight in self.model.parameters())
        if abs(own - parameters) > 1e-3 * parameters:
            raise AssertionError(f"{name} has {parameters} parameters, but {own} in PyTorch")
        # With torchvision's own weights, activations can shrink to denormals, which are slow.
        for seed, weight in enumerate(self.model.parameters()):
            if weight.ndim == 1:
                weight.data = torch.tensor(perturbed(weight.detach().numpy(), seed))
            elif weight.ndim == 4:
                weight.data = torch.tensor(random_filters(weight.shape, weight[0].numel(), seed))
                weight.data /= 2**0.5  # Nothing then grows from layer to layer either.

    @functools.cached_property
    def _folded(self) -> nn.Module:
        """For inference, with batch norm folded into the convolutions."""
        return fuse(copy.deepcopy(self.model).eval()).requires_grad_(False)

    @functools.cached_property
    def _converted(self) -> object:
        import openvino

        return openvino.convert_model(self._folded, example_input=torch.zeros(1, 3, 224, 224))

    def forward(self, x: np.ndarray) -> Runner:
        model = self._folded.to(memory_format=torch.channels_last)
        return torch_runner(torch.inference_mode()(model.forward), [x], channels_last=True)

    def openvino(self, x: np.ndarray) -> Runner:
        model = self._converted.clone()
        model.reshape(list(x.shape))
        return openvino_model_runner(model, [x])

    def step(self, x: np.ndarray, labels: np.ndarray, compiled: bool = False) -> Runner:
        model = copy.deepcopy(self.model).to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)
        images = torch.tensor(x).contiguous(memory_format=torch.channels_last)
        targets = torch.tensor(labels).long()
        if compiled:
            torch.compiler.reset()
            torch.compiler.config.force_disable_caches = True
            model = torch.compile(model)

        def run() -> list[torch.Tensor]:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), targets)
            loss.backward()
            optimizer.step()
            return [loss.detach()]

        return run
