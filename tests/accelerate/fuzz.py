"""python -m tests.accelerate.fuzz [first seed] [programs]

It prints each program that `accelerate` gets wrong, and exits with 0 only if there is none.
"""

import collections
import sys
import traceback

import jax

import jdnn
from tests.accelerate.judge import assert_means_the_same, kernels_in
from tests.accelerate.programs import Program

# The library that XLA calls for `min` and `max` loses some NaN, depending on where they lie. So a
# hostile draw is judged again without it. jdnn's kernels stay the same.
_NO_LIBRARY = {"xla_cpu_experimental_ynn_fusion_type": ""}


def check_program(seed):
    """Returns what is worth counting. One program in three also meets NaN and infinities."""
    program = Program.of(seed)
    plain, took_xla = program.function(lambda function: function), False
    draws = [program.draw(seed, is_hostile) for is_hostile in (False, True)[: 1 + (seed % 3 == 0)]]
    stage = "compiling"
    try:
        lowered = jax.jit(program.function(jdnn.accelerate)).lower(*draws[0])
        compiled = lowered.compile()
        for is_hostile, args in enumerate(draws):
            stage = f"draw({seed}, is_hostile={bool(is_hostile)})"
            try:
                took_xla |= assert_means_the_same(compiled(*args), plain, *args)
            except AssertionError:
                if not is_hostile:
                    raise
                assert_means_the_same(lowered.compile(_NO_LIBRARY)(*args), plain, *args)
                took_xla = True
    except Exception as error:
        error.add_note(f"Program.of({seed}), {stage}:\n{program}")
        raise
    return {"reached jdnn's kernels": kernels_in(lowered) > 0, "needed XLA's results": took_xla}


def main(first=0, programs=2000):
    counts = collections.Counter(failed=0)
    for done, seed in enumerate(range(first, first + programs), 1):
        try:
            counts.update(check_program(seed))
        except Exception as error:
            counts["failed"] += 1
            limit = 0 if isinstance(error, AssertionError) and error.args else -4
            print(f"Seed {seed}:", *traceback.format_exception(error, limit=limit), flush=True)
        if done % 25 == 0 or done == programs:
            print(
                f"{done} programs:",
                ", ".join(f"{n:d} {what}" for what, n in counts.items()),
                flush=True,
            )
            jax.clear_caches()
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
