import jax
import jax.numpy as jnp
import pytest

import jdnn
from tests.pallas.cpu.conv.support import check_epilogue, check_step, forcing
from tests.support import CPU_MACHINES, cpu_only, normal

pytestmark = cpu_only


@pytest.mark.parametrize(
    ("operator", "x", "weight", "options"),
    [
        (jdnn.conv, (2, 9, 19, 150), (3, 5, 1, 150), {"groups": 150, "padding": 2, "stride": 2}),
        (jdnn.conv, (2, 300, 21), (3, 3, 35), {"groups": 7, "padding": 4, "dilation": 3}),
        (
            jdnn.conv_transpose,
            (1, 3, 4, 5, 40),
            (2, 3, 4, 18, 40),
            {"groups": 2, "stride": (3, 1, 2), "padding": 1, "layout": "channels_first"},
        ),
    ],
    ids=["depthwise", "narrow", "wide"],
)
def test_every_way_to_fill_a_vector(operator, x, weight, options):
    check_step(forcing("depthwise"), operator, normal(*x), normal(*weight), **options)


def test_a_channel_multiplier_blocked_in_bfloat16_and_avx2():
    x, weight = normal(1, 6, 7, 10, dtype=jnp.bfloat16), normal(3, 3, 1, 20, dtype=jnp.bfloat16)
    cpu = forcing("depthwise", CPU_MACHINES["avx2"])
    check_step(cpu, jdnn.conv, x, weight, layout="nChw8c", groups=10, dilation=(2, 1))


@pytest.mark.parametrize(("machine", "dtype"), [("interpreter", "f4"), ("sse4.2", "f8")])
@pytest.mark.slow
def test_other_machines(machine, dtype):
    x, weight = normal(1, 4, 5, 6, dtype=dtype), normal(2, 2, 2, 6, dtype=dtype)
    cpu = forcing("depthwise", CPU_MACHINES[machine])
    with jax.enable_x64(dtype == "f8"):
        check_step(cpu, jdnn.conv, x, weight, groups=3, padding=1, hostile=False)


@pytest.mark.parametrize("layout", ["channels_first", "nChw8c"])
def test_the_epilogue(layout):
    x, weight = normal(2, 4, 21, 19), normal(3, 3, 1, 19)
    check_epilogue(forcing("depthwise"), x, weight, layout, groups=19)
