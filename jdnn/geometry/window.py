"""The geometry of a convolution's window."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jdnn import checks

Padding = int | str | Sequence[int | Sequence[int]]
PerAxis = int | Sequence[int]


def extent(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def named_padding(name: str) -> str:
    """TensorFlow's name. PyTorch and Keras write the same in lower case."""
    name = name.upper() if name in ("same", "valid") else name
    checks.choice("padding", name, ("SAME", "VALID"))
    return name


def explicit_padding(padding: Padding, rank: int) -> list[tuple[int, int]]:
    """Numeric padding, as a (low, high) pair per axis."""
    pairs = []
    for entry in checks.one_per_axis("padding", padding, rank):
        if isinstance(entry, tuple) and len(entry) != 2:
            raise ValueError(f"padding has the entry {entry}, but a pair must be (low, high)")
        low, high = checks.integers("padding", entry, 2, least=0)
        pairs.append((low, high))
    return pairs


def _flat_indices(shape: Sequence[int]) -> list[Array]:
    """`jnp.indices(shape)`, each flattened, in arithmetic that XLA vectorises."""
    rest, indices = jnp.arange(math.prod(shape), dtype=jnp.uint32), []
    for size in reversed(shape):
        indices.append(lax.rem(rest, jnp.uint32(size)).astype(jnp.int32))
        rest = lax.div(rest, jnp.uint32(size))
    return indices[::-1]


class Window:
    """How a kernel slides over an input: its steps, its padding, and the output's size."""

    def __init__(
        self,
        sizes: Sequence[int],
        kernel: Sequence[int],
        stride: PerAxis,
        padding: Padding,
        dilation: PerAxis,
    ):
        self.sizes, self.kernel, rank = sizes, kernel, len(sizes)
        self.stride = checks.integers("stride", stride, rank)
        self.dilation = checks.integers("dilation", dilation, rank)
        extents = tuple(map(extent, kernel, self.dilation))
        if isinstance(padding, str):
            padding = tuple(
                lax.padtype_to_pads(sizes, extents, self.stride, named_padding(padding))
            )
        self.padding = explicit_padding(padding, rank)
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
