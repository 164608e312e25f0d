"""A workload: data, jdnn's call, the peers' calls, and the ratios to reach."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks.peers import Runner

# The axes that channels-first arrays move, and where to, in order to become channels-last.
ACTIVATION, FILTERS, PLAIN = ((1,), (-1,)), ((0, 1), (-1, -2)), ((), ())

Moves = tuple[tuple[int, ...], tuple[int, ...]]


@dataclasses.dataclass
class Workload:
    """Arrays are channels-first. `call` takes them, with `layout` and `implementation`."""

    arrays: Sequence[np.ndarray]
    kinds: Sequence[Moves]
    call: Callable[..., jax.Array]
    flops: float = 0
    gradients: Sequence[int] = ()
    # PyTorch's function, which is timed forward and as a step, in both memory formats.
    torch: Callable[..., Any] | None = None
    # Forward only. A name may have several variants, and the fastest stands for it.
    peers: Sequence[tuple[str, Callable[[], Runner]]] = ()
    # JAX's own function on channels-last arrays: a column, but not a peer.
    builtin: Callable[..., jax.Array] | None = None
    result_kind: Moves = ACTIVATION
    # The largest error that counts as agreement, relative to the result's norm.
    tolerance: float = 1e-4


@dataclasses.dataclass(frozen=True)
class Case:
    """A named workload. Its data is made only when it runs."""

    name: str
    make: Callable[[], Workload]
    forward: float = 1
    step: float = 1


def normal(*shape: int, seed: int = 0, dtype: Any = np.float32) -> np.ndarray:
    rng = np.random.default_rng([seed, *shape])
    return rng.standard_normal(shape, dtype=np.float32).astype(dtype)
