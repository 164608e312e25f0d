"""Prints the float32 error of Winograd's schedule beside the direct one's, against float64.

    python -m benchmarks.accuracy

Each figure is the largest error over the largest value, for the result and both gradients.
"""

import functools
from collections.abc import Callable

import jax
import numpy as np

import jdnn

# The operator, the shapes of x and the weights, and the stride.
LAYERS = {
    "ResNet 3x3, 64 channels": (jdnn.conv, (2, 56, 56, 64), (3, 3, 64, 64), 1),
    "FPN 3x3, 256 channels": (jdnn.conv, (1, 40, 48, 256), (3, 3, 256, 256), 1),
    "ResNet 3x3, stride 2": (jdnn.conv, (8, 56, 56, 128), (3, 3, 128, 128), 2),
    "Decoder 4x4 transposed": (jdnn.conv_transpose, (2, 32, 32, 256), (4, 4, 128, 256), 2),
}


def step(layer: Callable[..., jax.Array], *arrays: np.ndarray) -> list[np.ndarray]:
    *arguments, cotangent = arrays
    y, pull_back = jax.vjp(layer, *arguments)
    return [np.asarray(array) for array in (y, *pull_back(cotangent))]


def main() -> None:
    random = np.random.default_rng(0)
    print("| Layer | Schedule | Result | Gradient of x | Gradient of weights |")
    print("| --- | --- | --- | --- | --- |")
    for name, (operator, x_shape, weight_shape, stride) in LAYERS.items():
        layer = functools.partial(operator, stride=stride, padding=1)
        x, weight = (random.standard_normal(shape, np.float32) for shape in (x_shape, weight_shape))
        cotangent = random.standard_normal(jax.eval_shape(layer, x, weight).shape, np.float32)
        arrays = np.maximum(x, 0), weight, cotangent  # A layer's input has passed through relu.
        with jax.enable_x64():
            exact = step(layer, *(array.astype(np.float64) for array in arrays))
        for schedule, precision in (("Winograd", "default"), ("direct", "highest")):
            pairs = zip(
                step(functools.partial(layer, precision=precision), *arrays), exact, strict=True
            )
            errors = [f"{abs(got - wanted).max() / abs(wanted).max():.1e}" for got, wanted in pairs]
            print("|", " | ".join([name, schedule, *errors]), "|")


if __name__ == "__main__":
    main()
