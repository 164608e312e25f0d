"""Finds what an index or a slice of a ref reaches. No index can lead outside its ref."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import JaxprEqn

from jdnn.pallas.llvm import access, alignment, bounds, ir
from jdnn.pallas.llvm.builder import (
    Aval,
    Buffer,
    Builder,
    Value,
    each_part,
    element_type,
    scalar,
    unsupported,
)
from jdnn.pallas.llvm.ir import I32, I64, shaped_like
from jdnn.pallas.llvm.lowering import aval_of

_INT64 = np.dtype(np.int64)


@dataclasses.dataclass
class Index:
    """A traced index, as a leaf of Pallas's indexer tree."""

    value: Value
    aval: Aval


class _Indexer(Protocol):
    """What Pallas makes of the subscript in `ref[...]` or `ref.at[...]`."""

    indices: tuple[int | Index | pl.Slice, ...]


_dense_strides = functools.lru_cache(maxsize=1024)(pl.strides_from_shape)


class View(NamedTuple):
    """A strided window of a ref, whose strides count elements. `start` says where it begins."""

    start: access.Span
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # An axis and its length at run time. The length in `shape` is only that of this trace.
    varying: tuple[int, ir.Value] | None = None

    def contiguous(self) -> access.Span:
        if self.varying:
            raise unsupported("anything but an index along an axis whose length varies")
        dense = zip(self.shape, self.strides, _dense_strides(self.shape), strict=True)
        if any(size > 1 and stride != expected for size, stride, expected in dense):
            raise unsupported("a slice that is not contiguous in its ref")
        return self.start


def locate(
    builder: Builder, eqn: JaxprEqn, operands: list[Value], skip: int
) -> tuple[View, list[Index]]:
    """The view that an access reaches, and the vectors of indices, if any, that it ends with."""
    ref = aval_of(eqn.invars[0])
    if ref.dtype.kind == "b" or 0 in ref.shape:
        raise unsupported(f"a boolean or empty ref, here {ref}")
    size = math.prod(ref.shape)
    aligned = alignment.of_buffer(builder.target, size * ref.dtype.itemsize)
    buffer = operands[0] if isinstance(operands[0], Buffer) else Buffer(operands[0].parts)
    if buffer.is_fixed and eqn.primitive.name != "get":
        raise unsupported("a store to one of the kernel's arguments")
    whole = access.Span(buffer.parts[0], ref.dtype, size, aligned, buffer.is_fixed)
    varying = None if buffer.axis is None else (buffer.axis, buffer.parts[1])
    view = View(whole, ref.shape, _dense_strides(ref.shape), varying)
    leaves = list(map(Index, operands[skip:], map(aval_of, eqn.invars[skip:])))
    transforms = eqn.params["tree"].unflatten(leaves)
    for transform in transforms:
        if type(transform).__name__ == "ReshapeTransform":
            view = View(view.contiguous(), transform.shape, _dense_strides(transform.shape))
        elif not hasattr(transform, "indices"):
            raise unsupported(f"the view {transform} of a ref")
        elif vectors := [i for i in transform.indices if isinstance(i, Index) and i.aval.shape]:
            if len(vectors) < len(view.shape) or transform is not transforms[-1]:
                raise unsupported("a vector of indices together with a slice")
            return view, vectors
        else:
            view = _narrow(builder, eqn, view, transform)
    return view, []


def _narrow(builder: Builder, eqn: JaxprEqn, view: View, indexer: _Indexer) -> View:
    (address, dtype, _, aligned, is_fixed), varying = view.start, None
    shape, strides, terms = [], [], []
    varying_axis, varying_size = view.varying or (-1, I64(0))
    for axis, index in enumerate(indexer.indices):
        start: Any = index
        length, size, stride = 1, view.shape[axis], view.strides[axis]
        if isinstance(index, pl.Slice):
            if index.stride != 1 or not isinstance(index.size, int) or not 0 < index.size <= size:
                raise unsupported(
                    "a slice that is strided, empty, or of a dynamic or excess length"
                )
            if axis <= varying_axis and index.size < size:
                raise unsupported("a slice along or before an axis whose length varies")
            start, length = index.start, index.size
            shape.append(length)
            strides.append(stride)
            if axis == varying_axis:
                varying = len(shape) - 1, varying_size
            if axis <= varying_axis:
                continue
        if axis <= varying_axis and shape:
            raise unsupported("a slice before an index along or before an axis that varies")
        if start == 0:
            continue
        extent = varying_size if axis == varying_axis else I64(size)
        first = _first(builder, eqn, start, extent, length)
        if axis < varying_axis:
            first, stride = builder.mul(first, varying_size), stride // view.shape[varying_axis]
        terms.append((first, stride))
        aligned = alignment.after(aligned, first, stride * dtype.itemsize)
    address = builder.offset(address, terms, element_type(dtype))
    address = alignment.enforced(builder, address, aligned)
    span = access.Span(address, dtype, math.prod(shape), aligned, is_fixed)
    return View(span, tuple(shape), tuple(strides), varying)


def _first(
    builder: Builder, eqn: JaxprEqn, start: int | Index, size: ir.Value, length: int
) -> ir.Value:
    """Where a slice begins, once it has been moved inside its axis."""
    if isinstance(start, Index):
        index, dtype = start.value, start.aval.dtype
    elif 0 <= start <= size.low - length:
        return I64(start)
    else:
        index, dtype = scalar(builder.add(size, I64(start)) if start < 0 else I64(start)), _INT64
    if builder.target.traps:
        bounds.check(builder, eqn, index, dtype, builder.sub(size, I64(length)))
    if not isinstance(start, Index):
        index = scalar(builder.extremum("smax", index.only, I64(0)))
    return bounds.clamp(builder, index, dtype, size, length, I64).only


def flat_indices(builder: Builder, eqn: JaxprEqn, view: View, vectors: Sequence[Index]) -> Value:
    """Gathers are fastest at 32-bit indices, so those are used wherever they suffice."""
    fits = math.prod(view.shape) < 2**31 and all(v.aval.dtype.itemsize <= 4 for v in vectors)
    element, indices = I32 if fits else I64, []
    for vector, size in zip(vectors, view.shape, strict=True):
        bounds.check(builder, eqn, vector.value, vector.aval.dtype, size - 1)
        indices.append(bounds.clamp(builder, vector.value, vector.aval.dtype, size, 1, element))

    def flatten(*parts: ir.Value) -> ir.Value:
        total = shaped_like(parts[0], element)(0)
        for part, stride in zip(parts, view.strides, strict=True):
            total = builder.add(total, builder.mul(part, part.type(stride)))
        return total

    return each_part(flatten, *indices)
