"""Loads, stores and gathers of whole values. Callers have already clamped the indices."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from jax.experimental import pallas as pl
from llvmlite import ir

from jdnn.pallas.llvm.builder import (
    I1,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Builder,
    Value,
    each_part,
    element_type,
    scalar,
    shaped_like,
)

_BOOL = np.dtype(bool)


@dataclasses.dataclass(frozen=True)
class Span:
    """`size` consecutive elements in memory."""

    address: ir.Value
    dtype: np.dtype
    size: int

    def at(self, builder: Builder, index: int) -> ir.Value:
        return self.window(builder, I64(index), 1).address if index else self.address

    def window(self, builder: Builder, start: ir.Value, size: int) -> "Span":
        address = builder.gep(self.address, [start], source_etype=element_type(self.dtype))
        return Span(address, self.dtype, size)


def _pieces(lanes: range, size: int) -> Iterator[range]:
    """Ranges of power-of-two lengths that cover those of these lanes that are below `size`."""
    start, stop = lanes.start, min(lanes.stop, size)
    while start < stop:
        piece = range(start, start + (1 << (stop - start).bit_length() - 1))
        yield piece
        start = piece.stop


def _masks_tail(builder: Builder, span: Span) -> bool:
    return builder.target.has_mask_registers and builder.spans(span.size)[-1].stop > span.size


def load(builder: Builder, span: Span, *, is_scalar: bool = False) -> Value:
    """A padded last part is one masked load on AVX-512, and a few narrower loads elsewhere."""
    element, align = element_type(span.dtype), span.dtype.itemsize
    if is_scalar:
        return scalar(builder.load(span.address, typ=element, align=align))
    if _masks_tail(builder, span):  # LLVM drops the masks of the other parts.
        return load_masked(builder, span, builder.constant(np.ones(span.size), _BOOL))
    pieces = [
        builder.load(span.at(builder, p.start), typ=ir.VectorType(element, len(p)), align=align)
        for lanes in builder.spans(span.size)
        for p in _pieces(lanes, span.size)
    ]
    return builder.join(pieces, span.size)


def store(builder: Builder, span: Span, value: Value) -> None:
    if _masks_tail(builder, span):
        return store_masked(builder, span, value, builder.constant(np.ones(span.size), _BOOL))
    for lanes, part in zip(builder.spans(span.size), value.parts, strict=True):
        for piece in _pieces(lanes, span.size):
            data = part if piece == lanes else builder.take([part], np.array(piece) - lanes.start)
            builder.store(data, span.at(builder, piece.start), align=span.dtype.itemsize)


def load_masked(builder: Builder, span: Span, live: Value) -> Value:
    """Lanes that are not live touch no memory, and are 0."""
    parts, align = [], I32(span.dtype.itemsize)
    for lanes, mask in zip(
        builder.spans(span.size), builder.fill_padding(live, 0).parts, strict=True
    ):
        kind, address = shaped_like(mask, element_type(span.dtype)), span.at(builder, lanes.start)
        parts.append(builder.intrinsic("masked.load", kind, address, align, mask, kind(None)))
    return Value(tuple(parts), span.size)


def store_masked(builder: Builder, span: Span, value: Value, live: Value) -> None:
    masks, align = builder.fill_padding(live, 0).parts, I32(span.dtype.itemsize)
    for lanes, part, mask in zip(builder.spans(span.size), value.parts, masks, strict=True):
        builder.intrinsic("masked.store", VOID, part, span.at(builder, lanes.start), align, mask)


def gather(builder: Builder, span: Span, starts: Value, place: int = 0, count: int = 1) -> Value:
    """`span[starts + place]`, where `count` elements from each start lie in the span.

    Neighbours are read together, as words of up to 8 bytes. Each of them emits its word's gather,
    and LLVM merges those. A word that would pass the span's end is read early, and shifted.
    """
    itemsize, element = span.dtype.itemsize, element_type(span.dtype)
    skipped = place - place % (8 // itemsize)
    wanted = min(count - skipped, 8 // itemsize)
    per_word = max(pl.next_power_of_2(wanted), 4 // itemsize if builder.target.gathers else 1)
    if per_word > span.size:
        skipped, wanted, per_word = place, 1, 1
    word = element if per_word == 1 else ir.IntType(8 * itemsize * per_word)

    def gather_part(start: ir.Value) -> ir.Value:
        kind = start.type
        first = read_at = builder.add(start, kind(skipped))
        if per_word > wanted:
            read_at = builder.intrinsic("umin", kind, first, kind(span.size - per_word))
        words = _gather_words(builder, span, read_at, word)
        if per_word == 1:
            return words
        if itemsize == 4:  # One shuffle of two registers is cheaper than narrowing each.
            pairs = builder.bitcast(words, ir.VectorType(element, 2 * kind.count))
            return builder.take([pairs], 2 * np.arange(kind.count) + place - skipped)
        early = builder.mul(builder.sub(first, read_at), kind(8 * itemsize))
        resize = builder.zext if word.width > kind.element.width else builder.trunc
        words = builder.lshr(words, resize(early, words.type))
        words = builder.lshr(words, words.type(8 * itemsize * (place - skipped)))
        return builder.trunc(words, shaped_like(start, element))

    return each_part(gather_part, starts)


def _gather_words(builder: Builder, span: Span, indices: ir.Value, word: ir.Type) -> ir.Value:
    kind, align = shaped_like(indices, word), span.dtype.itemsize
    stride = ir.ArrayType(I8, align)
    if builder.target.gathers:
        addresses = builder.gep(span.address, [indices], source_etype=stride)
        addresses.type = shaped_like(indices, POINTER)  # llvmlite knows only scalar addresses.
        every_lane = shaped_like(indices, I1)(1)
        return builder.intrinsic(
            "masked.gather", kind, addresses, I32(align), every_lane, kind(None)
        )
    words = kind(None)
    for lane in map(I32, range(kind.count)):
        index = builder.zext(builder.extract_element(indices, lane), I64)
        address = builder.gep(span.address, [index], source_etype=stride)
        words = builder.insert_element(words, builder.load(address, typ=word, align=align), lane)
    return words
