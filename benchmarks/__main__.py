"""Prints the tables of docs/performance.md. Progress goes to standard error."""

import argparse
import importlib.metadata
from collections.abc import Callable

from benchmarks import binary, decoding, detection, sampling
from benchmarks.measure import (
    BUILTIN,
    CHANNELS_FIRST,
    JDNN,
    XLA,
    JaxRunner,
    Result,
    alternate,
    machine_rates,
    measure,
)
from benchmarks.tables import milliseconds, progress, table
from benchmarks.workload import Case, Workload
from jdnn.pallas.cpu.machine import Cpu

FAMILIES = detection, decoding, binary, sampling
LIBRARIES = ("jax", "torch", "torchvision", "openvino", "onnxruntime")


def ratio_cells(result: Result, goal: float) -> list[str]:
    ours, peers = result.timings[JDNN].seconds, sorted(result.peers.items(), key=lambda p: p[1])
    ratio = peers[0][1] / ours
    return [
        milliseconds(ours),
        ", ".join(f"{name} {milliseconds(seconds)}" for name, seconds in peers),
        f"**{ratio:.2f}x**" if ratio < 10 else f"**{ratio:.1f}x**",
        f"{goal:g}x" + ("" if ratio >= goal else ", missed"),
    ]


def detail_cells(result: Result) -> list[str]:
    ours, others = result.timings[JDNN], map(result.timings.get, (CHANNELS_FIRST, XLA, BUILTIN))
    return [
        *(milliseconds(timing.seconds) if timing else "" for timing in others),
        f"{result.first_call:.1f}",
        f"{result.temporary_bytes / 1e6:.1f}",
        f"{ours.faults:.0f}",
        f"{ours.seconds / result.floor:.1f}",
    ]


def compare(cases: list[Case], brief: bool) -> None:
    ratios, details = [], []
    for number, case in enumerate(cases, 1):
        work = case.make()
        for kind, goal in [("forward", case.forward), ("step", case.step)][
            : 1 + bool(work.gradients)
        ]:
            result = measure(work, step=kind == "step", brief=brief)
            ratios.append([case.name, kind, *ratio_cells(result, goal)])
            details.append([case.name, kind, *detail_cells(result)])
            progress(f"[{number}/{len(cases)}] {'; '.join(ratios[-1])}")
    table("Workload | Pass | jdnn, ms | Peers, ms | Ratio | Goal", ratios)
    table(
        "Workload | Pass | Channels-first, ms | XLA route, ms | JAX's own, ms | First call, s"
        " | Temporary MB | Page faults | Time / floor",
        details,
    )


def growth(name: str, make: Callable[[int], Workload], base: int) -> list[str]:
    progress(f"growth of {name}")
    works, cells = {"small": make(base), "large": make(10 * base)}, [name]
    for step in (False, True):
        if step and not works["small"].gradients:
            return [*cells, "", ""]
        runners = {size: JaxRunner(work, work.call, step) for size, work in works.items()}
        memory = {k: r.temporary_bytes() + sum(y.nbytes for y in r()) for k, r in runners.items()}
        timings = alternate(list(runners.items()))
        cells.append(f"{timings['large'].seconds / timings['small'].seconds:.1f}x")
        cells.append(f"{memory['large'] / memory['small']:.1f}x")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="run the workloads whose names contain any of these"
    )
    parser.add_argument("--brief", action="store_true", help="only jdnn's default and the peers")
    parser.add_argument("--base", type=int, default=1, help="start growth at this multiple")
    options = parser.parse_args()

    def chosen(name: str) -> bool:
        return not options.only or any(part in name for part in options.only)

    cpu, (flops, bandwidth) = Cpu.host(), machine_rates()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in LIBRARIES)
    print(
        f"{cpu.threads} threads of {cpu.target.cpu} with {8 * cpu.target.vector_bytes}-bit vectors:"
        f" {flops / 1e9:.0f} GFLOP/s in a product, {bandwidth / 1e9:.0f} GB/s in a copy.\n"
        f"{versions}."
    )
    compare(
        [case for family in FAMILIES for case in family.CASES if chosen(case.name)], options.brief
    )
    if not options.brief:
        makers = [item for family in FAMILIES for item in family.GROWTH.items() if chosen(item[0])]
        table(
            "Grown 10x | Forward time | Forward memory | Step time | Step memory",
            [growth(*item, options.base) for item in makers],
        )


if __name__ == "__main__":
    main()
