"""The suite's own checks fail when they should."""

import itertools
from unittest import mock

import jax
import numpy as np
import pytest

import jdnn
from jdnn.pallas.cpu.device import Cpu
from tests.forcing import forced_schedules_must_run
from tests.rounding import assert_close, assert_close_to_reference
from tests.stress.__main__ import main as stress
from tests.stress.programs import Program
from tests.support import HOST, assert_gradients_match, normal


def test_a_misspelt_schedule_is_an_error():
    with pytest.raises(ValueError, match=r"no schedule is called 'vinograd'.*'winograd'"):
        Cpu(HOST, 1, forced=("vinograd",))


def test_a_forced_schedule_that_cannot_run_is_a_failure():
    cpu = Cpu(HOST, 1, forced=("winograd",))
    with forced_schedules_must_run():
        cpu.choose("direct", ["direct", "winograd"])
    pointwise = jax.jit(lambda x, weight: jdnn.conv(x, weight, implementation=cpu))
    with pytest.raises(AssertionError, match=r"winograd.* forced"), forced_schedules_must_run():
        pointwise.lower(np.ones((1, 2, 2, 1), "f"), np.ones((1, 1, 1, 1), "f"))


def test_an_outlier_excuses_no_other_element():
    def differences(x):
        return np.diff(np.float64(x))

    x = normal(50)
    x[0], x[20] = 1e9, x[21]
    right = np.float32(differences(x))
    right[20] = 1e-7  # Its terms cancel.
    wrong = right + np.float32(1e-3) * (np.arange(49) == 30)
    assert_close(right, differences(x))
    assert_close_to_reference(right, differences, [x])
    with pytest.raises(AssertionError, match="1 of 49"):
        assert_close(wrong, differences(x))
    with pytest.raises(AssertionError, match="1 of 49"):
        assert_close_to_reference(wrong, differences, [x])


def test_terms_of_zero_allow_no_error():
    with pytest.raises(AssertionError, match="1 of 2"):
        assert_close_to_reference(np.float32([1, 1e-12]), np.negative, [np.float32([-1, 0])])


def test_a_large_gradient_excuses_no_other():
    x, cotangent = normal(50), normal(50, seed=1)
    cotangent[0] = 1e4
    wrong = -cotangent + np.float32(0.05) * (np.arange(50) == 30)
    assert_gradients_match([-cotangent], cotangent, np.negative, [x], [0])
    with pytest.raises(AssertionError):
        assert_gradients_match([wrong], cotangent, np.negative, [x], [0])


@pytest.mark.slow
def test_the_status_of_the_stress_run_tells_right_from_wrong():
    programs, forward = enumerate(map(Program.of, itertools.count())), Program.forward
    seed = next(k for k, p in programs if (p.call.name, p.dtype) == ("conv", np.float32))

    def slightly_wrong(program, *arrays):
        return forward(program, *arrays) * (1 if program.route == "xla" else 1.0005)

    assert not stress(seed, programs=1, draws=3)
    with mock.patch.object(Program, "forward", slightly_wrong):
        assert stress(seed, programs=1, draws=3)
