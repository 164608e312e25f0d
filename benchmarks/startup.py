"""Times a first and a second process that share JAX's persistent cache, up to their first result.

python -m benchmarks.startup
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np

import jdnn
from benchmarks.tables import table

RUNS = 3


def loss(weights: list[jax.Array], image: jax.Array, boxes: jax.Array) -> jax.Array:
    """A small detector, on one image."""
    stem, shrink, offsets, deformed, head, enlarge = weights
    relu = [jdnn.post_ops.eltwise("relu")]
    fine = jdnn.conv(image[None], stem, stride=2, padding=3, post_ops=relu)
    coarse = jdnn.conv(fine, shrink, stride=2, padding=1, post_ops=relu)
    coarse = jdnn.deform_conv(coarse, jdnn.conv(coarse, offsets, padding=1), deformed, padding=1)
    pooled = jdnn.roi_align(fine + jdnn.resample(coarse, scale=2), boxes, 14, spatial_scale=0.5)
    pooled = jdnn.conv(pooled, head, padding=1, post_ops=relu)
    return jdnn.conv_transpose(pooled, enlarge, stride=2).mean()


def first_step(devices: int) -> None:
    """Prints the seconds that it takes, which leave out the imports."""
    start = time.perf_counter()
    jax.config.update("jax_num_cpu_devices", devices)
    mesh = jax.make_mesh((devices,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    shapes = [(7, 7, 3, 64), *((3, 3, 64, n) for n in (64, 18, 64, 64)), (2, 2, 8, 64)]
    weights = [np.full(shape, 0.01, np.float32) for shape in shapes]
    batch = np.ones((2, 128, 128, 3), np.float32), np.float32([[[0, 8, 8, 90, 70]] * 8] * 2)
    batch = jax.device_put(batch, jax.NamedSharding(mesh, jax.P("data")))
    step = jax.grad(lambda weights, *batch: jax.vmap(loss, (None, 0, 0))(weights, *batch).sum())
    jax.block_until_ready(jax.jit(step)(weights, *batch))
    print(time.perf_counter() - start)


def start(devices: int, cache: str) -> tuple[float, float]:
    """The seconds of a whole process, and of its part after the imports."""
    settings = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
    }
    code = f"from benchmarks.startup import first_step; first_step({devices})"
    before = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | settings)
    return time.perf_counter() - before, float(printed)


def main() -> None:
    rows = []
    for devices in (1, 2):
        runs = []
        for _ in range(RUNS):
            with tempfile.TemporaryDirectory() as cache:
                (first, _), (second, own) = start(devices, cache), start(devices, cache)
            runs.append((first, second, own, first / second))
        *seconds, ratio = map(statistics.median, zip(*runs, strict=True))
        rows.append([str(devices), *(f"{each:.1f}" for each in seconds), f"**{ratio:.1f}x**"])
    table("Devices | First process, s | Second, s | Of that, after imports | Ratio", rows)


if __name__ == "__main__":
    main()
