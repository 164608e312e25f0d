"""Runs on the emulated processor, and stores what each operator's compiled kernels give.

python -m tests.arm.emulated folder [forward | both]
"""

import pathlib
import sys

import jax
import llvmlite.binding as llvm
import numpy as np

from tests.examples import ONE_OF_EACH
from tests.support import step

# Under emulation, one takes about 20 s to trace and compile. The pyramid runs roi_align's kernels.
OPERATORS = {name: each for name, each in ONE_OF_EACH.items() if name != "multiscale_roi_align"}


def results(example, route, passes):
    """The value, and then any gradients."""
    if passes == "forward" or not example.wrt:
        return [example.on(route)(*example.arrays)]
    y, _, gradients = step(example.on(route), example.arrays, example.wrt)
    return [y, *gradients]


def main(folder, passes):
    # Most of XLA's own code generation. This leaves jdnn's as it is.
    jax.config.update("jax_disable_most_optimizations", True)
    print(llvm.get_host_cpu_name())
    for name, example in OPERATORS.items():
        print(name, file=sys.stderr, flush=True)  # An illegal instruction leaves no traceback.
        np.savez(pathlib.Path(folder, name), *results(example, "pallas", passes))


if __name__ == "__main__":
    main(*sys.argv[1:])
