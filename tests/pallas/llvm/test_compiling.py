"""What is compiled and when, and what becomes of errors on the compiler's thread."""

import gc
import sys
import threading
from functools import partial

import jax
import numpy as np
import pytest

import jdnn
from jdnn.pallas.llvm import jit, registry
from tests import reference
from tests.pallas.llvm.harness import Shape, compiled
from tests.reference import crowd
from tests.roi_support import random_rotated_boxes
from tests.support import (
    assert_close,
    assert_matches_reference,
    cpu_only,
    normal,
    random_boxes,
    run_python,
)

pytestmark = cpu_only


@pytest.fixture
def modules(monkeypatch):
    """The IR that LLVM is given."""
    registry.why_unavailable()  # Compiles the runtime.
    registry.wait()
    texts, emit = [], jit.emit
    monkeypatch.setattr(jit, "emit", lambda text, target: texts.append(text) or emit(text, target))
    return texts


def _adding(number):
    def kernel(x, out):
        out[...] = x[...] + number

    return compiled(kernel, Shape((4,), np.float32))


def _roi(name, channels, **options):
    x = normal(2, 12, 13, channels)
    return lambda module, count: getattr(module, name)(
        x, random_boxes(count, 2, 12, 13), 3, **options
    )


def _pyramid(module, count):
    levels, options = [normal(2, 12, 13, 16), normal(2, 6, 7, 16)], {"canonical_size": 6}
    boxes = random_boxes(count, 2, 12, 13)
    return module.multiscale_roi_align(
        levels, boxes, 3, spatial_scales=(1, 0.5), canonical_level=1, sampling_ratio=2, **options
    )


WITH_BOXES = {
    "roi_align": _roi("roi_align", 16, sampling_ratio=2),
    "roi_align few channels": _roi("roi_align", 2),
    "roi_pool": _roi("roi_pool", 16),
    "multiscale_roi_align": _pyramid,
    "nms": lambda module, count: module.nms(crowd(count, 8), normal(count), 0.3, max_output=20),
    "paste_masks": lambda module, count: module.paste_masks(
        normal(count, 5, 5), crowd(count, 9), size=(11, 19)
    ),
}


@pytest.mark.parametrize("call", WITH_BOXES.values(), ids=WITH_BOXES)
def test_another_number_of_boxes_compiles_no_kernel(call, modules):
    assert_close(call(jdnn, 7), call(reference, 7))
    modules.clear()
    for count in (1, 50):
        assert_close(call(jdnn, count), call(reference, count))
    assert not modules


@pytest.mark.parametrize("channels", [2, 16])
def test_nor_does_it_in_a_gradient(channels, modules):
    def gradient(count, route=None):
        boxes = random_boxes(count, 2, 12, 13)
        pooled = jax.grad(lambda x: jdnn.roi_align(x, boxes, 3, implementation=route).sum())
        return jax.jit(pooled)(normal(2, 12, 13, channels)).block_until_ready()

    gradient(7)
    modules.clear()
    assert_close(gradient(30), gradient(30, "xla"))
    assert not modules


def test_identical_layers_compile_once_in_all_programs(modules):
    x, weight = normal(1, 9, 10, 7), normal(1, 1, 7, 7)
    jax.jit(lambda x: jdnn.conv(jdnn.conv(x, weight), 2 * weight))(x).block_until_ready()
    jax.jit(lambda x: jdnn.conv(x + 1, weight))(x).block_until_ready()
    jax.clear_caches()
    jdnn.conv(x, weight).block_until_ready()
    assert len(modules) == 1


def test_lowering_does_not_wait_for_llvm_but_a_call_does(monkeypatch):
    lowered, emit = threading.Event(), jit.emit
    monkeypatch.setattr(jit, "emit", lambda *module: lowered.wait() and emit(*module))
    try:
        program = _adding(101).lower(np.zeros(4, np.float32)).compile()
    finally:
        threading.Timer(0.05, lowered.set).start()
    assert program(np.zeros(4, np.float32)).tolist() == [101] * 4


def test_an_error_in_llvm_reaches_the_caller_and_is_not_final(monkeypatch):
    def fail(text, target):
        raise MemoryError("no room")

    with monkeypatch.context() as patch:
        patch.setattr(jit, "emit", fail)
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"could not compile.*no room"):
            _adding(102)(np.zeros(4, np.float32)).block_until_ready()
    assert _adding(102)(np.zeros(4, np.float32)).tolist() == [102] * 4


def test_ctrl_c_at_any_line_of_registering_leaves_jdnn_usable():
    """An interrupt comes between two lines. Each kernel here meets it one line later."""
    interval, zeros = sys.getswitchinterval(), np.zeros(4, np.float32)

    def interrupted_after(lines):
        def trace(frame, event, _):
            nonlocal lines
            if frame.f_code.co_name not in ("_start", "_registered"):
                return None
            lines -= event == "line"
            if lines == 0 and frame.f_lineno not in seen:
                raise KeyboardInterrupt
            seen.add(frame.f_lineno)  # The end of a `with` is the line of its start again.
            return trace

        seen, program, before = set(), _adding(200 + lines), sys.gettrace()
        sys.settrace(trace)
        try:
            program.lower(zeros)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    outcomes = []
    for lines in range(1, 13):
        outcomes.append(interrupted_after(lines))
        assert _adding(200 + lines)(zeros).tolist() == [200 + lines] * 4
    registry.wait()
    assert outcomes[0] and not outcomes[-1]
    assert sys.getswitchinterval() == interval


@pytest.mark.parametrize("is_on", [True, False])
def test_the_collector_is_left_as_it_was_even_by_ctrl_c(is_on):
    def kernel(x, out):
        raise KeyboardInterrupt

    gc.enable() if is_on else gc.disable()
    try:
        with pytest.raises(KeyboardInterrupt):
            compiled(kernel, Shape((4,), np.float32))(np.zeros(4, np.float32))
        assert gc.isenabled() == is_on
    finally:
        gc.enable()


AT_EXIT = """
import atexit, numpy as np, jdnn
atexit.register(lambda: print(jdnn.resample(np.ones((1, 2, 1), "f"), 3).sum()))
jdnn.resample(np.ones((1, 2, 1), "f"), 4)
"""


@pytest.mark.slow
def test_a_kernel_compiles_while_python_shuts_down():
    assert float(run_python(AT_EXIT)) == 3


def test_another_number_of_rotated_boxes_compiles_no_kernel(modules):
    options = {"output_size": 2, "fmt": "cxcywhr"}
    ours, theirs = (partial(module.roi_align, **options) for module in (jdnn, reference))
    for count in (7, 30):
        modules.clear()
        arrays = [normal(2, 6, 7, 3), random_rotated_boxes(count, 2, 6, 7)]
        assert_matches_reference(ours, theirs, arrays, (0, 1))
    assert not modules
