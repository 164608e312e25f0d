"""Seeded random calls. `make stress` runs many more."""

import signal
import subprocess
import sys

import pytest

import jdnn
from tests import reference
from tests.random_calls import MAKERS, Data, random_call
from tests.stress.check import check_program
from tests.stress.programs import GUARDED_CPU, WITH_GPU_KERNELS
from tests.support import GUARDED_GPU, assert_matches_reference, cpu_only


def seeds(count, first=0, keep=lambda name: True):
    chosen = [s for s in range(first, first + count * len(MAKERS)) if keep(random_call(s).name)]
    return pytest.mark.parametrize(
        "seed", chosen, ids=lambda seed: f"{random_call(seed).name}-{seed}"
    )


@seeds(2)
@pytest.mark.slow
def test_values_and_gradients_against_the_reference(seed):
    call = random_call(seed)
    assert_matches_reference(call.on(jdnn), call.on(reference), call.draw(Data(seed)), call.wrt)


@pytest.mark.exhaustive
@seeds(2, first=2 * len(MAKERS))
def test_further_values_against_the_reference(seed):
    call = random_call(seed)
    assert_matches_reference(call.on(jdnn), call.on(reference), call.draw(Data(seed)))


@pytest.mark.slow
@cpu_only
@seeds(1, first=900)
def test_hostile_data_against_guard_pages(seed):
    check_program(seed, draws=10, route=GUARDED_CPU)


@pytest.mark.slow
@seeds(1, keep=lambda name: name in WITH_GPU_KERNELS)
def test_hostile_data_on_the_gpu_kernels(seed):
    check_program(seed, draws=6, route=GUARDED_GPU)


@pytest.mark.parametrize(("at_end", "offset"), [(True, 12), (False, -1)])
def test_the_guard_pages_catch_one_byte(at_end, offset):
    code = "import ctypes, numpy; from tests.guarded import guarded\n"
    code += (
        f"a = guarded(numpy.ones(3, 'f'), {at_end}); ctypes.string_at(a.ctypes.data + {offset}, 1)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert -done.returncode in (signal.SIGSEGV, signal.SIGBUS)
