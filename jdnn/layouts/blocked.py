"""oneDNN's blocked layouts, as pads, reshapes and transposes."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jdnn import checks
from jdnn.layouts import tags
from jdnn.typing import Layout

# A `Blocked`'s tag, and the true size of each axis that it splits.
_Static = tuple[str, tuple[tuple[str, int], ...]]


@jax.tree_util.register_pytree_with_keys_class
class Blocked:
    """An array in one of oneDNN's layouts. It is a pytree whose only leaf is `data`.

    Make one with `to_blocked`, or wrap a buffer that oneDNN wrote. To store one, keep its
    `data`, `tag` and `shape`.

    Args:
      data: The buffer, either flat or with one axis for each part of the tag.
      tag: oneDNN's name for the layout, such as "nChw8c" or "OIhw8i8o".
      shape: The true sizes in oneDNN's order: `[N, C, ...]`, `[O, I, ...]` or `[G, O, I, ...]`.

    Attributes:
      data: oneDNN's buffer, byte for byte, with one axis for each part of the tag.
      tag: As given.
      shape: As given.
      channels: The true number of channels: C, or O for weights.
      dtype: That of the data.

    Example:
      >>> x = jdnn.Blocked(jnp.arange(8.0), "nCw4c", (1, 3, 2))
      >>> x.data.shape, x.channels
      ((1, 1, 2, 4), 3)
      >>> jdnn.from_blocked(x).tolist()
      [[[0.0, 1.0, 2.0], [4.0, 5.0, 6.0]]]
    """

    __slots__ = ("_split_sizes", "data", "tag")

    def __init__(self, data: ArrayLike, tag: str, shape: Sequence[int]):
        parsed, data = tags.parse(tag), checks.array("data", data)
        if np.ndim(shape) != 1 or len(shape) != len(parsed.axes):
            raise ValueError(f"shape is {shape!r}, but must give the sizes of {parsed.axes!r}")
        sizes: list[Any] = [
            n if jax.export.is_symbolic_dim(n) else checks.integer("shape", n, 0) for n in shape
        ]
        stored = parsed.stored_shape(sizes)
        if data.shape not in (stored, (math.prod(stored),)):
            raise ValueError(
                f"data has shape {data.shape}, but {tuple(sizes)} in {tag!r} must have "
                f"shape {stored}, or that many elements in a row"
            )
        self.data, self.tag = data.reshape(stored), tag
        # The other sizes are read from the data, so that they follow it through `shard_map`.
        named = zip(parsed.axes, sizes, strict=True)
        self._split_sizes = tuple((axis, size) for axis, size in named if parsed.block(axis) > 1)

    @property
    def shape(self) -> tuple[int, ...]:
        parsed = tags.parse(self.tag)
        stored = self.data.shape[-len(parsed.outer) - len(parsed.inner) :]
        sizes = dict(zip(parsed.outer, stored, strict=False)) | dict(self._split_sizes)
        shape = tuple(sizes.get(axis, 0) for axis in parsed.axes)
        if parsed.stored_shape(shape) != stored:
            raise ValueError(
                f"a Blocked's data has shape {self.data.shape}, but must fit its tag {self.tag!r} "
                f"and sizes {dict(self._split_sizes)}: vmap and scan may take only an added axis"
            )
        return shape

    @property
    def channels(self) -> int:
        parsed = tags.parse(self.tag)
        return self.shape[parsed.axes.index("o" if parsed.is_weights else "c")]

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    def _check_unmapped(self) -> None:
        """Outside `vmap`, a stack of them has an axis too many for any operator."""
        stored = tags.parse(self.tag).stored_shape(self.shape)
        checks.shape("a Blocked's data", self.data, self.data.shape == stored, f"be {stored}")

    def __repr__(self) -> str:
        return f"Blocked({self.tag!r}, {dict(self._split_sizes)}, data={self.data!r})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Array]], _Static]:
        return [(jax.tree_util.GetAttrKey("data"), self.data)], (self.tag, self._split_sizes)

    @classmethod
    def tree_unflatten(cls, static: _Static, leaves: Sequence[Array]) -> "Blocked":
        blocked = object.__new__(cls)
        (blocked.tag, blocked._split_sizes), (blocked.data,) = static, leaves
        return blocked


# What an operator takes for an array.
Tensor: TypeAlias = Array | np.ndarray | Blocked


def _plain_axes(tag: tags.Tag, layout: Layout) -> str:
    checks.choice("layout", layout, checks.LAYOUTS)
    return tag.channels_last if layout == "channels_last" else tag.axes


def to_blocked(x: ArrayLike, tag: str, *, layout: Layout = "channels_last") -> Blocked:
    """Puts a plain array into one of oneDNN's layouts. Split axes are padded with zeros.

    Args:
      x: Activations `[N, ..., C]` or weights `[K..., I, O]`; channels-first, `[N, C, ...]` or
        `[O, I, K...]`. Weights for a tag with "g" have the group axis in front, in either layout.
      tag: "nChw8c", "nCdhw16c", "OIhw8i8o", "gOIhw16i16o", "OIhw4i16o4i" and so on.
      layout: That of x.

    Example:
      >>> jdnn.to_blocked(jnp.ones((2, 5, 5, 11)), "nChw8c").data.shape
      (2, 2, 5, 5, 8)
    """
    x, parsed = checks.array("x", x), tags.parse(tag)
    plain = _plain_axes(parsed, layout)
    checks.shape("x", x, x.ndim == len(plain), f"have the axes {plain!r} for the tag {tag!r}")
    return _to_blocked(x, tag, plain)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _to_blocked(x: Array, tag: str, plain: str) -> Blocked:
    parsed = tags.parse(tag)
    x = x.transpose([plain.index(axis) for axis in parsed.axes])
    pads = [(0, -size % parsed.block(a), 0) for a, size in zip(parsed.axes, x.shape, strict=True)]
    stored = parsed.stored_shape(x.shape)
    digits = lax.pad(x, jnp.zeros((), x.dtype), pads).reshape([stored[k] for k in parsed.digits])
    return Blocked(digits.transpose(np.argsort(parsed.digits)), tag, x.shape)


def from_blocked(blocked: Blocked, *, layout: Layout = "channels_last") -> Array:
    """The reverse of `to_blocked`. Whatever the padding lanes hold is dropped.

    Args:
      blocked: The array to convert.
      layout: That of the result.

    Example:
      >>> x = jdnn.to_blocked(jnp.ones((2, 5, 5, 11)), "nChw8c")
      >>> jdnn.from_blocked(x, layout="channels_first").shape
      (2, 11, 5, 5)
    """
    if not isinstance(blocked, Blocked):
        raise TypeError(f"blocked is a {type(blocked).__name__}, but must be a jdnn.Blocked")
    return _from_blocked(blocked, _plain_axes(tags.parse(blocked.tag), layout))


@functools.partial(jax.jit, static_argnums=1)
def _from_blocked(blocked: Blocked, plain: str) -> Array:
    parsed, shape = tags.parse(blocked.tag), blocked.shape
    blocked._check_unmapped()
    padded = [size + -size % parsed.block(a) for a, size in zip(parsed.axes, shape, strict=True)]
    x = blocked.data.transpose(parsed.digits).reshape(padded)
    return lax.slice(x, [0] * x.ndim, shape).transpose([parsed.axes.index(a) for a in plain])
