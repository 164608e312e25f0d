"""Tests both routes on a GPU, then times every operator there beside PyTorch and torchvision.

It installs nothing, and stops when its eight minutes are up. With --rehearse it runs on a CPU
instead, at small sizes, with the GPU's kernels and XLA forms compiled for that.
"""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import os
import signal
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

from benchmarks import binary, convolution, detection, instances, resampling, sampling
from benchmarks.contenders import JaxRunner, checked_entries, cotangent
from benchmarks.measure import alternate
from benchmarks.peers import Runner, torch_runner
from benchmarks.tables import milliseconds, progress, table
from benchmarks.workload import PLAIN, Workload
from jdnn.pallas import llvm
from jdnn.pallas.gpu.device import Gpu
from jdnn.primitive.form import Accelerator, Route

HAVE_KERNELS = {
    "deform_attention",
    "deform_conv",
    "grid_sample",
    "multiscale_roi_align",
    "resample",
    "roi_align",
    "roi_pool",
}
# No row starts after the limit, which leaves the last one half a minute.
LIMIT_SECONDS, TEST_SECONDS = 450, 200
# Those that matter most come first, in case time runs out.
TESTS = [
    "tests/pallas/gpu",
    "tests/xla/test_accelerator.py",
    *(f"tests/rules/test_{rule}.py" for rule in ("hostile_boxes", "types", "layouts")),
    "tests/ops",
]
REHEARSED_TESTS = ["tests/pallas/gpu/test_values.py", "-k", "resample"]
# Relative to the result's norm. TF32 and bfloat16 stay well within it.
LARGEST_ERROR = 2e-2


def workloads(full: bool) -> dict[str, Callable[[], Workload]]:
    """A name starts with its operator. Full sizes exceed an H100's cache."""
    n, side, c, boxes = (8, 128, 256, 4096) if full else (1, 34, 8, 4)
    maps, half = (n, side, side, c), (n, side // 2, side // 2, c)
    return {
        "deform_conv": partial(convolution.deform_conv, half, c),
        "roi_align": partial(detection.roi_align, maps, boxes),
        "roi_align, adaptive": partial(detection.roi_align, maps, boxes, ratio=0),
        "multiscale_roi_align": partial(detection.multiscale_roi_align, boxes),
        "roi_pool": partial(detection.roi_pool, maps, boxes),
        "grid_sample": partial(sampling.grid_sample, maps),
        "grid_sample, RGB": partial(
            sampling.grid_sample, (n, 8 * side, 8 * side, 3), sampling.flow
        ),
        "deform_attention": partial(sampling.deform_attention, sampling.PIXELS if full else 2),
        "resample": partial(resampling.resample, half, (side, side)),
        "resample, post-ops": partial(resampling.resample_with_post_ops, half, (side, side)),
        "conv": partial(convolution.conv, half, c, 3, 1, 1),
        "conv_transpose": partial(convolution.conv_transpose, half, c // 2, 4, 2, 1),
        "nms": partial(instances.nms, 4750, 1000),
        "paste_masks": partial(instances.paste_masks, 100 if full else 2),
        "resize_image": partial(resampling.photos, 8 if full else 1, 224),
        "binarize": partial(binary.binarize, maps),
        "binary_conv": partial(binary.binary_conv, half, c),
    }


def run_tests(chosen: list[str], workers: int) -> str:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", str(workers), *chosen]
    with subprocess.Popen(command, start_new_session=True) as tests:
        try:
            return "FAILED" if tests.wait(TEST_SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            tests.send_signal(signal.SIGINT)  # So that it reports on those that did run.
            time.sleep(10)
            return f"DID NOT FINISH in {TEST_SECONDS} s"
        finally:
            if tests.returncode is None:  # Its workers too, or they would disturb the timings.
                os.killpg(tests.pid, signal.SIGKILL)


def in_half_type(work: Workload, dtype: Any, *, everything: bool = False) -> Workload:
    """jdnn keeps boxes and locations in float32. PyTorch needs one type for `everything`."""
    data = [k for k, kind in enumerate(work.kinds) if kind != PLAIN] or [0]

    def cast(k: int, array: np.ndarray) -> np.ndarray:
        is_cast = array.dtype == np.float32 and (everything or k in data)
        return array.astype(dtype) if is_cast else array

    return dataclasses.replace(work, arrays=[cast(*pair) for pair in enumerate(work.arrays)])


def torch_runners(work: Workload, step: bool, device: str) -> list[Runner]:
    """PyTorch in each memory format, with the TF32 products and tuned cuDNN that JAX has."""
    if not work.torch or not importlib.util.find_spec("torchvision"):
        return []
    import torch

    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    torch.cuda.empty_cache()
    backward = {"gradients": work.gradients, "cotangent": cotangent(work)} if step else {}
    make = partial(torch_runner, work.torch, work.arrays, device=device, **backward)
    return [make(channels_last=last) for last in {False, work.torch_has_channels_last}]


def worst_error(runners: list[Runner]) -> float:
    """Of the others from the first."""
    expected, *others = (checked_entries(runner, runner()) for runner in runners)
    pairs = [pair for entries in others for pair in zip(entries, expected, strict=True)]
    errors = [np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs]
    return float(np.max(errors, initial=0))


def compare(
    work: Workload, half: bool, step: bool, routes: dict[str, Route], device: str
) -> dict[str, str]:
    """A row's cells, by heading."""
    first = JaxRunner(in_half_type(work, jnp.bfloat16) if half else work, work.call, step)
    ours = {k: first.calling(partial(work.call, implementation=v)) for k, v in routes.items()}
    with ThreadPoolExecutor() as pool:  # They compile at once.
        sizes = list(pool.map(JaxRunner.temporary_bytes, ours.values()))
    # torchvision has no bfloat16 kernels. Its boxes in float16 are too coarse to compare results.
    # On a CPU, PyTorch 2.14 crashes in the float16 gradient of grid_sample.
    theirs = in_half_type(work, np.float16, everything=True) if half and device == "cuda" else work
    peers = torch_runners(theirs, step, device)
    error = worst_error([*ours.values(), *([] if half else peers[:1])])
    timings = alternate([*ours.items(), *(("PyTorch", peer) for peer in peers)], turn_seconds=0.02)
    cells = {name: milliseconds(timing.seconds) for name, timing in timings.items()}
    if peers:
        best = min(timings[name].seconds for name in ours)
        cells["Best ratio"] = f"{timings['PyTorch'].seconds / best:.2f}x"
    cells["Temporary MB"] = ", ".join(f"{size / 1e6:.0f}" for size in sizes)
    return cells | {"Error": f"{error:.0e}" + ("" if error <= LARGEST_ERROR else " FAILED")}


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("only", nargs="*", help="time the workloads whose names have any of these")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument(
        "--teams",
        nargs="+",
        type=int,
        choices=[1, 2, 4, 8, 16, 32],
        default=[Gpu().team],
        help="time the kernels with each of these numbers of threads to a pixel",
    )
    options = parser.parse_args()
    if not options.rehearse and jax.default_backend() != "gpu":
        parser.error("JAX sees no GPU; --rehearse runs without one")
    if options.only and not any(part in name for part in options.only for name in workloads(True)):
        parser.error(f"no workload is named so; there are: {'; '.join(workloads(True))}")
    return options


def main() -> int:
    start = time.monotonic()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share it.
    options = read_options()
    if options.rehearse:
        jax.config.update("jax_disable_most_optimizations", True)
        target, device, tests = llvm.host_target().as_gpu(), "cpu", (REHEARSED_TESTS, 1)
    else:
        target, device, tests = llvm.CUDA, "cuda", (TESTS, min(os.cpu_count() or 1, 14))
    outcome = "skipped" if options.no_tests else run_tests(*tests)

    kernels = {f"Kernels, team {team}": Gpu(target, team) for team in options.teams}
    chosen = {
        name: functools.cache(make)
        for name, make in workloads(not options.rehearse).items()
        if not options.only or any(part in name for part in options.only)
    }
    rows = []
    for half, name, step in itertools.product((False, True), chosen, (False, True)):
        operator = name.split(",")[0]
        if half and operator not in (*HAVE_KERNELS, "conv", "conv_transpose"):
            continue
        row = {"Workload": name, "Type": "bfloat16" if half else "float32"}
        row["Pass"] = "step" if step else "forward"
        routes = {"XLA": Accelerator()} | (kernels if operator in HAVE_KERNELS else {})
        try:
            if time.monotonic() - start > LIMIT_SECONDS and not options.rehearse:
                row["Error"] = "out of time"
            elif step and not chosen[name]().gradients:
                continue
            else:
                row |= compare(chosen[name](), half, step, routes, device)
        except (RuntimeError, ValueError) as error:  # One failure must not cost the other rows.
            row["Error"] = f"FAILED: {str(error).splitlines()[0]}"
        rows.append(row)
        progress("; ".join(f"{heading}: {cell}" for heading, cell in row.items()))

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}. Tests {outcome}. Times in ms.")
    headings = ["Workload", "Type", "Pass", "PyTorch", "XLA", *kernels]
    headings += ["Best ratio", "Temporary MB", "Error"]
    table(" | ".join(headings), [[row.get(heading, "") for heading in headings] for row in rows])
    return int(outcome not in ("passed", "skipped") or any("FAILED" in r["Error"] for r in rows))


if __name__ == "__main__":
    sys.exit(main())
