"""Times the CPU's choices against their alternatives. Ratios are times over the default's.

python -m benchmarks.planning schedules             each rival schedule, on every layer
python -m benchmarks.planning threads conv          the convolutions, planned for 32 threads
python -m benchmarks.planning constants DCNv2 --names deform_conv.
"""

import argparse
import importlib
import pkgutil
import re
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from unittest import mock

import numpy as np

from benchmarks.contenders import JaxRunner
from benchmarks.layers import LAYERS
from benchmarks.planning.builds import Build, against_the_first, build
from benchmarks.tables import milliseconds, progress, table
from jdnn.pallas.cpu import tuning

# The default may take this much longer than its best rival.
SCHEDULE_LIMIT = 1.15
# A layer of over so many seconds gives each of so many threads work, at this cost.
LONG_LAYER, THREADS, PROCESSOR_LIMIT = 0.005, 32, 1.25

Builder = Callable[..., Build]
Rows = Iterator[list[str]]


def schedules(make: Builder, options: argparse.Namespace) -> Rows:
    default = make()
    if default.rivals:
        rivals = [make(forced=(name,)) for name in default.rivals]
        seconds, ratios = against_the_first([default, *rivals], options.runs)
        listed = ", ".join(f"{k} {v:.2f}" for k, v in zip(default.rivals, ratios, strict=True))
        verdict = "missed" * (min(ratios) * SCHEDULE_LIMIT < 1)
        yield [milliseconds(seconds), ", ".join(default.taken), listed, verdict]


def threads(make: Builder, options: argparse.Namespace) -> Rows:
    """Both plans run on this machine's cores, so it is their processor times that compare."""
    few, many = make(), make(threads=THREADS)
    seconds, (ratio,) = against_the_first([few, many], options.runs, "processor_seconds")
    pairs = zip(few.run(), many.run(), strict=True)
    faults = {
        "bits differ": any(np.asarray(a).tobytes() != np.asarray(b).tobytes() for a, b in pairs),
        "few points": seconds > LONG_LAYER and any(points < THREADS for _, points in many.grids),
        "more work": seconds > LONG_LAYER and ratio > PROCESSOR_LIMIT,
    }
    grids = ", ".join(f"{name} {points}" for name, points in many.grids)
    yield [milliseconds(seconds), grids, f"{ratio:.2f}", ", ".join(filter(faults.get, faults))]


def constants(make: Builder, options: argparse.Namespace) -> Rows:
    """Those that change the layer's code when they are halved or doubled."""
    default = make()
    for label, module, name in tuned_constants():
        if re.search(options.names, label):
            value, builds = getattr(module, name), []
            for factor in (0.5, 2):
                with mock.patch.object(module, name, type(value)(value * factor) or value):
                    builds.append(make())
            if any(each.code != default.code for each in builds):
                seconds, ratios = against_the_first([default, *builds], options.runs)
                yield [milliseconds(seconds), label, *(f"{ratio:.2f}" for ratio in ratios)]


def tuned_constants() -> Iterator[tuple[str, ModuleType, str]]:
    for area in pkgutil.iter_modules(tuning.__path__):
        module = importlib.import_module(f"{tuning.__name__}.{area.name}")
        yield from (
            (f"{area.name}.{name}", module, name) for name in vars(module) if name.isupper()
        )


CHECKS = {
    "schedules": (schedules, "Taken | Rivals | Verdict"),
    "threads": (threads, "Grid points | Processor time | Verdict"),
    "constants": (constants, "Constant | Halved | Doubled"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.planning",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("check", choices=CHECKS)
    add("patterns", nargs="*", help="regular expressions that choose layers by name, in any case")
    add("--names", default="", help="a regular expression that chooses constants")
    add("--pass", dest="only", choices=("forward", "step"), help="time only this pass")
    add("--runs", type=int, default=1, help="report medians over this many runs")
    options = parser.parse_intermixed_args()
    (check, headings), rows = CHECKS[options.check], []
    for layer in LAYERS:
        # A model's calls take no `implementation`.
        is_chosen = any(re.search(p, layer.name, re.I) for p in options.patterns or [""])
        if not is_chosen or layer.name.startswith("model"):
            continue
        work = layer.make()
        for kind in ["forward", "step"][: 1 + bool(work.gradients)]:
            if options.only in (None, kind):
                make = partial(build, work, JaxRunner(work, work.call, kind == "step"))
                for cells in check(make, options):
                    rows.append([layer.name, kind, *cells])
                    progress("; ".join(rows[-1]))
    table(f"Layer | Pass | ms | {headings}", rows)


if __name__ == "__main__":
    main()
