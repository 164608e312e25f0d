"""`forms.RESAMPLE` in XLA: one axis at a time, those that shrink most first.

A CPU loops over an axis's taps, and over chunks of a long axis. A GPU or TPU takes all at once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.epilogue import Epilogue
from jdnn.geometry.options import ResampleOptions
from jdnn.geometry.resize import Mass, Scaling, shrinking_first
from jdnn.geometry.stencil import Stencil
from jdnn.typing import Kernels, Result

Carry = TypeVar("Carry")

# Up to this many taps are written out, for XLA to fuse; more are a loop, to compile quickly.
_UNROLLED_TAPS = 8
# A long axis is a loop over chunks that read and write at most about so many pixels.
_CHUNK = 4096


def _zeros(like: Array, axis: int, size: int, dtype: np.dtype) -> Array:
    return jnp.zeros_like(like, dtype, shape=(*like.shape[:axis], size, *like.shape[axis + 1 :]))


def _listed_taps(stencil: Stencil, sums: np.dtype) -> tuple[Array, Array]:
    return jnp.asarray(stencil.pixels.T), jnp.asarray(stencil.weights.T, sums)


def _as_row(table: np.ndarray, dtype: type) -> Array:
    return jnp.asarray(table[None], dtype)


def _along_short(x: Array, axis: int, stencil: Stencil, sums: np.dtype) -> Array:
    if stencil.copies:
        return jnp.take(x, stencil.pixels[:, 0], axis, mode="clip")
    others = [k for k in range(x.ndim) if k != axis]

    def add_tap(total: Array, tap: tuple[Array, Array]) -> tuple[Array, None]:
        pixels = jnp.take(x, tap[0], axis, mode="fill", fill_value=0)
        return total + pixels.astype(sums) * jnp.expand_dims(tap[1], others), None

    taps = _listed_taps(stencil, sums)
    return lax.scan(add_tap, _zeros(x, axis, stencil.targets, sums), taps, unroll=_UNROLLED_TAPS)[0]


def _fold_chunks(
    size: int, length: int, step: Callable[[Array, Carry], Carry], carry: Carry
) -> Carry:
    """Folds over the starts of chunks that cover `size`."""
    count = np.int32(math.ceil(size / length))
    return lax.fori_loop(np.int32(0), count, lambda k, c: step(k * length, c), carry)


def _chunk_sizes(scaling: Scaling) -> tuple[int, int]:
    """The targets and the steps whose taps are worked out at once."""
    targets = _CHUNK * scaling.denominator // max(scaling.slope, scaling.denominator)
    steps = len(scaling.steps)
    return min(max(targets, 1), scaling.targets), math.ceil(steps / math.ceil(steps / _CHUNK))


def _fold_taps(
    scaling: Scaling,
    start: Array,
    sums: np.dtype,
    add: Callable[[Array, Array, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Folds `add(pixels, weights, carry)`, both [steps, targets], over a chunk's taps."""
    (length, width), steps = _chunk_sizes(scaling), scaling.steps
    at = scaling.locate(start.reshape(1, 1), length, _as_row)
    first_steps = steps[0] + lax.broadcasted_iota(jnp.int32, (width, 1), 0)

    def add_mass(skipped: Array, total: Mass[Array]) -> Mass[Array]:
        mass = scaling.mass(at, first_steps + skipped, sums)
        return jax.tree.map(lambda a, b: a + b.sum(0, keepdims=True), total, mass)

    mass = _fold_chunks(len(steps), width, add_mass, Mass(*jnp.zeros((3, 1, length), sums)))

    def add_taps(skipped: Array, carry: Carry) -> Carry:
        return add(*scaling.tap(at, first_steps + skipped, mass), carry)

    return _fold_chunks(len(steps), width, add_taps, carry)


def _weighted(values: Array, axis: int, weights: Array) -> Array:
    """For values that have the weights' two axes from `axis` on. A weight of 0 hides a NaN."""
    weights = jnp.expand_dims(weights, [*range(axis), *range(axis + 2, values.ndim)])
    return jnp.where(weights == 0, 0, values.astype(weights.dtype) * weights)


def _along_long(x: Array, axis: int, scaling: Scaling, sums: np.dtype, dtype: np.dtype) -> Array:
    length, _ = _chunk_sizes(scaling)

    def add(pixels: Array, weights: Array, total: Array) -> Array:
        values = jnp.take(x, pixels, axis, mode="clip")
        if scaling.copies:
            return values.squeeze(axis)
        return total + _weighted(values, axis, weights).sum(axis)

    def write_chunk(start: Array, out: Array) -> Array:
        start = jnp.minimum(start, scaling.targets - length)
        zeros = _zeros(x, axis, length, x.dtype if scaling.copies else sums)
        chunk = Epilogue().apply(_fold_taps(scaling, start, sums, add, zeros), [], dtype)
        return lax.dynamic_update_slice_in_dim(out, chunk, start, axis)

    out = _zeros(x, axis, scaling.targets, dtype)
    return _fold_chunks(scaling.targets, length, write_chunk, out)


def _back_along_long(cotangent: Array, axis: int, scaling: Scaling, sums: np.dtype) -> Array:
    """Each chunk scatters into a window of its own, so that no sum is a chain of millions."""
    length, width = _chunk_sizes(scaling)
    window = min(length * scaling.slope // scaling.denominator + width + 1, scaling.sources)

    def add_chunk(start: Array, total: Array) -> Array:
        targets = start + lax.broadcasted_iota(jnp.int32, (1, length), 1)
        values = jnp.take(cotangent, targets, axis, mode="fill", fill_value=0)

        def add(pixels: Array, weights: Array, total: Array) -> Array:
            first = jnp.minimum(pixels[0, 0], scaling.sources - window)
            at = (*[slice(None)] * axis, pixels - first)
            part = _zeros(total, axis, window, sums).at[at].add(_weighted(values, axis, weights))
            part = lax.optimization_barrier(part)  # Or XLA would scatter into the total.
            part += lax.dynamic_slice_in_dim(total, first, window, axis)
            return lax.dynamic_update_slice_in_dim(total, part, first, axis)

        return _fold_taps(scaling, start, sums, add, total)

    zeros = _zeros(cotangent, axis, scaling.sources, sums)
    return _fold_chunks(scaling.targets, length, add_chunk, zeros)


def _in_loops(x: Array, axis: int, scaling: Scaling, sums: np.dtype, dtype: np.dtype) -> Array:
    """A long axis is converted to `dtype` as it goes, which saves an array of sums."""
    if scaling.is_long:
        return _along_long(x, axis, scaling, sums, dtype)
    return _along_short(x, axis, scaling.stencil, sums)


def _back_in_loops(cotangent: Array, axis: int, scaling: Scaling, sums: np.dtype) -> Array:
    if scaling.is_long:
        return _back_along_long(cotangent, axis, scaling, sums)
    return _along_short(cotangent, axis, scaling.stencil.transposed, sums)


def _computed_taps(scaling: Scaling, sums: np.dtype) -> tuple[Array, Array]:
    """The pixels and weights of a whole axis, as [steps, targets]."""
    targets = lax.broadcasted_iota(jnp.int32, (1, scaling.targets), 1)
    steps = scaling.steps[0] + lax.broadcasted_iota(jnp.int32, (len(scaling.steps), 1), 0)
    at = scaling.locate(targets, 1, _as_row)
    mass = jax.tree.map(lambda part: part.sum(0, keepdims=True), scaling.mass(at, steps, sums))
    return scaling.tap(at, steps, mass)


def _sum_taps(x: Array, axis: int, pixels: Array, weights: Array) -> Array:
    return _weighted(jnp.take(x, pixels, axis, mode="clip"), axis, weights).sum(axis)


def _at_once(x: Array, axis: int, scaling: Scaling, sums: np.dtype, dtype: np.dtype) -> Array:
    """XLA fuses the gather into the sum, and that into any conversion to `dtype`."""
    is_long = scaling.is_long
    taps = _computed_taps(scaling, sums) if is_long else _listed_taps(scaling.stencil, sums)
    if scaling.copies:
        return jnp.take(x, taps[0][0], axis, mode="clip")
    return _sum_taps(x, axis, *taps)


def _back_at_once(cotangent: Array, axis: int, scaling: Scaling, sums: np.dtype) -> Array:
    if not scaling.is_long:
        return _sum_taps(cotangent, axis, *_listed_taps(scaling.stencil.transposed, sums))
    if scaling.most_readers > _CHUNK:  # One scatter would add so many that it lost their digits.
        return _back_along_long(cotangent, axis, scaling, sums)
    pixels, weights = _computed_taps(scaling, sums)
    values = _weighted(jnp.expand_dims(cotangent, axis), axis, weights)
    return (
        _zeros(cotangent, axis, scaling.sources, sums).at[*[slice(None)] * axis, pixels].add(values)
    )


def _forward(
    along: Callable[[Array, int, Scaling, np.dtype, np.dtype], Array],
    options: ResampleOptions,
    result: Result,
    *,
    x: Array,
    per_image: Sequence[Array],
    shared: Sequence[Array],
) -> Array:
    epilogue, sums = options.epilogue, accumulator_type(x, result)
    passes = shrinking_first(options.axes, transposed=False)
    for k, scaling in passes:
        is_last = k == passes[-1][0] and not epilogue.chain
        between = x.dtype if scaling.copies else sums
        x = along(x, k + 2, scaling, sums, result.dtype if is_last else between)
    return epilogue.apply(x, epilogue.merge(per_image, shared), result.dtype)


def _backward(
    back_along: Callable[[Array, int, Scaling, np.dtype], Array],
    options: ResampleOptions,
    result: Result,
    *,
    out: Array,
    per_image: Sequence[Array],
    shared: Sequence[Array],
) -> Array:
    x = options.epilogue.transpose(out, options.epilogue.merge(per_image, shared))
    sums = accumulator_type(x, result)
    for k, scaling in shrinking_first(options.axes, transposed=True):
        x = back_along(x, k + 2, scaling, sums)
    return x


KERNELS: Kernels = {
    "out": functools.partial(_forward, _in_loops),
    "x": functools.partial(_backward, _back_in_loops),
}
ACCELERATOR_KERNELS: Kernels = {
    "out": functools.partial(_forward, _at_once),
    "x": functools.partial(_backward, _back_at_once),
}
