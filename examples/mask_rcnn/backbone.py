"""ResNet-50 and its feature pyramid. Each relu and sum runs inside a convolution's kernel."""

from jax import Array

import jdnn
from jdnn import post_ops

from .weights import Backbone, Bottleneck

RELU = post_ops.eltwise("relu")


def bottleneck(block: Bottleneck, x: Array, stride: int) -> Array:
    shortcut = jdnn.conv(x, *block.shortcut, stride=stride) if block.shortcut else x
    y = jdnn.conv(x, *block.narrow, post_ops=[RELU])
    y = jdnn.conv(y, *block.spatial, stride=stride, padding=1, post_ops=[RELU])
    return jdnn.conv(y, *block.widen, post_ops=[post_ops.sum(shortcut), RELU])


def resnet(backbone: Backbone, image: Array) -> list[Array]:
    """C2 to C5, with strides of 4 to 32."""
    x = jdnn.conv(image, *backbone.stem, stride=2, padding=3, post_ops=[RELU])
    x = jdnn.max_pool(x, 3, stride=2, padding=1)
    maps = []
    for number, stage in enumerate(backbone.stages):
        for k, block in enumerate(stage):
            x = bottleneck(block, x, stride=2 if number > 0 and k == 0 else 1)
        maps.append(x)
    return maps


def feature_pyramid(backbone: Backbone, image: Array) -> list[Array]:
    """P2 to P6, with strides of 4 to 64, of a [1, H, W, 3] image whose sides 32 divides."""
    levels, from_above = [], []
    layers = zip(resnet(backbone, image), backbone.laterals, backbone.outputs, strict=True)
    for x, lateral, output in reversed(list(layers)):
        merged = jdnn.conv(x, *lateral, post_ops=from_above)
        levels.insert(0, jdnn.conv(merged, *output, padding=1))
        from_above = [post_ops.sum(jdnn.resample(merged, scale=2, method="nearest"))]
    return [*levels, jdnn.max_pool(levels[-1], 1, stride=2)]
