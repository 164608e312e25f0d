"""Runs the test suite on a GPU, then times every operator there beside PyTorch and the XLA route.

It installs nothing, and stops measuring when its eight minutes are up. With --rehearse it runs on
a CPU instead, at small sizes, with the GPU kernels in Pallas's interpreter.
"""

import argparse
import dataclasses
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import binary, convolution, detection, resampling, sampling
from benchmarks.contenders import JaxRunner, cotangent
from benchmarks.measure import alternate
from benchmarks.peers import Runner, torch_runner
from benchmarks.tables import milliseconds, progress, table
from benchmarks.workload import PLAIN, Workload
from jdnn.pallas.gpu.device import Gpu

LIMIT_SECONDS, TEST_SECONDS = 465, 240
TILES = {
    "default": {},
    "small": {"gathered_points": 16, "channels": 32, "points": 32, "features": 64, "warps": 4},
    "large": {"gathered_points": 32, "channels": 128, "points": 128, "depth": 64},
}


def workloads(full: bool) -> dict[str, tuple[Callable[[], Workload], bool]]:
    """Each one's maker, and whether it has GPU kernels. Full sizes fill an H100 many times over."""
    n, side, c, boxes = (16, 128, 256, 8192) if full else (1, 34, 4, 3)
    maps, half = (n, side, side, c), (n, side // 2, side // 2, c)
    return {
        "deform_conv": (partial(convolution.deform_conv, half, c), True),
        "roi_align": (partial(detection.roi_align, maps, boxes), True),
        "roi_align adaptive": (partial(detection.roi_align, maps, boxes, ratio=0), True),
        "roi_pool max": (partial(detection.roi_pool, maps, boxes, "max"), True),
        "roi_pool bilinear": (partial(detection.roi_pool, maps, boxes, "bilinear"), True),
        "grid_sample": (partial(sampling.grid_sample, maps), True),
        "deform_attention": (
            partial(sampling.deform_attention, sampling.PIXELS if full else 2),
            True,
        ),
        "conv_transpose": (partial(convolution.conv_transpose, half, c // 2, 4, 2, 1), False),
        "resample": (partial(resampling.resample, half, (side, side)), False),
        "binarize": (partial(binary.binarize, maps), False),
        "binary_conv": (partial(binary.binary_conv, half, c), False),
    }


def run_tests(rehearse: bool) -> str:
    workers = str(min(os.cpu_count() or 1, 14))
    spread = ["-n", workers] if importlib.util.find_spec("xdist") else []
    chosen = ["-k", "test_values_and_gradients and gpu"] if rehearse else []
    try:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *spread, *chosen]
        return "failed" if subprocess.run(command, timeout=TEST_SECONDS).returncode else "passed"
    except subprocess.TimeoutExpired:
        return f"did not finish in {TEST_SECONDS} s"


def in_bfloat16(work: Workload, everything: bool) -> Workload:
    """jdnn keeps boxes and locations in float32. PyTorch needs one type for `everything`."""

    def cast(k: int, array: np.ndarray) -> np.ndarray:
        kept = array.dtype != np.float32 or (k == 1 and work.kinds[k] == PLAIN and not everything)
        return array if kept else array.astype(jnp.bfloat16)

    return dataclasses.replace(work, arrays=[cast(*pair) for pair in enumerate(work.arrays)])


def torch_runners(work: Workload, step: bool, device: str) -> tuple[list[tuple[str, Runner]], str]:
    """PyTorch in both memory formats, and its temporary MB. It lacks some types."""
    if not work.torch or not importlib.util.find_spec("torchvision"):
        return [], ""
    import torch

    backward = {"gradients": work.gradients, "cotangent": cotangent(work)} if step else {}
    make = partial(torch_runner, work.torch, work.arrays, device=device, **backward)
    runners = [("PyTorch", make(channels_last=last)) for last in (False, True)]
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        results = runners[0][1]()
    except RuntimeError as error:
        progress(f"  PyTorch cannot run this: {str(error).splitlines()[0]}")
        return [], ""
    if device != "cuda":
        return runners, ""
    temporary = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return runners, f"{temporary / 1e6:.0f}"


def compare(
    work: Workload, half: bool, step: bool, routes: dict[str, Any], device: str
) -> list[str]:
    ours = in_bfloat16(work, everything=False) if half else work
    first = JaxRunner(ours, partial(work.call, implementation="xla"), step)
    runners = {"xla": first}
    runners |= {k: first.calling(partial(work.call, implementation=v)) for k, v in routes.items()}
    with ThreadPoolExecutor() as pool:
        memory = dict(
            zip(runners, pool.map(JaxRunner.temporary_bytes, runners.values()), strict=True)
        )

    def size(array: jax.Array) -> jax.Array:
        return jnp.linalg.norm(array.astype(jnp.float32).ravel())

    expected = first()
    errors = [
        size(a - b) / size(b) for r in runners.values() for a, b in zip(r(), expected, strict=True)
    ]
    worst = float(jnp.stack(errors).max())
    peers, peer_memory = torch_runners(in_bfloat16(work, True) if half else work, step, device)
    timings = alternate([*runners.items(), *peers], rounds=3, turn_seconds=0.02)
    best = min(routes or runners, key=lambda name: timings[name].seconds)
    return [
        *(
            milliseconds(timings[k].seconds) if k in timings else ""
            for k in ("PyTorch", "xla", *TILES)
        ),
        f"{timings['PyTorch'].seconds / timings[best].seconds:.2f}x" if peers else "",
        f"{memory[best] / 1e6:.0f}",
        peer_memory,
        f"{worst:.0e}" + ("" if worst < 2e-2 else " FAILED"),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="time the workloads whose names contain any of these"
    )
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--no-tests", action="store_true")
    options, start = parser.parse_args(), time.monotonic()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share it.
    machine, device = Gpu, "cuda"
    if options.rehearse:
        from tests.support import InterpretedGpu

        machine, device = InterpretedGpu, "cpu"
    elif jax.default_backend() != "gpu":
        parser.error("JAX sees no GPU; --rehearse runs without one")

    tests, rows = "skipped" if options.no_tests else run_tests(options.rehearse), []
    for name, (make, has_kernels) in workloads(not options.rehearse).items():
        if options.only and not any(part in name for part in options.only):
            continue
        work, tiles = make(), list(TILES)[: 1 if options.rehearse else None] if has_kernels else []
        routes = {tile: machine(**TILES[tile]) for tile in tiles}
        for half, step in np.ndindex(2, 1 + bool(work.gradients)):
            row = [name, "bfloat16" if half else "float32", "step" if step else "forward"]
            try:
                late = time.monotonic() - start > LIMIT_SECONDS and not options.rehearse
                row += (
                    ["out of time"]
                    if late
                    else compare(work, bool(half), bool(step), routes, device)
                )
            except (RuntimeError, ValueError) as error:  # One failure must not cost the other rows.
                row.append(f"FAILED: {str(error).splitlines()[0]}")
            rows.append(row)
            progress("; ".join(row))
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}. Tests {tests}. Times are in ms.")
    headings = ["Workload | Type | Pass | PyTorch | XLA", *(f"Pallas, {tile}" for tile in TILES)]
    table(
        " | ".join([*headings, "Best ratio | Its temporary MB | PyTorch's | Error from XLA"]), rows
    )
    return int(tests not in ("passed", "skipped") or any("FAILED" in row[-1] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
