"""The geometry of a convolution's window."""

import math
from collections.abc import Collection, Sequence
from typing import cast, get_args

import jax.numpy as jnp
from jax import Array, lax

from jdnn import checks
from jdnn.geometry.margins import PaddingMode

Padding = int | str | Sequence[int | Sequence[int]]
PerAxis = int | Sequence[int]

# TensorFlow's and `lax`'s, which say only how wide the padding is.
SIZE_NAMES = "SAME", "SAME_LOWER", "VALID"
# Flax's, which also say what it holds.
_MODE_NAMES: dict[str, PaddingMode] = {"CIRCULAR": "circular", "REFLECT": "reflect"}


def extent(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def steps(name: str, value: PerAxis | None, rank: int) -> tuple[int, ...]:
    """A stride or a dilation. Flax's layers hold None for 1."""
    return checks.integers(name, 1 if value is None else value, rank)


def named_padding(name: str, allowed: Collection[str]) -> str:
    """The name in capitals. PyTorch and Keras write it in lower case."""
    name = name.upper() if name.upper() in allowed else name
    checks.choice("padding", name, allowed)
    return name


def read_padding_mode(
    mode: object, padding: Padding, allowed: Collection[str] = get_args(PaddingMode)
) -> PaddingMode:
    """What the padding holds, by either argument. Equinox writes the mode in capitals."""
    mode = mode.lower() if isinstance(mode, str) and mode.lower() in allowed else mode
    checks.choice("padding_mode", mode, allowed)
    implied = _MODE_NAMES.get(padding.upper()) if isinstance(padding, str) else None
    if implied and mode not in ("zeros", implied):
        raise ValueError(f"padding_mode is {mode!r}, but padding={padding!r} means {implied!r}")
    return implied or cast(PaddingMode, mode)


def _named_pairs(
    name: str, sizes: Sequence[int], extents: Sequence[int], stride: Sequence[int]
) -> Sequence[tuple[int, int]]:
    if name in _MODE_NAMES:  # Unlike "SAME", these are as wide whatever the stride.
        return [((reach - 1) // 2, reach // 2) for reach in extents]
    if name != "CAUSAL":
        return lax.padtype_to_pads(sizes, extents, stride, name)
    if len(sizes) > 1:
        raise checks.ShapeError(
            f'padding is "CAUSAL", which needs one spatial axis, but x has {len(sizes)}; '
            "give a (low, high) pair for each"
        )
    return [(extents[0] - 1, 0)]


def explicit_padding(padding: Padding, rank: int) -> list[tuple[int, int]]:
    """Numeric padding, as a (low, high) pair per axis."""
    pairs = []
    for entry in checks.one_per_axis("padding", padding, rank):
        if isinstance(entry, tuple) and len(entry) != 2:
            raise ValueError(f"padding has the entry {entry}, but a pair must be (low, high)")
        low, high = checks.integers("padding", entry, 2, least=0)
        pairs.append((low, high))
    return pairs


def read_padding(
    padding: Padding,
    sizes: Sequence[int],
    extents: Sequence[int],
    stride: Sequence[int],
    padding_mode: PaddingMode | None = None,
) -> list[tuple[int, int]]:
    """Padding by number or by name. Names that set a mode need an operator that has one."""
    if isinstance(padding, str):
        names = *SIZE_NAMES, "CAUSAL", *(_MODE_NAMES if padding_mode else ())
        padding = tuple(_named_pairs(named_padding(padding, names), sizes, extents, stride))
    return explicit_padding(padding, len(sizes))


def _flat_indices(shape: Sequence[int]) -> list[Array]:
    """`jnp.indices(shape)`, each flattened, in arithmetic that XLA vectorises."""
    rest, indices = jnp.arange(math.prod(shape), dtype=jnp.uint32), []
    for size in reversed(shape):
        indices.append(lax.rem(rest, jnp.uint32(size)).astype(jnp.int32))
        rest = lax.div(rest, jnp.uint32(size))
    return indices[::-1]


class Window:
    """How a kernel slides over an input: its steps, its padding, and the output's size.

    An operator that can pad only with zeros passes no `padding_mode`.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        kernel: Sequence[int],
        stride: PerAxis | None,
        padding: Padding,
        dilation: PerAxis | None,
        padding_mode: PaddingMode | None = None,
    ):
        self.sizes, self.kernel, rank = sizes, kernel, len(sizes)
        self.stride = steps("stride", stride, rank)
        self.dilation = steps("dilation", dilation, rank)
        extents = tuple(map(extent, kernel, self.dilation))
        self.padding = read_padding(padding, sizes, extents, self.stride, padding_mode)
        padded = tuple(size + sum(pair) for size, pair in zip(sizes, self.padding, strict=True))
        checks.count("the padded size of x", max(padded))
        spare = [size - reach for size, reach in zip(padded, extents, strict=True)]
        if min(spare) < 0:
            raise checks.ShapeError(
                f"weight spans {extents} with its dilation, but must fit in x, "
                f"whose spatial size is {padded} with its padding"
            )
        self.output = tuple(room // step + 1 for room, step in zip(spare, self.stride, strict=True))

    def origins(self) -> list[Array]:
        """For each axis, the input pixel under the first tap of every output, flat."""
        axes = zip(_flat_indices(self.output), self.stride, self.padding, strict=True)
        return [index * step - low for index, step, (low, _) in axes]

    def taps(self) -> list[Array]:
        """For each axis, the input pixel under every tap: [outputs..., kernel...], flat."""
        rank, indices = len(self.kernel), _flat_indices((*self.output, *self.kernel))
        return [
            indices[k] * self.stride[k] + indices[rank + k] * self.dilation[k] - low
            for k, (low, _) in enumerate(self.padding)
        ]
