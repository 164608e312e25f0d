"""The graph that the passes work on. It has no effects, and is known by its outputs alone."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.sharding import PartitionSpec

from jdnn.typing import Shape


@dataclasses.dataclass(eq=False)
class Value:
    """An input of the graph, a constant, or a result of its `maker`."""

    aval: ShapedArray
    maker: "Node | None" = None
    constant: Any = None

    @property
    def shape(self) -> Shape:
        return self.aval.shape

    @property
    def dtype(self) -> np.dtype:
        return self.aval.dtype

    @property
    def size(self) -> int:
        return self.aval.size

    @property
    def is_literal(self) -> bool:
        """Whether this is a scalar whose value is known."""
        return self.constant is not None and not self.shape

    def made_by(self, *names: str) -> "Node | None":
        return self.maker if self.maker and self.maker.name in names else None


@dataclasses.dataclass(eq=False)
class Node:
    """`outputs = function(*inputs, **params)`. Unless `is_jdnns`, it is one of JAX's equations."""

    name: str
    function: Callable[..., Sequence[Array]]
    inputs: Sequence[Value]
    params: Mapping[str, Any]
    outputs: Sequence[Value] = ()
    is_jdnns: bool = True

    def making(self, outputs: Sequence[Value]) -> Sequence[Value]:
        """Takes over as the maker of these values."""
        self.outputs = outputs
        for value in outputs:
            value.maker = self
        return outputs


def ordered(outputs: Sequence[Value]) -> list[Node]:
    """The nodes that the outputs need, each after those whose results it reads."""
    done: dict[Node, None] = {}
    pending = [value.maker for value in reversed(outputs) if value.maker]
    while pending:
        missing = [v.maker for v in pending[-1].inputs if v.maker and v.maker not in done]
        if missing:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def count_reads(outputs: Sequence[Value]) -> collections.Counter[Value]:
    reads = (value for node in ordered(outputs) for value in node.inputs)
    return collections.Counter([*outputs, *reads])


def rearranged(aval: ShapedArray, axes: Sequence[int | None]) -> ShapedArray:
    """The type of an array with these of another's axes. None is a new one of size 1."""
    spec = (*aval.sharding.spec, *[None] * aval.ndim)
    sharding = aval.sharding.update(
        spec=PartitionSpec(*(k if k is None else spec[k] for k in axes))
    )
    return aval.update(
        shape=tuple(1 if k is None else aval.shape[k] for k in axes), sharding=sharding
    )


def run(arguments: Mapping[Value, Array], outputs: Sequence[Value]) -> list[Array]:
    """Computes the outputs from the graph's inputs."""
    arrays = dict(arguments)
    for node in ordered(outputs):
        results = _call(node, [arrays.get(value, value.constant) for value in node.inputs])
        arrays.update(zip(node.outputs, results, strict=True))
    return [arrays.get(value, value.constant) for value in outputs]


def _call(node: Node, args: Sequence[Array]) -> Sequence[Array]:
    """jdnn's nodes run on their results' mesh, and leave the shardings inside them to XLA."""

    def call(*args: Array) -> Sequence[Array]:
        return node.function(*args, **node.params)

    if not node.is_jdnns or (mesh := node.outputs[0].aval.sharding.mesh).empty:
        return call(*args)
    specs = [value.aval.sharding.spec for value in node.outputs]
    with jax.sharding.use_abstract_mesh(mesh):
        if not mesh.explicit_axes:
            return call(*args)
        return jax.sharding.auto_axes(call, axes=mesh.explicit_axes, out_sharding=specs)(*args)
