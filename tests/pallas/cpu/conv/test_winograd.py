from functools import partial

import jax
import numpy as np
import pytest

import jdnn
from jdnn import post_ops
from jdnn.geometry.winograd import transforms
from jdnn.pallas.cpu.device import Cpu
from tests import reference
from tests.pallas.cpu.conv.support import check_epilogue, check_step, exact_step, forcing, in_layout
from tests.support import CPU_MACHINES, HOST, assert_close, cpu_only, normal

pytestmark = cpu_only


@pytest.mark.parametrize(
    ("outputs", "taps"), [(2, 2), (3, 2), (4, 2), (5, 2), (2, 3), (3, 3), (4, 3)]
)
def test_the_transforms_make_a_correlation(outputs, taps):
    pixels, filters = np.float64(normal(outputs + taps - 1)), np.float64(normal(taps))
    b, g, a = transforms(outputs, taps)
    np.testing.assert_allclose(a @ ((g @ filters) * (b @ pixels)), np.correlate(pixels, filters))


def test_3x3_in_ragged_groups_and_strips():
    x, weight = normal(2, 11, 38, 2 * 35), normal(3, 3, 35, 2 * 70)
    check_step(forcing("winograd"), jdnn.conv, x, weight, padding=(1, 2), groups=2)


@pytest.mark.slow
def test_4x4_transposed_channels_first():
    x, weight = normal(3, 9, 13, 19), normal(4, 4, 21, 19)
    options = {"layout": "channels_first", "stride": 2, "padding": (1, 2)}
    check_step(forcing("winograd"), jdnn.conv_transpose, x, weight, **options)


def test_3x3_of_stride_2_leaves_out_the_tap_that_a_phase_lacks():
    x, weight = normal(2, 17, 20, 24), normal(3, 3, 24, 20)
    call = jax.jit(partial(jdnn.conv, stride=2, padding=1, implementation=forcing("winograd")))
    spoilt_x, spoilt_weight = x.copy(), weight.copy()
    spoilt_x[0, 4, 6, 0], spoilt_weight[1, 2, 0, 0] = np.nan, np.inf
    for arrays in (x, weight), (spoilt_x, weight), (x, spoilt_weight):
        y, *_ = exact_step(jdnn.conv, *arrays, np.zeros((2, 9, 10, 20)), stride=2, padding=1)
        assert_close(call(*arrays), y)


def test_a_split_plan_in_groups_with_a_short_phase_and_an_epilogue():
    x, weight = normal(2, 17, 20, 2 * 72), normal(3, 3, 72, 2 * 150)
    cpu, options = forcing("winograd", Cpu(HOST, 64)), {"stride": 2, "padding": 1, "groups": 2}
    relu = post_ops.eltwise("relu")
    layer = partial(in_layout(jdnn.conv, "channels_first"), post_ops=[relu], implementation=cpu)
    call = jax.jit(partial(layer, **options)).lower(x, weight)
    assert "jdnn_winograd_products" in call.as_text()
    y, *_ = exact_step(jdnn.conv, x, weight, np.zeros((2, 9, 10, 300)), **options)
    assert_close(call.compile()(x, weight), np.maximum(y, 0))


@pytest.mark.slow
def test_6x6_of_stride_2_blocked_in_avx2():
    x, weight = normal(1, 13, 10, 12), normal(6, 6, 12, 20)
    cpu = forcing("winograd", CPU_MACHINES["avx2"])
    check_step(cpu, jdnn.conv, x, weight, layout="nChw8c", stride=2, padding=2)


@pytest.mark.parametrize("machine", ["interpreter", "sse4.2"])
@pytest.mark.slow
def test_other_machines(machine):
    x, weight = normal(1, 5, 6, 5), normal(3, 3, 5, 6)
    check_step(forcing("winograd", CPU_MACHINES[machine]), jdnn.conv, x, weight, hostile=False)


@pytest.mark.parametrize(
    ("precision", "dtype", "is_taken"),
    [("default", "f4", True), ("highest", "f4", False), ("default", "f8", False)],
)
def test_exact_sums_take_another_schedule(precision, dtype, is_taken):
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(4, 28, 28, 64), (3, 3, 64, 64)]]
    loss = jax.grad(lambda *a: jdnn.conv(*a, padding=1, precision=precision).sum(), (0, 1))
    with jax.enable_x64():
        lowered = jax.jit(loss).lower(*arrays)
    assert ("jdnn_winograd" in lowered.as_text()) == is_taken


def test_blocked_filters_are_summed_over_chunks_with_no_temporary():
    x, weight = normal(2, 14, 14, 192), normal(3, 3, 192, 120)
    blocked = jdnn.to_blocked(weight, "Ohwi64o")
    call = jax.jit(partial(jdnn.conv, padding=1, precision="default")).lower(x, blocked)
    assert "jdnn_winograd" in call.as_text()
    program = call.compile()
    assert program.memory_analysis().temp_size_in_bytes < weight.nbytes / 10
    assert_close(program(x, blocked), reference.conv(x, weight, padding=1))


def test_the_epilogue():
    x, weight = normal(2, 7, 9, 16), normal(3, 3, 16, 21)
    check_epilogue(forcing("winograd"), x, weight, "channels_last", padding=1)
