"""Prints the float32 error of Winograd's schedule beside the direct one's, against float64.

    python -m benchmarks.accuracy

The first table has the largest error over the largest value, on even data. The second has the
largest share that any output uses of the error that docs/rules.md allows it, on maps whose pixels
differ by every ratio up to 64, so that some windows only just pass Winograd's guard.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

import jdnn
from benchmarks.tables import table

Layer = Callable[..., jax.Array]

# The operator, the shapes of x and the weights, and the stride.
LAYERS = {
    "3x3, 64 channels": (jdnn.conv, (2, 56, 56, 64), (3, 3, 64, 64), 1),
    "3x3, 256 channels": (jdnn.conv, (1, 40, 48, 256), (3, 3, 256, 256), 1),
    "3x3, stride 2": (jdnn.conv, (8, 56, 56, 128), (3, 3, 128, 128), 2),
    "4x4, stride 2": (jdnn.conv, (4, 80, 80, 64), (4, 4, 64, 64), 2),
    "4x4 transposed": (jdnn.conv_transpose, (2, 32, 32, 256), (4, 4, 128, 256), 2),
}
SCHEDULES = {"Winograd": "default", "direct": "highest"}
_random = np.random.default_rng(0)


def _normal(shape: tuple[int, ...]) -> np.ndarray:
    return _random.standard_normal(shape, np.float32)


def step(layer: Layer, *arrays: np.ndarray) -> list[np.ndarray]:
    *arguments, cotangent = arrays
    y, pull_back = jax.vjp(layer, *arguments)
    return [np.asarray(array) for array in (y, *pull_back(cotangent))]


def even_errors(layer: Layer, x: np.ndarray, weight: np.ndarray) -> Iterator[list[str]]:
    """A row for each schedule. A layer's input has passed through relu."""
    arrays = np.maximum(x, 0), weight, _normal(jax.eval_shape(layer, x, weight).shape)
    with jax.enable_x64():
        exact = step(layer, *(array.astype(np.float64) for array in arrays))
    for schedule, precision in SCHEDULES.items():
        pairs = zip(
            step(functools.partial(layer, precision=precision), *arrays), exact, strict=True
        )
        yield [schedule, *(f"{abs(a - b).max() / abs(b).max():.1e}" for a, b in pairs)]


def uneven_data(x: np.ndarray, weight: np.ndarray, inputs: int) -> dict[str, list[np.ndarray]]:
    """Pixels and weights, by name. `inputs` is the weights' axis for the channels of x."""
    pixels = (*x.shape[:-1], 1)
    is_loud = _random.random(pixels) < np.geomspace(0.01, 0.9, x.shape[2])[:, None]
    ratios = np.geomspace(1, 64, x.shape[1])[:, None, None]
    sizes = np.where(is_loud, ratios, 1) * _random.uniform(0.9, 1, pixels)
    first = np.indices(weight.shape)[inputs] == 0
    one_tap = np.where((np.indices(weight.shape)[:2] == 1).all(0), 1, 1e-3)
    one_channel = sizes * np.sign(x) * (np.arange(x.shape[-1]) == 0)
    equal = np.broadcast_to(weight.take([0], inputs), weight.shape)
    data = {
        "Random": (sizes * x, weight),
        "Large mean": (sizes * (1000 + x), abs(weight)),
        "One channel": (one_channel, weight * first),
        "One weight": (one_channel, weight * first * one_tap),
        "Equal channels": (sizes * np.ones_like(x), abs(equal)),
        "Equal, one tap": (sizes * np.sign(x[..., :1]) * np.ones_like(x), equal * one_tap),
    }
    return {name: [array.astype(np.float32) for array in pair] for name, pair in data.items()}


def shares_of_bound(layer: Layer, x: np.ndarray, weight: np.ndarray, inputs: int) -> list[float]:
    """For each schedule, the largest of an output's error over what it is allowed."""
    with jax.enable_x64():
        exact = np.asarray(layer(x.astype(np.float64), weight.astype(np.float64)))
    kernel, peaks = weight.shape[:2], abs(x).max(-1, keepdims=True)
    taps = np.eye(np.prod(kernel), dtype=np.float32).reshape(-1, *kernel, 1, 1)
    windows = np.max([layer(peaks, tap) for tap in taps], axis=0)
    bound = 1e-5 * windows * abs(weight).sum((0, 1, inputs))
    results = (np.asarray(layer(x, weight, precision=name)) for name in SCHEDULES.values())
    return [(abs(y - exact) / bound).max() for y in results]


def main() -> None:
    even, uneven = [], []
    for name, (operator, x_shape, weight_shape, stride) in LAYERS.items():
        layer = functools.partial(operator, stride=stride, padding=1)
        x, weight = _normal(x_shape), _normal(weight_shape)
        even += [[name, *row] for row in even_errors(layer, x, weight)]
        inputs = 2 if operator is jdnn.conv else 3
        data = uneven_data(x, weight, inputs)
        shares = [shares_of_bound(layer, *arrays, inputs) for arrays in data.values()]
        for schedule, row in zip(SCHEDULES, np.transpose(shares), strict=True):
            uneven.append([name, schedule, *(f"{share:.2f}" for share in row)])
    table("Layer | Schedule | Result | Gradient of x | Gradient of the weights", even)
    table(" | ".join(["Layer", "Schedule", *data]), uneven)


if __name__ == "__main__":
    main()
