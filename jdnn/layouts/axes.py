"""Moves an operator's arrays to channels-last, for kernels that need that, and its result back."""

import jax.numpy as jnp
from jax import Array, lax

from jdnn import checks
from jdnn.layouts.blocked import Blocked, Tensor, from_blocked
from jdnn.typing import Layout, Shaped


def check_rank(name: str, activation: Shaped, ranks: tuple[int, ...]) -> None:
    axes, fits = " or ".join(str(rank + 2) for rank in ranks), len(activation.shape) - 2 in ranks
    checks.shape(name, activation, fits, f"have {axes} axes, with batch and channels")


def channels_last(name: str, array: Array, layout: Layout, ranks: tuple[int, ...]) -> Array:
    """An activation with so many spatial axes, as [N, ..., C]."""
    check_rank(name, array, ranks)
    return array if layout == "channels_last" else jnp.moveaxis(array, 1, -1)


def in_layout(array: Array, layout: Layout) -> Array:
    """The reverse of `channels_last`."""
    return array if layout == "channels_last" else jnp.moveaxis(array, -1, 1)


def filters_last(name: str, weight: Tensor, layout: Layout, rank: int) -> Array:
    """Convolution weights as [K..., I, O]. Blocked groups are laid end to end along O."""
    if isinstance(weight, Blocked):
        last, layout = from_blocked(weight, layout="channels_first"), "channels_first"
        last = lax.collapse(last, 0, 2) if "g" in weight.tag.lower() else last
    else:
        last = checks.array(name, weight)
    checks.shape(name, weight, last.ndim == rank + 2, f"have {rank} spatial axes, as x has")
    last = last if layout == "channels_last" else jnp.moveaxis(last, (0, 1), (-1, -2))
    checks.shape(name, weight, 0 not in last.shape[:-2], "have a kernel of at least one tap")
    return last
