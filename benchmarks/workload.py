"""A workload: its data, jdnn's call, and the peers' calls."""

import dataclasses
import math
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.peers import Runner, image_runner, openvino_runner

# The axes that channels-first arrays move, and where to, in order to become channels-last.
ACTIVATION, FILTERS, PLAIN = ((1,), (-1,)), ((0, 1), (-1, -2)), ((), ())
# Larger arrays repeat their values, since drawing them all would take longer than timing them.
# The period is prime, so that it lines up with no axis.
_PERIOD = 2_000_003

Moves = tuple[tuple[int, ...], tuple[int, ...]]


class Peer(NamedTuple):
    """One way to run a forward pass. Of those with the same name, the fastest stands for it."""

    name: str
    make: Callable[[], Runner]
    channels_last: bool = False


@dataclasses.dataclass
class Workload:
    """`arrays` are channels-first, and `kinds` turn them channels-last for the libraries.

    `call` takes them, with `layout` and `implementation`. With `channels_first`, every library gets
    contiguous channels-first arrays, and must return them.
    """

    arrays: Sequence[np.ndarray]
    kinds: Sequence[Moves]
    call: Callable[..., jax.Array]
    flops: float = 0
    gradients: Sequence[int] = ()
    # PyTorch's function, which is timed forward and as a step.
    torch: Callable[..., Any] | None = None
    # False where PyTorch would only copy channels-last tensors back to channels-first.
    torch_has_channels_last: bool = True
    peers: Sequence[Peer] = ()
    # JAX's own function on channels-last arrays: a column, but not a peer.
    builtin: Callable[..., jax.Array] | None = None
    result_kind: Moves = ACTIVATION
    # The largest error that counts as agreement, relative to the result's norm.
    tolerance: float = 1e-4
    channels_first: bool = False
    # For work that is many calls from the host: runs them all, given the one compiled `call`.
    feed: Callable[[Callable[..., jax.Array]], np.ndarray] | None = None


def openvino_peers(
    graph: Callable[..., Any], arrays: Sequence[np.ndarray], maps: Sequence[int] = (0,)
) -> list[Peer]:
    """OpenVINO with the arguments listed in `maps`, and its result, in each layout."""
    make = partial(openvino_runner, graph, arrays)
    return [Peer("OpenVINO", make), Peer("OpenVINO", partial(make, channels_last=maps), True)]


def opencv_peers(
    function: Callable[[Any, int], Any], x: np.ndarray, interleaves: Container[int]
) -> list[Peer]:
    """OpenCV a channel at a time, and whole images if the function `interleaves` that many."""
    layouts = (False, True) if x.shape[1] in interleaves else (False,)
    return [Peer("OpenCV", partial(image_runner, function, x, interleaved=k), k) for k in layouts]


def normal(*shape: int, seed: int = 0, dtype: Any = np.float32) -> np.ndarray:
    rng = np.random.default_rng([seed, *shape])
    values = rng.standard_normal(min(math.prod(shape), _PERIOD), dtype=np.float32)
    return np.resize(values.astype(dtype), shape)


def uniform(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).random(shape, dtype=np.float32)
