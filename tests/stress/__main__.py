"""python -m tests.stress [first seed] [programs] [draws of data for each]

It exits with 0 only if every program is right.
"""

import collections
import sys

import jax

from jdnn.pallas.cpu.device import all_schedules
from tests.stress.check import check_program


def main(first=0, programs=500, draws=50):
    failures, counts = 0, collections.Counter()
    for seed in range(first, first + programs):
        try:
            counts.update(check_program(seed, draws))
        except Exception as error:
            failures += 1
            print(f"Seed {seed}: {error!r}", error.__cause__ or "", flush=True)
        done = seed + 1 - first
        if done % 25 == 0 or done == programs:
            print(f"{done} programs of {draws} cases, {failures} failed", flush=True)
            jax.clear_caches()
    print("Programs that took each schedule:", {name: counts[name] for name in all_schedules()})
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
