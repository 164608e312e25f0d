"""Times Winograd's guarded schedule against the direct one, on maps that are not even.

    python -m benchmarks.sparse [pattern ...]

The patterns choose layers by name. A step's cotangent is of the same kind as its x. Each figure is
the direct schedule's time over the default's, and the median of three runs.
"""

import functools
import re
import statistics
import sys
from collections.abc import Callable, Mapping

import jax
import numpy as np

import jdnn
from benchmarks.measure import alternate
from benchmarks.tables import table

# The operator, the shapes of x and the weights, and the stride.
LAYERS = {
    "3x3, 8x56x56x64": (jdnn.conv, (8, 56, 56, 64), (3, 3, 64, 64), 1),
    "3x3, 8x14x14x256": (jdnn.conv, (8, 14, 14, 256), (3, 3, 256, 256), 1),
    "3x3, stride 2, 8x56x56x128": (jdnn.conv, (8, 56, 56, 128), (3, 3, 128, 128), 2),
    "4x4 transposed, 8x32x32x256": (jdnn.conv_transpose, (8, 32, 32, 256), (4, 4, 128, 256), 2),
}
_RUNS, _PRECISIONS = 3, ("default", "highest")
_random = np.random.default_rng(0)
# Each pixel's size, given a shape with one channel.
SIZES: dict[str, Callable[[tuple[int, ...]], np.ndarray]] = {
    "Dense": np.ones,
    "Half zeros": lambda shape: np.indices(shape)[2] < shape[2] / 2,
    "3% set": lambda shape: _random.random(shape) < 0.03,
    "Log-normal": lambda shape: _random.lognormal(0, 2, shape),
}


def maps(shape: tuple[int, ...], kind: str) -> np.ndarray:
    return np.float32(SIZES[kind]((*shape[:-1], 1)) * _random.standard_normal(shape, np.float32))


def forward(layer: Callable[..., jax.Array], *arrays: jax.Array) -> list[jax.Array]:
    return [layer(*arrays[:-1])]


def step(layer: Callable[..., jax.Array], *arrays: jax.Array) -> list[jax.Array]:
    y, pull_back = jax.vjp(layer, *arrays[:-1])
    return [y, *pull_back(arrays[-1])]


def gain(programs: Mapping[str, Callable[..., list[jax.Array]]], arrays: list[np.ndarray]) -> str:
    arguments = jax.device_put(arrays)

    def call(precision: str) -> list[jax.Array]:
        return list(jax.block_until_ready(programs[precision](*arguments)))

    runners = [(precision, functools.partial(call, precision)) for precision in programs]
    for _, runner in runners:
        runner()
    runs = (alternate(runners, turn_seconds=0.05) for _ in range(_RUNS))
    return f"{statistics.median(t['highest'].seconds / t['default'].seconds for t in runs):.2f}x"


def main() -> None:
    rows = []
    for name, (operator, x_shape, weight_shape, stride) in LAYERS.items():
        if not any(re.search(pattern, name, re.I) for pattern in sys.argv[1:] or [""]):
            continue
        layer = functools.partial(operator, stride=stride, padding=1)
        weight = _random.standard_normal(weight_shape, np.float32)
        y_shape = jax.eval_shape(layer, maps(x_shape, "Dense"), weight).shape
        data = [[maps(x_shape, kind), weight, maps(y_shape, kind)] for kind in SIZES]
        masked = weight.copy()
        masked[-1] = 0
        data.append([data[0][0], masked, data[0][2]])
        for run in forward, step:
            layers = {key: functools.partial(layer, precision=key) for key in _PRECISIONS}
            programs = {key: jax.jit(functools.partial(run, each)) for key, each in layers.items()}
            rows.append([name, run.__name__, *(gain(programs, arrays) for arrays in data)])
    table(" | ".join(["Layer", "Pass", *SIZES, "Masked filters"]), rows)


if __name__ == "__main__":
    main()
