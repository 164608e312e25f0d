"""Instructions at the edges where NumPy's own rules differ from PTX's."""

import numpy as np
import pytest

from tests.ptx.arithmetic import OPERATIONS, TYPES


@pytest.mark.parametrize(
    ("opcode", "operands", "expected"),
    [
        ("div.s32", (-7, 2), -3),
        ("rem.s32", (-7, 2), -1),
        ("mul.hi.u64", (2**63, 6), 3),
        ("mul.hi.s32", (-(2**31), 6), -3),
        ("mul.wide.u32", (2**31, 4), 2**33),
        ("shl.b32", (1, 32), 0),
        ("shr.s32", (-8, 99), -1),
        ("bfe.u32", (0xABCD, 4, 8), 0xBC),
        ("bfe.s32", (0xABCD, 4, 8), 0xBC - 256),
        ("bfi.b32", (0x12, 0xABCD, 4, 8), 0xA12D),
        ("prmt.b32", (0x33221180, 0x77665544, 0x8541), 0xFF554411),
        ("shf.l.wrap.b32", (0x80000000, 1, 33), 3),
        ("clz.b64", (5,), 61),
        ("fma.rn.f32", (1 + 2**-20, 1 - 2**-20, -1), -(2**-40)),
        ("fma.rn.f64", (1 + 2**-40, 1 - 2**-40, -1), -(2**-80)),
        ("max.f32", (np.nan, 1), 1),
        ("max.NaN.f32", (np.nan, 1), np.nan),
        ("setp.ne.f32", (np.nan, 1), False),
        ("setp.ltu.f32", (np.nan, 1), True),
        ("cvt.rzi.s32.f32", (3e9,), 2**31 - 1),
        ("cvt.rzi.s32.f32", (np.nan,), 0),
        ("cvt.rni.u16.f32", (-3,), 0),
        ("cvt.rn.bf16x2.f32", (1, -2), 0x3F80C000),
    ],
)
def test_known_cases(opcode, operands, expected):
    function, result, kinds = OPERATIONS[opcode]
    arrays = [np.array([x], TYPES[kind]) for x, kind in zip(operands, kinds, strict=True)]
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(function(*arrays).astype(TYPES[result]), [expected])
