"""A program is one pass of one model: a plain JAX function, its arguments and its peers."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.workload import Peer, normal

LEARNING_RATE, MOMENTUM = 1e-3, 0.9


class Network(NamedTuple):
    """A model from any JAX library, as two pure functions.

    Attributes:
      forward: Gives the logits of `(weights, x)`.
      weights: All that `forward` needs.
      step: Gives the next state and the loss of `(state, x, labels)`, by SGD with momentum.
      initial_state: Makes the state: a tuple of the weights, the momentum and any statistics.
      parameters: How many numbers are trained.
    """

    forward: Callable[[Any, jax.Array], jax.Array]
    weights: Any
    step: Callable[[Any, jax.Array, jax.Array], tuple[Any, jax.Array]]
    initial_state: Callable[[], tuple[Any, ...]]
    parameters: int


@dataclasses.dataclass
class Program:
    """`function(*args)` is the pass. Its first argument holds the weights, and its second is x.

    A program that `trains` returns its first argument's next value and the loss.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    trains: bool = False
    peers: Sequence[Peer] = ()


def random_filters(shape: Sequence[int], fan_in: int, seed: int) -> np.ndarray:
    """He's initialisation, drawn by NumPy because JAX would compile a program for each shape."""
    return normal(*shape, seed=seed) * np.float32(math.sqrt(2 / fan_in))


def perturbed(vector: np.ndarray, seed: int) -> np.ndarray:
    """A bias or scale moved off its initial value, so that a check notices if it is lost."""
    return np.asarray(vector) + np.float32(0.1) * normal(*vector.shape, seed=seed)


def count(weights: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(weights))


def zeros_like(tree: Any) -> Any:
    """Zeros on the host, for a tree of arrays or of shapes."""
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), tree)
