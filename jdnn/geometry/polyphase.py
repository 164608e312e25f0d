"""The geometry of a transposed convolution, in its polyphase form: split by stride phase.

Output pixels that are a stride apart are reached by the same taps. So each phase is a small dense
convolution, and no tap ever meets an inserted zero.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Axis(NamedTuple):
    """Tap k takes input pixel i to output pixel i·stride + k·dilation - low."""

    input: int
    output: int
    taps: int
    stride: int
    dilation: int
    low: int


class PhaseTable(NamedTuple):
    """How one array reads another. Along each axis, for q = 0, 1, ... and each of a phase's taps,

        target[q·target_step + phase] reads source[q·source_step + shift]

    `phases` has a row per phase: its pixel on each axis, then the start and count of its `taps`.
    `taps` has a row per tap: its shift on each axis, then its flat index in the kernel.
    """

    target: tuple[int, ...]
    target_step: tuple[int, ...]
    source: tuple[int, ...]
    source_step: tuple[int, ...]
    phases: np.ndarray
    taps: np.ndarray


def _columns(axes: Sequence[Axis]) -> tuple[tuple[int, ...], ...]:
    return tuple(zip(*axes, strict=True))


def _tap_offsets(axes: Sequence[Axis]) -> np.ndarray:
    """[taps, rank]: where each tap takes input pixel 0."""
    _, _, kernel, _, dilation, low = _columns(axes)
    return np.indices(kernel).reshape(len(axes), -1).T * dilation - low


def output_reads_input(axes: Sequence[Axis]) -> PhaseTable:
    inputs, outputs, _, strides, *_ = _columns(axes)
    back, phase_of_tap = np.divmod(_tap_offsets(axes), strides)
    keys = np.asarray(np.ravel_multi_index(phase_of_tap.T, strides))
    order = np.argsort(keys, kind="stable")
    phases = np.array(list(itertools.product(*map(range, map(min, strides, outputs)))))
    wanted = np.ravel_multi_index(phases.T, strides)
    start, stop = (np.searchsorted(keys[order], wanted, side) for side in ("left", "right"))
    tables = np.c_[phases, start, stop - start], np.c_[-back[order], order]
    return PhaseTable(
        outputs, strides, inputs, (1,) * len(axes), *(t.astype(np.int32) for t in tables)
    )


def input_reads_output(axes: Sequence[Axis]) -> PhaseTable:
    """An ordinary strided convolution: one phase with every tap."""
    inputs, outputs, kernel, strides, *_ = _columns(axes)
    count = math.prod(kernel)
    tables = np.array([[0] * len(axes) + [0, count]]), np.c_[_tap_offsets(axes), np.arange(count)]
    return PhaseTable(
        inputs, (1,) * len(axes), outputs, strides, *(t.astype(np.int32) for t in tables)
    )
