"""python -m tests.stress [first seed] [programs] [draws of data for each]"""

import collections
import sys
from unittest import mock

import jax

from jdnn.pallas.llvm import origin
from tests.stress.check import check_program
from tests.stress.programs import SCHEDULES


def main(first=0, programs=500, draws=50):
    failures, taken = 0, collections.Counter()
    for seed in range(first, first + programs):
        with mock.patch.object(origin, "note_schedule") as noted:
            try:
                check_program(seed, draws)
            except Exception as error:
                failures += 1
                print(f"Seed {seed}: {error!r}", error.__cause__ or "", flush=True)
        taken.update({str(call.args[0]) for call in noted.call_args_list})
        done = seed + 1 - first
        if done % 25 == 0 or done == programs:
            print(f"{done} programs of {draws} cases, {failures} failed", flush=True)
            jax.clear_caches()
    print("Programs that took each schedule:", {name: taken[name] for name in SCHEDULES})
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
