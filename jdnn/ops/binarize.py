"""Packing comparisons into bits, unpacking them, and the sign that trains such a network."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jdnn import checks, forms
from jdnn.dtypes import accumulator_type
from jdnn.geometry import options
from jdnn.geometry.bits import byte_count, pack, unpack
from jdnn.layouts import Tensor
from jdnn.ops._jit import ARRAY, operator
from jdnn.primitive.derivatives import with_derivatives_of
from jdnn.primitive.rules import contract
from jdnn.typing import Implementation, Result, Shaped


@operator(x=ARRAY, threshold=ARRAY, invert=ARRAY)
def binarize(
    x: Tensor,
    threshold: Tensor | float = 0.0,
    *,
    invert: Tensor | bool | None = None,
    axis: int = -1,
    implementation: Implementation = None,
) -> Array:
    """Packs x > threshold into bytes: channel c is bit c % 8, from the lowest, of byte c // 8.

    Equality and NaN give 0, and the unused bits of the last byte are 0. This is
    `numpy.packbits(x > threshold, axis, bitorder="little")`, and the format will not change.

    Args:
      x: Any array. A `Blocked` is treated as its channels-last form.
      threshold: A scalar, or one per channel.
      invert: True, or one flag per channel, to flip a channel's bit after the comparison.
      axis: The channel axis.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      uint8, with C channels replaced by ceil(C / 8) bytes.

    Example:
      >>> jdnn.binarize(jnp.array([1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1])).tolist()
      [1, 6]
    """
    x, axis = checks.real("x", x), _axis("x", x, axis)
    before, channels, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    # The first axis stays apart, so that it can be sharded.
    outer = before[0] if before else 1, math.prod(before[1:])
    checks.count(
        "the number of elements before or after x's channel axis", max(outer[1], math.prod(after))
    )
    shape = *outer, byte_count(channels), math.prod(after)
    bits = contract(
        forms.BINARIZE,
        options.NoOptions(),
        implementation,
        {"out": Result(shape, jnp.uint8)},
        x=x.reshape(*outer, channels, math.prod(after)),
        threshold=_threshold(x, threshold, channels),
    )["out"]
    if invert is not None:
        flips = _per_channel("invert", invert, channels)
        if flips.dtype.kind not in "biu":
            raise TypeError(f"invert has type {flips.dtype}, but must be boolean")
        bits ^= pack(flips.astype(bool), 0)[None, None, :, None]
    return bits.reshape(*before, shape[2], *after)


@operator(bits=ARRAY, batch_like=None)
def unpack_bits(bits: Tensor, count: int, *, axis: int = -1) -> Array:
    """The reverse of `binarize`'s packing.

    Args:
      bits: uint8, with ceil(count / 8) bytes along the axis.
      count: The number of channels.
      axis: The channel axis.

    Returns:
      Booleans, with `count` channels.

    Example:
      >>> jdnn.unpack_bits(jnp.array([5], jnp.uint8), 3).tolist()
      [True, False, True]
    """
    bits = checks.array("bits", bits)
    axis = _axis("bits", bits, axis)
    check_packed("bits", bits, bits.shape[axis], checks.integer("count", count, 0))
    return unpack(bits, count, axis)


@operator(x=ARRAY, threshold=ARRAY, batch_like=None)
def sign_ste(x: Tensor, threshold: Tensor | float = 0.0, *, axis: int = -1) -> Array:
    """+1 where `binarize` gives 1, and -1 elsewhere, with a straight-through gradient.

    The derivative is that of x - threshold where |x - threshold| <= 1, and 0 elsewhere.

    Args:
      x: Any array. A `Blocked` is treated as its channels-last form.
      threshold: A scalar, or one per channel.
      axis: The channel axis.

    Returns:
      An array of x's shape and type.

    Example:
      >>> x = jnp.array([-2.0, 0.0, 0.5])
      >>> jdnn.sign_ste(x).tolist(), jax.grad(lambda x: jdnn.sign_ste(x).sum())(x).tolist()
      ([-1.0, -1.0, 1.0], [0.0, 1.0, 1.0])
    """
    x = checks.real("x", x)
    vector = x if x.ndim else x[None]
    axis = _axis("x", vector, axis)
    level = _threshold(x, threshold, vector.shape[axis])
    level = lax.broadcast_in_dim(level, vector.shape, [axis]).reshape(x.shape)

    def sign(value: Array, level: Array) -> Array:
        return jnp.where(value > level, 1, -1).astype(value.dtype)

    def ramp(value: Array, level: Array) -> Array:
        return jnp.where(jnp.abs(value - level) <= 1, value - level, 0)

    return with_derivatives_of(ramp, sign)(x.astype(level.dtype), level).astype(x.dtype)


def check_packed(name: str, bits: Shaped, length: int, channels: int) -> None:
    if bits.dtype != jnp.uint8:
        raise TypeError(f"{name} has type {bits.dtype}, but must be uint8, as binarize gives")
    needed = byte_count(channels)
    checks.shape(name, bits, length == needed, f"have {needed} bytes for {channels} channels")


def _axis(name: str, array: Shaped, axis: int) -> int:
    if not -(rank := len(array.shape)) <= checks.integer("axis", axis) < rank:
        raise ValueError(f"axis is {axis}, but must be an axis of {name}, of shape {array.shape}")
    return axis % rank


def _per_channel(name: str, value: object, channels: int) -> Array:
    array = checks.array(name, value)
    checks.shape(name, array, array.shape in ((), (channels,)), f"be () or ({channels},)")
    return jnp.broadcast_to(array, (channels,))


def _threshold(x: Array, given: object, channels: int) -> Array:
    """In the type of the comparison. A Python number does not widen it to float64."""
    threshold = checks.array("threshold", given)
    dtype = accumulator_type(x) if threshold.weak_type else accumulator_type(x, threshold)
    return checks.real("threshold", _per_channel("threshold", threshold, channels)).astype(dtype)
