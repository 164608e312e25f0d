"""`forms.NMS` in XLA: a loop over tiles of boxes, in order of score."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdnn.geometry.options import NoOptions
from jdnn.geometry.overlap import iou, pairwise_overlap
from jdnn.typing import Kernels, Result

# A tile of candidates meets the kept boxes a block at a time. Both are large, since a GPU pays for
# every step with a round trip to the host.
_TILE, _BLOCK = 512, 1024

# The next tile's start, the number of boxes kept, and their indices.
State = tuple[Array, Array, Array]


def _survivors(alive: Array, suppresses: Array) -> Array:
    """Greedy suppression within a tile, where box i `suppresses[i, j]` only a later box j.

    A box survives unless a survivor suppresses it. Each round of that rule settles one more link
    of every chain of suppressions, and real chains have only a few.
    """

    def apply_rule(state: tuple[Array, Array]) -> tuple[Array, Array]:
        guess, _ = state
        better = alive & ~(guess[:, None] & suppresses).any(0)
        return better, (better != guess).any()

    return lax.while_loop(lambda state: state[1], apply_rule, (alive, alive.any()))[0]


def _one_set(limit: int, boxes: Array, scores: Array, classes: Array, threshold: Array) -> Array:
    tile, block = jax.core.min_dim(scores.shape[0], _TILE), jax.core.min_dim(limit, _BLOCK)
    negated, order = lax.sort_key_val(-scores, lax.iota(jnp.int32, scores.shape[0]))
    order = jnp.pad(jnp.where(negated < jnp.inf, order, -1), (0, tile), constant_values=-1)

    def suppresses(first: Array, second: Array) -> Array:
        overlaps = iou(*pairwise_overlap(boxes[first], boxes[second])) > threshold
        return overlaps & (classes[first][:, None] == classes[second][None])

    def is_unfinished(state: State) -> Array:
        start, count, _ = state
        return (order[start] >= 0) & (count < limit)

    def add_tile(state: State) -> State:
        start, count, kept = state
        candidates = lax.dynamic_slice_in_dim(order, start, tile)

        def meet_block(k: Array, alive: Array) -> Array:
            earlier = lax.dynamic_slice_in_dim(kept, k * block, block)
            return alive & ~(suppresses(earlier, candidates) & (earlier >= 0)[:, None]).any(0)

        alive = lax.fori_loop(jnp.int32(0), -(-count // block), meet_block, candidates >= 0)
        survives = _survivors(alive, jnp.triu(suppresses(candidates, candidates), 1))
        counts = count + jnp.cumsum(survives, dtype=jnp.int32)
        kept = kept.at[jnp.where(survives, counts - 1, limit)].set(candidates, mode="drop")
        return start + tile, counts[-1], kept

    nothing = jnp.int32(0), jnp.int32(0), jnp.full(limit, -1, jnp.int32)
    return lax.while_loop(is_unfinished, add_tile, nothing)[2]


def _nms(
    options: NoOptions,
    result: Result,
    *,
    boxes: Array,
    scores: Array,
    classes: Array,
    threshold: Array,
) -> Array:
    each_set = jax.vmap(lambda *arrays: _one_set(result.shape[1], *arrays))
    return each_set(boxes, scores, classes, threshold)


KERNELS: Kernels = {"out": _nms}
