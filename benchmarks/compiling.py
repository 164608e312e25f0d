"""Times the first call of a layer of each kind, with its gradients, in a process with no cache.

python -m benchmarks.compiling [a folder that holds another version's `jdnn`]
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import jdnn
from benchmarks.tables import table

RUNS = 3

# A function, its arrays, and how many of the first ones have gradients.
Layer = tuple[Callable[..., jax.Array], list[np.ndarray], int]


def layers() -> dict[str, Layer]:
    rng = np.random.default_rng(0)

    def normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
        return [rng.standard_normal(shape, np.float32) for shape in shapes]

    def octets(*shapes: tuple[int, ...]) -> list[np.ndarray]:
        return [rng.integers(0, 256, shape, np.uint8) for shape in shapes]

    def conv(size: int, *filters: int, **options: Any) -> Layer:
        x = 2, size, size, filters[2] * options.get("groups", 1)
        return partial(jdnn.conv, padding=filters[0] // 2, **options), normal(x, filters), 2

    def attention(value: jax.Array, *samples: jax.Array) -> jax.Array:
        return jdnn.deform_attention(value, [(32, 32), (16, 16)], *samples)

    corners = rng.uniform(0, 30, (256, 2)).astype(np.float32)
    boxes = np.concatenate([corners, corners + 12], 1)
    rois, x = np.pad(boxes, ((0, 0), (1, 0))), (1, 48, 48, 128)
    return {
        "`conv`, 3x3 by Winograd": conv(56, 3, 3, 64, 64),
        "`conv`, 3x3 at stride 2": conv(28, 3, 3, 128, 256, stride=2),
        "`conv`, 1x1": conv(28, 1, 1, 128, 512),
        "`conv`, depthwise": conv(56, 3, 3, 1, 144, groups=144),
        "`conv_transpose`": (partial(jdnn.conv_transpose, stride=2), normal(x, (4, 4, 64, 128)), 2),
        "`deform_conv`": (jdnn.deform_conv, normal(x, (1, 46, 46, 18), (3, 3, 128, 64)), 3),
        "`binary_conv`": (partial(jdnn.binary_conv, channels=1024), octets(x, (3, 3, 128, 64)), 0),
        "`resample`": (partial(jdnn.resample, scale=2), normal(x), 1),
        "`resize_image`": (
            partial(jdnn.resize_image, size=(224, 224)),
            octets((1, 375, 500, 3)),
            0,
        ),
        "`grid_sample`": (jdnn.grid_sample, normal(x, (1, 48, 48, 2)), 2),
        "`deform_attention`": (
            attention,
            normal((1, 1280, 8, 32), (1, 300, 8, 2, 4, 2), (1, 300, 8, 2, 4)),
            3,
        ),
        "`roi_align`": (partial(jdnn.roi_align, output_size=7), [*normal(x), rois], 1),
        "`nms`": (lambda *a: jdnn.nms(*a, 0.5, max_output=100), [boxes, *normal((256,))], 0),
        "`paste_masks`": (
            partial(jdnn.paste_masks, size=(64, 64)),
            [*normal((256, 28, 28)), boxes],
            0,
        ),
    }


def step(layer: Callable[..., jax.Array], differentiated: int, *arrays: jax.Array) -> object:
    if not differentiated:
        return layer(*arrays)
    y, pull_back = jax.vjp(lambda *a: layer(*a, *arrays[differentiated:]), *arrays[:differentiated])
    return y, pull_back(y)


def first_calls() -> None:
    """Prints the seconds of each, once JAX has started."""
    jax.block_until_ready(jax.jit(jax.numpy.sin)(1.0))
    seconds = {}
    for name, (layer, arrays, differentiated) in layers().items():
        start = time.perf_counter()
        jax.block_until_ready(jax.jit(partial(step, layer, differentiated))(*arrays))
        seconds[name] = time.perf_counter() - start
    print(json.dumps(seconds | {"All": sum(seconds.values())}))


def in_a_new_process(folder: str) -> dict[str, float]:
    path = f"import sys; sys.path.insert(0, {folder!r})"
    code = f"{path}; from benchmarks.compiling import first_calls; first_calls()"
    settings = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | settings)
    return json.loads(printed)


def main(other: str | None = None) -> None:
    runs = [[in_a_new_process(folder) for folder in (".", other) if folder] for _ in range(RUNS)]
    rows = []
    for name in runs[0][0]:
        own, *theirs = map(
            statistics.median, zip(*([r[name] for r in run] for run in runs), strict=True)
        )
        against = [
            cell for seconds in theirs for cell in (f"{seconds:.2f}", f"{seconds / own:.1f}x")
        ]
        rows.append([name, f"{own:.2f}", *against])
    table("Layer | First call, s" + (" | The other version's, s | Ratio" if other else ""), rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
