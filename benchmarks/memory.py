"""Measures, on Linux, the memory that repeated calls and newly compiled shapes keep."""

import gc
import itertools
import mmap
import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import jdnn
from benchmarks.workload import normal

CALLS, SHAPES = 100_000, 40


def resident_megabytes() -> float:
    gc.collect()
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


@jax.jit
@jax.grad
def step(x: jax.Array) -> jax.Array:
    y = jdnn.deform_conv(x, x[..., :2], x[:1, :1, :4].swapaxes(2, 3))
    y = jdnn.resample(jdnn.conv_transpose(y, x[0, :2, :2, None], stride=2), 6)
    rois = jnp.array([[0, 1, 1, 4, 5]])
    return (jdnn.roi_align(y, rois, 2) * jdnn.roi_pool(y, rois, 2)).sum()


def main() -> None:
    x = jnp.asarray(normal(1, 10, 10, 4))
    for call in range(1, CALLS + 1):
        step(x).block_until_ready()
        if call in (1000, CALLS // 2, CALLS):
            print(f"after {call} steps: {resident_megabytes():.1f} MB")

    for route in ("pallas", "xla"):
        # The first round sets the allocator's high-water mark, so sizes must not grow after it.
        sizes = iter(np.random.default_rng(0).permutation(list(np.ndindex(12, 12))) + 5)
        for round_, clear in enumerate((True, False, True)):
            before = resident_megabytes()
            for size in itertools.islice(sizes, SHAPES):
                arrays = normal(1, *size, 64), normal(1, *size, 18), normal(3, 3, 64, 64)
                jdnn.deform_conv(*arrays, padding=1, implementation=route).block_until_ready()
                if clear:
                    jax.clear_caches()
            kept = (resident_megabytes() - before) / SHAPES
            if round_:
                state = "with jax.clear_caches() after each" if clear else "while JAX caches it"
                print(f"a new shape of deform_conv on {route!r} keeps {kept * 1e3:.0f} KB {state}")
            jax.clear_caches()


if __name__ == "__main__":
    main()
