"""Rules for primitives that only move lanes.

Each is run in NumPy on the lanes' own numbers, and what comes out is the shuffle to emit.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import JaxprEqn

from jdnn.pallas.llvm import ir
from jdnn.pallas.llvm.builder import Builder, Positions, Value, scalar, unsupported
from jdnn.pallas.llvm.ir import I32
from jdnn.pallas.llvm.lowering import Lowering, aval_of, lowers
from jdnn.pallas.llvm.rules.conversions import convert


def _broadcast_in_dim(eqn: JaxprEqn, x: Positions) -> Positions:
    shape, kept = eqn.params["shape"], eqn.params["broadcast_dimensions"]
    added = [axis for axis in range(len(shape)) if axis not in kept]
    return np.broadcast_to(np.expand_dims(x.transpose(np.argsort(kept)), added), shape)


def _slice(eqn: JaxprEqn, x: Positions) -> Positions:
    starts, limits = eqn.params["start_indices"], eqn.params["limit_indices"]
    return x[*map(slice, starts, limits, eqn.params["strides"] or itertools.repeat(1))]


def _split(eqn: JaxprEqn, x: Positions) -> list[Positions]:
    return np.split(x, np.cumsum(eqn.params["sizes"])[:-1], eqn.params["axis"])


# From an equation and its operands to its result or results, up to a reshape.
_MOVES: dict[str, Callable[..., Positions | Sequence[Positions]]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "broadcast_to": lambda eqn, x: np.broadcast_to(x, eqn.params["shape"]),
    "concatenate": lambda eqn, *xs: np.concatenate(xs, eqn.params["dimension"]),
    "reshape": lambda eqn, x: x.transpose(eqn.params["dimensions"] or range(x.ndim)),
    "rev": lambda eqn, x: np.flip(x, eqn.params["dimensions"]),
    "slice": _slice,
    "split": _split,
    "squeeze": lambda eqn, x: x,
    "stack": lambda eqn, *xs: np.stack(xs, eqn.params["axis"]),
    "tile": lambda eqn, x: np.tile(x, eqn.params["reps"]),
    "transpose": lambda eqn, x: x.transpose(eqn.params["permutation"]),
    "unstack": lambda eqn, x: list(np.moveaxis(x, eqn.params["axis"], 0)),
    "jdnn_shuffle": lambda eqn, *xs: [np.concatenate(xs)[list(eqn.params["positions"])]],
}


@lowers(*_MOVES)
def _move(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    builder, numbered, first = lowering.builder, [], 0
    if eqn.primitive.name == "broadcast_in_dim" and operands[0].lanes == 1:
        like = aval_of(eqn.outvars[0])
        if like.shape and like.size:
            return [builder.splat(operands[0], like.size)]
    for var, operand in zip(eqn.invars, operands, strict=True):
        numbered.append(first + np.arange(operand.lanes).reshape(aval_of(var).shape))
        first += sum(part.type.count for part in operand.parts)
    moved = _MOVES[eqn.primitive.name](eqn, *numbered)
    parts = [part for operand in operands for part in operand.parts]
    results = zip(moved if eqn.primitive.multiple_results else [moved], eqn.outvars, strict=True)
    return [_pick(builder, parts, np.reshape(lanes, aval_of(var).shape)) for lanes, var in results]


def _pick(builder: Builder, parts: Sequence[ir.Value], positions: Positions) -> Value:
    if not positions.size:
        return Value((), 0)
    if positions.ndim and not positions.any():
        return builder.splat(scalar(parts[0]), positions.size)
    return builder.shuffle(parts, positions)


def broadcast_operands(builder: Builder, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    """A lanewise equation's operands, each with the shape of its result."""
    shape = aval_of(eqn.outvars[0]).shape
    if not shape:
        return list(operands)

    def broadcast(value: Value, own: tuple[int, ...]) -> Value:
        if own == shape:
            return value
        if value.lanes == 1 and 0 not in shape:
            return builder.splat(value, math.prod(shape))
        lanes = np.arange(value.lanes).reshape(own)
        return _pick(builder, value.parts, np.broadcast_to(lanes, shape))

    return [broadcast(x, aval_of(var).shape) for x, var in zip(operands, eqn.invars, strict=True)]


@lowers("iota")
def _iota(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    like = aval_of(eqn.outvars[0])
    return [lowering.builder.constant(np.indices(like.shape)[eqn.params["dimension"]], like.dtype)]


@lowers("dynamic_slice")
def _dynamic_slice(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    """`vector[index]`. JAX has already made a negative index count from the end."""
    if tuple(eqn.params["slice_sizes"]) != (1,):
        raise unsupported("the primitive 'dynamic_slice', except for one lane of a vector")
    builder, (vector, index), dtype = lowering.builder, operands, aval_of(eqn.invars[1]).dtype
    lane = convert(builder, index.only, dtype, np.dtype(np.int64))
    if dtype.kind == "i":
        lane = builder.extremum("smax", lane, lane.type(0))
    lane = builder.extremum("umin", lane, lane.type(vector.lanes - 1))
    (whole,) = builder.split(vector, pl.next_power_of_2(vector.lanes))
    return [builder.splat(scalar(builder.extract_element(whole, builder.trunc(lane, I32))), 1)]
