"""Prints the tables of whole models in docs/performance.md. Progress goes to standard error.

python -m benchmarks.whole --runs 3 --torch-compile         everything
python -m benchmarks.whole mobile u-net --passes one,step   some models and passes
python -m benchmarks.whole norm --only jdnn,torch           without plain JAX, and so unchecked
"""

import argparse
import re
import statistics
from collections.abc import Collection

from benchmarks.tables import at_least, at_most, milliseconds, progress, table
from benchmarks.whole.models import NORMS, SMALL, WHOLE, passes, program
from benchmarks.whole.race import COMPILED, JDNN, OPENVINO, PLAIN, TORCH, Result, race

CONTENDERS = {"plain": PLAIN, "jdnn": JDNN, "torch": TORCH, "openvino": OPENVINO}
PASSES = {"one": "1 image", "eight": "8 images", "forward": "inference", "step": "training"}
PEERS = TORCH, OPENVINO

# The result of each model and pass.
Results = dict[tuple[str, str], Result]


def print_times(
    results: Results, names: list[str], peers: Collection[str], goals: tuple[float, float]
) -> None:
    """`goals` are the least ratios, for inference and for training."""
    chosen = {key: result for key, result in results.items() if key[0] in names}
    ran = {name for result in chosen.values() for name in result.medians}
    columns = [name for name in (PLAIN, JDNN, *PEERS, COMPILED) if name in ran]
    rows = []
    for (name, kind), result in chosen.items():
        medians, ratio = result.medians, result.ratio(peers)
        times = (milliseconds(medians[c].seconds) if c in medians else "" for c in columns)
        verdict = at_least(ratio, goals[kind == "step"]) if ratio else ["", ""]
        rows.append([name, PASSES[kind], *times, *verdict])
    table(f"Model | Pass | {''.join(f'{c}, ms | ' for c in columns)}Ratio | Goal", rows)


def print_summaries(results: Results) -> None:
    """The whole models' mean ratios, and their times to the first result."""
    means, firsts, totals = [], [], []
    for is_step, label, goal, limit in (False, "inference", 1.25, 4), (True, "training", 1.6, 2.5):
        chosen = {k: r for k, r in results.items() if k[0] in WHOLE and (k[1] == "step") == is_step}
        if ratios := list(filter(None, (result.ratio(PEERS) for result in chosen.values()))):
            means.append([label, *at_least(statistics.geometric_mean(ratios), goal)])
        both = {key: r.first for key, r in chosen.items() if {PLAIN, JDNN} <= r.first.keys()}
        for (name, kind), first in both.items():
            seconds = (f"{first[c]:.1f}" if c in first else "" for c in (PLAIN, JDNN, COMPILED))
            firsts.append([name, PASSES[kind], *seconds])
        if both:
            plain, ours = (sum(first[c] for first in both.values()) for c in (PLAIN, JDNN))
            totals.append([label, f"{plain:.1f}", f"{ours:.1f}", *at_most(ours / plain, limit)])
    table("Pass | Geometric mean | Goal", means)
    table(f"First result | Pass | {PLAIN}, s | {JDNN}, s | {COMPILED}, s", firsts)
    table(f"First results in all | {PLAIN}, s | {JDNN}, s | Ratio | Limit", totals)


def summary(result: Result) -> str:
    return "; ".join(
        f"{name} {milliseconds(timing.seconds)} ms, {timing.faults:.0f} faults"
        + (f", first {result.first[name]:.1f} s" if name in result.first else "")
        for name, timing in result.medians.items()
    )


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.whole",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    def add_list(flag: str, known: Collection[str]) -> None:
        def some(text: str) -> list[str]:
            if not set(text.split(",")) <= set(known):
                raise argparse.ArgumentTypeError(f"choose among {','.join(known)}")
            return text.split(",")

        parser.add_argument(flag, type=some, default=list(known), help=f"of {','.join(known)}")

    add = parser.add_argument
    add("patterns", nargs="*", help="regular expressions that choose models by name, in any case")
    add_list("--passes", PASSES)
    add_list("--only", CONTENDERS)
    add("--torch-compile", action="store_true", help="also time torch.compile's training step")
    add("--runs", type=int, default=1, help="report medians over this many runs")
    add("--turn", type=float, default=0.2, help="the seconds of a contender's turn")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")

    names = [*WHOLE, *SMALL, *NORMS]
    options.programs = [
        (name, kind)
        for name in names
        if any(re.search(pattern, name, re.I) for pattern in options.patterns or [""])
        for kind in passes(name)
        if kind in options.passes
    ]
    if not options.programs:
        parser.error(f"no model has such a name and pass; the names are {', '.join(names)}")
    options.only = [CONTENDERS[name] for name in options.only] + [COMPILED] * options.torch_compile
    return options


def main() -> None:
    options, results = parse(), {}
    for name, kind in options.programs:
        results[name, kind] = race(program(name, kind), options.only, options.runs, options.turn)
        progress(f"{name}, {PASSES[kind]}: {summary(results[name, kind])}")
    print_times(results, WHOLE, PEERS, (1, 1.2))
    print_summaries(results)
    print_times(results, SMALL, [PLAIN], (0.95, 0.95))
    print_times(results, NORMS, PEERS, (1.5, 1.5))


if __name__ == "__main__":
    main()
