"""Loops for kernels. Counters are int32 whether or not x64 is on."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

Carry = TypeVar("Carry")
Index = Array | int


def fold(count: Index, step: Callable[[Any, Carry], Carry], carry: Carry, unroll: int = 1) -> Carry:
    """`lax.fori_loop` from 0. Only a static count is unrolled."""
    if not isinstance(count, int):
        return lax.fori_loop(np.int32(0), count, step, carry)
    if count <= 1:
        return step(0, carry) if count else carry
    return lax.fori_loop(0, count, lambda k, c: step(k.astype(jnp.int32), c), carry, unroll=unroll)


def each(
    count: Index, start: Index = 0, unroll: int = 1
) -> Callable[[Callable[[Any], None]], None]:
    """Runs the decorated function on `count` numbers from `start`."""
    return lambda body: fold(count, lambda index, _: body(start + index), None, unroll)


def fold_blocks(size: int, width: int, step: Callable[[Any, Carry], Carry], carry: Carry) -> Carry:
    """Folds over slices of `width` that cover `size`. The tail has code of its own length."""
    whole, tail = divmod(size, width)
    carry = fold(whole, lambda block, carry: step(pl.ds(block * width, width), carry), carry)
    return step(pl.ds(whole * width, tail), carry) if tail else carry


def each_block(size: int, width: int) -> Callable[[Callable[[Any], None]], None]:
    """Runs the decorated function on slices of `width` that cover `size`."""
    return lambda body: fold_blocks(size, width, lambda lanes, _: body(lanes), None)


def dot(size: int, width: int, term: Callable[[Any], Array]) -> Array:
    """The sum of `term(lanes)` over all lanes, across vectors first."""
    width = min(width, size)
    whole, tail = divmod(size, width)
    vector = term(pl.ds(0, width))
    vector = fold(whole - 1, lambda k, v: v + term(pl.ds((k + 1) * width, width)), vector)
    return vector.sum() + term(pl.ds(size - tail, tail)).sum() if tail else vector.sum()


def shifted(lanes: Any, by: Index) -> Any:
    return pl.ds(lanes.start + by, lanes.size)


def piece(index: Index, length: int, size: int) -> tuple[Index, Index]:
    """The count and start of a piece of an axis that is cut into pieces of `length`."""
    start = index * length
    return length if size % length == 0 else jnp.minimum(length, size - start), start


def stretch_length(tiles: int, parts: int, blocks: int, copies: int) -> int:
    """The tiles that one grid point sums, so that a gradient of so many blocks has `parts` parts.

    Each stretch has its own copy of that gradient, and there is room for so many `copies`.
    """
    return pl.cdiv(tiles, max(min(pl.cdiv(parts, blocks), copies), 1))


def quotient(index: Index, divisor: int) -> Index:
    """`index // divisor` without the cost of negative numbers."""
    return index // divisor if isinstance(index, int) else lax.div(index, index.dtype.type(divisor))


def unravel(index: Index, shape: Sequence[int]) -> list[Any]:
    """`jnp.unravel_index`, for an index that is in range."""
    digits = []
    for size in reversed(shape[1:]):
        rest = quotient(index, size)
        digits.append(index - rest * size)
        index = rest
    return [index, *reversed(digits)]


def within(index: Array, count: Index, start: Index) -> Array:
    """Whether an index is in a piece."""
    distance = index.astype(jnp.int32) - start
    return distance.astype(jnp.uint32) < jnp.asarray(count).astype(jnp.uint32)


def clear(ref: Any, at: tuple[Index, ...], size: int, start: Index = 0) -> None:
    """Zeroes `size` elements along the last axis."""

    @each_block(size, 32)
    def _(lanes: Any) -> None:
        ref[*at, shifted(lanes, start)] = jnp.zeros(lanes.size, ref.dtype)
