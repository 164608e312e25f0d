"""The simulator finds a planted fault of each kind, and refuses what it does not know."""

import numpy as np
import pytest

from tests.pallas.gpu.cuda import Launch
from tests.ptx.memory import Fault
from tests.ptx.threads import simulate

# Each thread stores its neighbour's number, and adds its own to a total.
PTX = """
.version 7.8
.target sm_80
.address_size 64
.visible .entry swap(.param .u64 x, .param .u64 start, .param .u64 y, .param .u64 total) {
    .reg .pred %p;
    .reg .b32 %thread, %own, %other;
    .reg .b64 %x, %y, %total, %from, %to;
    ld.param.b64 %x, [x];
    ld.param.b64 %y, [y];
    ld.param.b64 %total, [total];
    mov.u32 %thread, %tid.x;
    setp.eq.b32 %p, %thread, 5;
    mad.wide.u32 %from, %thread, 4, %x;
    mad.wide.u32 %to, %thread, 4, %y;
    ld.global.nc.b32 %own, [%from];
    // Before
    shfl.sync.bfly.b32 %other, %own, 1, 31, -1;
    st.global.b32 [%to], %other;
    red.relaxed.gpu.global.add.f32 [%total], %own;
    // After
    ret;
$Apart:
    shfl.sync.bfly.b32 %other, %own, 1, 31, -1;
}
"""
X = np.arange(32, dtype=np.float32)


def run(old="", new="", **changes):
    assert old in PTX
    launch = Launch("swap", PTX.replace(old, new, 1), 1, 32, {1: 1})._replace(**changes)
    operands = [X.view(np.uint8), np.float32([4]).view(np.uint8)]
    return [result.view(np.float32) for result in simulate(launch, operands, [128, 4])]


def test_the_kernel_is_sound():
    y, total = run()
    assert y.tolist() == [k ^ 1 for k in range(32)]
    assert total == 500


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[%from]", "[%from+4]", "thread 31 reaches outside"),
        ("[%to]", "[%to+-4]", "thread 0 reaches outside"),
        ("[%from]", "[%x+2]", "not aligned to 4"),
        ("// Before", "ld.global.v2.b32 {%own, %other}, [%x+4];", "not aligned to 8"),
        ("[%to]", "[%from]", "writes to an input"),
        ("[%total]", "[%x]", "writes to an input"),
        ("// After", "ld.global.nc.b32 %own, [%to];", "read-only cache"),
        ("// After", "@%p st.global.b32 [%total], %own;", "races with another's add"),
        ("// Before", "ld.global.b32 %own, [%to];", "no value yet"),
        ("[%to]", "[%y]", "races with another's store"),
        ("// After", "@%p ld.global.b32 %own, [%y];", "thread 5 races with another's store"),
        ("// Before", "@%p ld.global.b32 %other, [%total];", "races with another's load"),
        ("// Before", "@%p ret;", "thread 4 shuffles with a thread that has exited"),
        ("// Before", "@%p bra $Apart;", "without the rest of its warp"),
        ("swap(", "swop(", "no such entry"),
        (".param .u64 start, ", "", "no such entry"),
    ],
)
def test_a_planted_fault_is_found(old, new, message):
    with pytest.raises(Fault, match=message):
        run(old, new)


def test_a_total_that_does_not_share_the_buffer_of_its_start():
    with pytest.raises(Fault, match=r"no value yet, at `red"):
        run(aliases={})


def test_blocks_that_ignore_their_number_race():
    with pytest.raises(Fault, match="races"):
        run(blocks=2)


def test_what_is_not_written_is_nan():
    y, _ = run("st.global", "@!%p st.global")
    assert np.flatnonzero(np.isnan(y)).tolist() == [5]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("ret;", "ret; bar.sync 0;"),
        ("// After", "add.ftz.f32 %own, %own, %own;"),
        ("ld.global.nc", "ld.shared"),
        ("%tid.x", "%tid.y"),
        ("1, 31, -1", "1, 31, 255"),
        (".visible", ".global .b8 table[4]; .visible"),
    ],
)
def test_what_is_not_known_is_refused(old, new):
    with pytest.raises(NotImplementedError, match="does not know"):
        run(old, new)
