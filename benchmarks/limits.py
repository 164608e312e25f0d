"""Measures that compare jdnn with itself: post-ops, growth, and a long axis."""

import multiprocessing
import pathlib
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax

import jdnn
from benchmarks.contenders import JaxRunner
from benchmarks.detection import multiscale_roi_align, on_the_finest_level
from benchmarks.layers import POST_OPS
from benchmarks.measure import alternate, once
from benchmarks.peers import torch_runner
from benchmarks.tables import at_most, milliseconds, progress, table
from benchmarks.workload import Workload, normal

LONG_AXIS = 10_000_000


def post_ops(runs: int) -> None:
    """The time with post-ops, less that of reading their operand, over the time without them.

    Without them the result stays float32. Reading is PyTorch's sum of the operand, on all cores.
    """
    work = POST_OPS.make()
    operand = work.arrays[1]
    fused = JaxRunner(work, work.call, step=False)
    runners = {
        "with": fused,
        "without": fused.calling(lambda x, _: jdnn.resample(x, operand.shape[2:])),
        "reading": torch_runner(lambda operand: operand.sum(), [operand]),
    }
    for runner in runners.values():
        runner()
    timings = [alternate(list(runners.items()), rounds=7) for _ in range(runs)]
    seconds = [[run[name].seconds for name in runners] for run in timings]
    ratio = statistics.median((with_ - reading) / without for with_, without, reading in seconds)
    times = (milliseconds(statistics.median(column)) for column in zip(*seconds, strict=True))
    table(
        "Layer | With post-ops, ms | Without, ms | Reading the operand, ms | Ratio | Limit",
        [[POST_OPS.name, *times, *at_most(ratio, 1.15)]],
    )


def pyramid(runs: int) -> None:
    """`multiscale_roi_align` over `roi_align` of the same boxes on the finest level."""
    work = multiscale_roi_align(1000)
    levels = JaxRunner(work, work.call, step=False)
    runners = {"levels": levels, "one": levels.calling(on_the_finest_level)}
    for runner in runners.values():
        runner()
    timings = [alternate(list(runners.items())) for _ in range(runs)]
    seconds = [[run[name].seconds for name in runners] for run in timings]
    ratio = statistics.median(several / one for several, one in seconds)
    times = (milliseconds(statistics.median(column)) for column in zip(*seconds, strict=True))
    table(
        "4 levels, ms | The finest alone, ms | Temporaries, MB | Ratio | Limit",
        [[*times, f"{levels.temporary_bytes() / 1e6:.1f}", *at_most(ratio, 1.5)]],
    )


def growth(makers: Mapping[str, Callable[[int], Workload]], passes: list[str], runs: int) -> None:
    """Memory is the results and XLA's temporary buffers."""
    rows = []
    for name, make in makers.items():
        works = make(1), make(10)
        for kind in passes:
            runners = [JaxRunner(work, work.call, kind == "step") for work in works]
            small, large = (sum(y.nbytes for y in r()) + r.temporary_bytes() for r in runners)
            timings = [alternate(list(enumerate(runners))) for _ in range(runs)]
            slower = statistics.median(run[1].seconds / run[0].seconds for run in timings)
            verdict = at_most(max(slower, large / small), 12)[1]
            rows.append([name, kind, f"{slower:.1f}x", f"{large / small:.1f}x", verdict])
            progress(f"growth of {'; '.join(rows[-1])}")
    table("Grown 10x | Pass | Time | Memory | Limit", rows)


def long_axis(runs: int) -> None:
    """Each run is a new process, whose peak memory is then its own. It needs Linux."""
    rows = []
    for route in ("pallas", "xla"):
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as processes:
            measures = zip(*processes.map(_resample_audio, [route] * runs), strict=True)
        short, long, call, peak, ratio = map(statistics.median, measures)
        figures = f"{short:.2f}", f"{long:.2f}", milliseconds(call), f"{peak / 1e6:.0f}"
        rows.append([route, *figures, *at_most(ratio, 4)])
        progress(f"long axis on {'; '.join(rows[-1])}")
    table(
        f"Route | Compiling {LONG_AXIS // 100:,} samples, s | Compiling {LONG_AXIS:,}, s | Call, ms"
        " | Peak MB | Over input and output | Limit",
        rows,
    )


def _resample_audio(route: str) -> list[float]:
    """From 44.1 to 48 kHz. The shortest axis only warms the compilers up."""
    compile_seconds = []
    for length in (LONG_AXIS // 1000, LONG_AXIS // 100, LONG_AXIS):
        resident = _memory("VmRSS")
        x = jax.device_put(normal(1, length, 1))
        call = jax.jit(partial(jdnn.resample, size=length * 160 // 147, implementation=route))
        start = time.perf_counter()
        compiled = call.lower(x).compile()
        compile_seconds.append(time.perf_counter() - start)
        timing, (y,) = once(lambda f=compiled, x=x: [f(x).block_until_ready()])
    peak = _memory("VmHWM") - resident
    return [*compile_seconds[1:], timing.seconds, peak, peak / (x.nbytes + y.nbytes)]


def _memory(field: str) -> int:
    """In bytes: VmRSS is what the process holds, and VmHWM the most that it has held."""
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", status)[0])
