"""The direct and overlap-add schedules of the convolution, forward and backward."""

import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests.pallas.cpu.conv_support import check_step, forcing
from tests.support import CPU_MACHINES, GuardedCpu, cpu_only, normal

pytestmark = cpu_only

PLAIN, TRANSPOSED, LAST, FIRST = jdnn.conv, jdnn.conv_transpose, "channels_last", "channels_first"
AVX2 = GuardedCpu(CPU_MACHINES["avx2"].target, threads=3)


def check(cpu, operator, x, weight, dtype=np.float32, **options):
    check_step(cpu, operator, normal(*x, dtype=dtype), normal(*weight, dtype=dtype), **options)


DIRECT = {
    "chunks and ragged panels": (PLAIN, (3, 9, 11, 128), (3, 3, 128, 150), {"padding": 1}),
    "in place": (PLAIN, (2, 7, 9, 64), (1, 1, 64, 64), {"stride": 2}),
    "few inputs": (PLAIN, (2, 19, 23, 3), (7, 7, 3, 19), {"stride": 2, "padding": 3}),
    "folded, in parts": (TRANSPOSED, (1, 3, 4, 19), (16, 16, 19, 19), {"stride": 8, "padding": 3}),
    "dilated groups": (
        *(PLAIN, (2, 400, 10), (3, 5, 42)),
        {"dilation": 150, "padding": 20, "groups": 2, "layout": "nCw4c"},
    ),
    "planes": (
        *(TRANSPOSED, (2, 3, 2, 19, 35), (3, 1, 2, 21, 35)),
        {"stride": (2, 3, 2), "padding": (1, 0, 1), "layout": FIRST},
    ),
}


@pytest.mark.parametrize(("operator", "x", "weight", "options"), DIRECT.values(), ids=DIRECT)
def test_direct(operator, x, weight, options):
    check(forcing("direct"), operator, x, weight, **options)


@pytest.mark.parametrize(
    ("operator", "x", "weight", "options"),
    [
        (TRANSPOSED, (2, 21, 150, 9), (4, 3, 3, 9), {"stride": 2, "padding": 1}),
        (PLAIN, (1, 5, 6, 7, 5), (3, 2, 2, 5, 2), {"dilation": 2, "padding": 1, "layout": FIRST}),
    ],
    ids=["transposed", "plain planes"],
)
def test_overlap_add(operator, x, weight, options):
    check(forcing("overlap_add"), operator, x, weight, **options)


@pytest.mark.parametrize("inputs", [6, 40])
def test_bfloat16_in_pairs(inputs):
    shapes = (2, 5, 6, inputs), (3, 2, inputs, 22)
    check(forcing("direct_bfloat16"), PLAIN, *shapes, dtype=jnp.bfloat16, padding=1)
