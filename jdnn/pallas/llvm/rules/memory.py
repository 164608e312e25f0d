"""Rules for refs, which become pointers. No index can take an access outside its ref."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import DropVar, JaxprEqn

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
from jdnn.pallas.llvm.flow import switch, when
from jdnn.pallas.llvm.intrinsics import OUTLINED
from jdnn.pallas.llvm.ir import I32, I64, VOID, shaped_like
from jdnn.pallas.llvm.lowering import Lowering, aval_of, lowers
from jdnn.pallas.llvm.rules.control import outlined
from jdnn.pallas.llvm.rules.conversions import convert
from jdnn.pallas.llvm.rules.threads import add_atomically

CACHE_LINE = 64
_INT64, _UINT32 = np.dtype(np.int64), np.dtype(np.uint32)


@dataclasses.dataclass(kw_only=True)
class _MaskedRun(Value):
    """Consecutive indices from `start`. The parts say which are live; all those are in range."""

    start: ir.Value


@dataclasses.dataclass(kw_only=True)
class _Neighbour(Value):
    """Indices of element `place` of runs of `count`. The parts say where the runs start.

    The first of the neighbours to be read gathers them all, into the list `found` that they share.
    """

    place: int
    count: int
    found: list[Value]


@dataclasses.dataclass(kw_only=True)
class _Element(Value):
    """A scalar that was loaded from `address`."""

    address: ir.Value


@dataclasses.dataclass(frozen=True)
class _Index:
    """A traced index, as a leaf of Pallas's indexer tree."""

    value: Value
    aval: Aval


class _Indexer(Protocol):
    """What Pallas makes of the subscript in `ref[...]` or `ref.at[...]`."""

    indices: tuple[int | _Index | pl.Slice, ...]


_dense_strides = functools.lru_cache(maxsize=1024)(pl.strides_from_shape)


class _View(NamedTuple):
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


@lowers("run_scoped")
def _run_scoped(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    if str(eqn.source_info.name_stack).endswith(OUTLINED):
        return outlined(lowering, eqn, operands)
    jaxpr = eqn.params["jaxpr"]
    refs = list(map(aval_of, [*jaxpr.constvars, *jaxpr.invars][len(operands) :]))
    if refs and lowering.target.has_warps:
        raise unsupported("scratch in a GPU's thread")
    lines = [pl.cdiv(math.prod(ref.shape) * ref.dtype.itemsize, CACHE_LINE) for ref in refs]
    return lowering.run(
        jaxpr, operands + [scalar(lowering.allocate(n * CACHE_LINE)) for n in lines]
    )


@lowers("get")
def _get(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    builder = lowering.builder
    view, vectors = _locate(builder, eqn, operands, skip=1)
    if not view.shape:
        element = access.load(builder, view.contiguous(), is_scalar=True)
        return [_Element(element.parts, address=view.start.address)]
    if not vectors:
        return [access.load(builder, view.contiguous())]
    span, index = view.contiguous(), vectors[0].value
    if isinstance(index, _MaskedRun):
        return [_load_run(builder, span, index)]
    if isinstance(index, _Neighbour):
        index.found[:] = index.found or access.gather(builder, span, index, index.count)
        return [index.found[index.place]]
    return access.gather(builder, span, _flat_indices(builder, eqn, view, vectors))


@lowers("swap")
def _swap(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    builder, new = lowering.builder, operands[1]
    view, vectors = _locate(builder, eqn, operands, skip=2)
    span = view.contiguous()
    if vectors:
        if not isinstance(run := vectors[0].value, _MaskedRun):
            raise unsupported("a store at a vector of indices")
        _store_run(builder, span, run, new)
        return [new]  # `intrinsics.store` drops the result.
    dropped = isinstance(eqn.outvars[0], DropVar)
    old = new if dropped else access.load(builder, span, is_scalar=not view.shape)
    access.store(builder, span, new)
    return [old]


@lowers("addupdate")
def _atomic_add(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    builder, value = lowering.builder, operands[1]
    view, vectors = _locate(builder, eqn, operands, skip=2)
    if vectors:
        raise unsupported("an atomic add at a vector of indices")
    add_atomically(builder, view.contiguous(), value)
    return []


@lowers("jdnn_clamped")
def _clamped(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    return [bounds.Clamped(operands[0].parts, operands[0].lanes)]


@lowers("jdnn_masked_run")
def _masked_run(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    start, live = operands
    return [_MaskedRun(live.parts, live.lanes, start=lowering.builder.sext(start.only, I64))]


@lowers("jdnn_neighbours")
def _neighbours(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    builder, dtype = lowering.builder, aval_of(eqn.invars[0]).dtype
    count, last = eqn.params["count"], eqn.params["last"]
    bounds.check(builder, eqn, operands[0], dtype, last)
    words = each_part(lambda part: convert(builder, part, dtype, _UINT32), operands[0])
    starts = bounds.clamp(builder, words, _UINT32, last + count, count, I32)
    neighbour = functools.partial(_Neighbour, starts.parts, starts.lanes, count=count, found=[])
    return [neighbour(place=k) for k in range(count)]


@lowers("jdnn_prefetch")
def _prefetch(lowering: Lowering, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
    """The operand is a load that nothing else uses, so only its address remains."""
    address = cast(_Element, operands[0]).address
    for_reading, all_levels, of_data = I32(0), I32(3), I32(1)
    for distance in eqn.params["ahead"]:
        at = lowering.builder.gep(address, I64(distance))
        lowering.builder.call_named("llvm.prefetch.p0", VOID, at, for_reading, all_levels, of_data)
    return []


def _load_run(builder: Builder, span: access.Span, run: _MaskedRun) -> Value:
    """Dead lanes are arbitrary. With no masked load, a run inside the ref is read whole."""
    window = span.window(builder, run.start, run.lanes)
    if builder.target.masks_loads(span.dtype.itemsize) or run.lanes > span.size:
        return access.load_masked(builder, window, run)

    def load(sticks_out: int) -> list[Value]:
        return [
            access.load_masked(builder, window, run) if sticks_out else access.load(builder, window)
        ]

    sticks_out = builder.icmp_unsigned(">", run.start, I64(span.size - run.lanes))
    return switch(builder, sticks_out, 2, load)[0]


def _store_run(builder: Builder, span: access.Span, run: _MaskedRun, value: Value) -> None:
    """With no fast masked store, only a partial run is written lane by lane."""
    window = span.window(builder, run.start, run.lanes)
    if builder.target.has_mask_registers:
        return access.store_masked(builder, window, value, run)
    (live,) = builder.split(builder.fill_padding(run, 1), pl.next_power_of_2(run.lanes))
    when(
        builder,
        builder.intrinsic("vector.reduce.and", live.type.element, live),
        lambda: access.store(builder, window, value),
        lambda: access.store_masked(builder, window, value, run),
    )


def _locate(
    builder: Builder, eqn: JaxprEqn, operands: list[Value], skip: int
) -> tuple[_View, list[_Index]]:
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
    view = _View(whole, ref.shape, _dense_strides(ref.shape), varying)
    leaves = [_Index(x, aval_of(var)) for x, var in zip(operands, eqn.invars, strict=True)][skip:]
    transforms = eqn.params["tree"].unflatten(leaves)
    for transform in transforms:
        if type(transform).__name__ == "ReshapeTransform":
            view = _View(view.contiguous(), transform.shape, _dense_strides(transform.shape))
        elif not hasattr(transform, "indices"):
            raise unsupported(f"the view {transform} of a ref")
        elif vectors := [i for i in transform.indices if isinstance(i, _Index) and i.aval.shape]:
            if len(vectors) < len(view.shape) or transform is not transforms[-1]:
                raise unsupported("a vector of indices together with a slice")
            return view, vectors
        else:
            view = _narrow(builder, eqn, view, transform)
    return view, []


def _narrow(builder: Builder, eqn: JaxprEqn, view: _View, indexer: _Indexer) -> _View:
    (address, dtype, _, aligned, is_fixed), varying = view.start, None
    shape, strides, terms = [], [], []
    varying_axis, varying_size = view.varying or (-1, I64(0))
    for axis, index in enumerate(indexer.indices):
        start, length, size, stride = index, 1, view.shape[axis], view.strides[axis]
        if isinstance(index, pl.Slice):
            if index.stride != 1 or not isinstance(index.size, int) or not 0 < index.size <= size:
                raise unsupported(
                    "a slice that is strided, empty, or of a dynamic or excess length"
                )
            if axis <= varying_axis and index.size < size:
                raise unsupported("a slice along or before an axis whose length varies")
            start, length = cast(int | _Index, index.start), index.size
            shape.append(length)
            strides.append(stride)
            if axis == varying_axis:
                varying = len(shape) - 1, varying_size
            if axis <= varying_axis:
                continue
        if axis <= varying_axis and shape:
            raise unsupported("a slice before an index along or before an axis that varies")
        extent = varying_size if axis == varying_axis else I64(size)
        first = _first(builder, eqn, cast(int | _Index, start), extent, length)
        if axis < varying_axis:
            first, stride = builder.mul(first, varying_size), stride // view.shape[varying_axis]
        terms.append((first, stride))
        aligned = alignment.after(aligned, first, stride * dtype.itemsize)
    address = builder.offset(address, terms, element_type(dtype))
    address = alignment.enforced(builder, address, aligned)
    span = access.Span(address, dtype, math.prod(shape), aligned, is_fixed)
    return _View(span, tuple(shape), tuple(strides), varying)


def _first(
    builder: Builder, eqn: JaxprEqn, start: int | _Index, size: ir.Value, length: int
) -> ir.Value:
    """Where a slice begins, once it has been moved inside its axis."""
    if isinstance(start, _Index):
        index, dtype = start.value, start.aval.dtype
    elif 0 <= start <= size.low - length:
        return I64(start)
    else:
        index, dtype = scalar(builder.add(size, I64(start)) if start < 0 else I64(start)), _INT64
    if builder.target.traps:
        bounds.check(builder, eqn, index, dtype, builder.sub(size, I64(length)))
    if not isinstance(start, _Index):
        index = scalar(builder.extremum("smax", index.only, I64(0)))
    return bounds.clamp(builder, index, dtype, size, length, I64).only


def _flat_indices(builder: Builder, eqn: JaxprEqn, view: _View, vectors: Sequence[_Index]) -> Value:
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
