"""Loads, stores and gathers of whole values. Callers have already clamped the indices."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jax.experimental import pallas as pl

from jdnn.pallas.llvm import ir
from jdnn.pallas.llvm.builder import Builder, Value, element_type, scalar
from jdnn.pallas.llvm.ir import I1, I32, I64, VOID, shaped_like

_BOOL = np.dtype(bool)


class Span(NamedTuple):
    """`size` consecutive elements in memory. The address is a multiple of `alignment`.

    One that `is_fixed` lies wholly in an argument, which no kernel writes.
    """

    address: ir.Value
    dtype: np.dtype
    size: int
    alignment: int = 1
    is_fixed: bool = False

    def alignment_at(self, index: int) -> int:
        return max(math.gcd(self.alignment, index * self.dtype.itemsize), self.dtype.itemsize)

    def at(self, builder: Builder, index: int) -> ir.Value:
        return self.window(builder, I64(index), 1).address if index else self.address

    def window(self, builder: Builder, start: ir.Value, size: int) -> "Span":
        address = builder.gep(self.address, start, element_type(self.dtype))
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
    element, align = element_type(span.dtype), span.alignment_at
    read = functools.partial(builder.load, is_fixed=span.is_fixed)
    if is_scalar:
        return scalar(read(span.address, element, span.dtype.itemsize))
    if _masks_tail(builder, span):  # LLVM drops the masks of the other parts.
        return load_masked(builder, span, builder.constant(np.ones(span.size), _BOOL))
    pieces = [
        read(span.at(builder, p.start), ir.vector(element, len(p)), align(p.start))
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
            builder.store(data, span.at(builder, piece.start), align=span.alignment_at(piece.start))


def load_masked(builder: Builder, span: Span, live: Value) -> Value:
    """Lanes that are not live touch no memory, and are 0."""
    parts, align = [], I32(span.dtype.itemsize)
    for lanes, mask in zip(
        builder.spans(span.size), builder.fill_padding(live, 0).parts, strict=True
    ):
        kind, address = shaped_like(mask, element_type(span.dtype)), span.at(builder, lanes.start)
        parts.append(builder.intrinsic("masked.load", kind, address, align, mask, kind.zero))
    return Value(tuple(parts), span.size)


def store_masked(builder: Builder, span: Span, value: Value, live: Value) -> None:
    masks, align = builder.fill_padding(live, 0).parts, I32(span.dtype.itemsize)
    for lanes, part, mask in zip(builder.spans(span.size), value.parts, masks, strict=True):
        builder.intrinsic("masked.store", VOID, part, span.at(builder, lanes.start), align, mask)


def gather(builder: Builder, span: Span, starts: Value, count: int = 1) -> list[Value]:
    """`span[starts + k]` for each k below `count`. Neighbours are read together."""
    step = 8 // span.dtype.itemsize if span.size * span.dtype.itemsize >= 8 else 1

    def gather_part(part: ir.Value) -> list[ir.Value]:
        if span.dtype.itemsize == 4 and count >= 4 and part.type.count >= 4:
            return _gather_quads(builder, span, part, count)
        runs = (range(count)[skipped:][:step] for skipped in range(0, count, step))
        return [element for run in runs for element in _gather_run(builder, span, part, run)]

    by_part = map(gather_part, starts.parts)
    return [Value(parts, starts.lanes) for parts in zip(*by_part, strict=True)]


def _gather_quads(builder: Builder, span: Span, starts: ir.Value, count: int) -> list[ir.Value]:
    """Loads four 32-bit neighbours for each lane, and transposes them in blocks of 4 by 4.

    If `count` is no multiple of 4, the last four overlap those before them.
    """
    quad, lanes = ir.vector(element_type(span.dtype), 4), starts.type.count
    runs = [span.window(builder, start, count) for start in _scalars(builder, starts)]
    blocks = np.arange(0, lanes, 4)[:, None]

    def mix(a: ir.Value, b: ir.Value, *picks: int) -> ir.Value:
        return builder.take([a, b], (blocks + np.array(picks)).ravel())

    elements: list[ir.Value] = []
    while len(elements) < count:
        first = min(len(elements), count - 4)
        quads = [builder.load(run.at(builder, first), quad, align=4) for run in runs]
        a, b, c, d = (builder.take(quads[k::4], np.arange(lanes)) for k in range(4))
        zips = [
            [mix(*pair, k, k + lanes, k + 1, k + 1 + lanes) for pair in ((a, b), (c, d))]
            for k in (0, 2)
        ]
        columns = [mix(p, q, k, k + 1, k + lanes, k + 1 + lanes) for p, q in zips for k in (0, 2)]
        elements += columns[len(elements) - first :]
    return elements


def _gather_run(builder: Builder, span: Span, starts: ir.Value, run: range) -> list[ir.Value]:
    """Reads a word for each lane. One that would pass the span's end is read early and shifted."""
    itemsize, element, kind = span.dtype.itemsize, element_type(span.dtype), starts.type
    first = read_at = builder.add(starts, kind(run.start))
    # A word as wide as an index stays in the index's lane, and x86 gathers nothing narrower.
    widens = span.size * itemsize >= 4 and (builder.target.gathers or len(run) > 1)
    per_word = max(pl.next_power_of_2(len(run)), 4 // itemsize if widens else 1)
    if per_word == 1:
        return [_gather_words(builder, span, first, element)]
    if per_word > len(run):
        read_at = builder.extremum("umin", first, kind(span.size - per_word))
    bits = 8 * itemsize
    words = _gather_words(builder, span, read_at, ir.integer(bits * per_word))
    if itemsize == 4:  # One shuffle of two registers is cheaper than narrowing each.
        pairs = builder.bitcast(words, ir.vector(element, 2 * kind.count))
        return [builder.take([pairs], 2 * np.arange(kind.count) + k) for k in range(2)]
    early = builder.mul(builder.sub(first, read_at), kind(bits))
    resize = builder.zext if bits * per_word > kind.width else builder.trunc
    words = builder.lshr(words, resize(early, words.type))
    halves = [words]
    if bits * per_word == 64:
        pairs = builder.bitcast(words, ir.vector(I32, 2 * kind.count))
        halves = [builder.take([pairs], 2 * np.arange(kind.count) + k) for k in range(2)]
    shifted = [builder.lshr(half, half.type(by)) for half in halves for by in range(0, 32, bits)]
    return [builder.trunc(each, shaped_like(starts, element)) for each in shifted[: len(run)]]


def _gather_words(builder: Builder, span: Span, indices: ir.Value, word: ir.Type) -> ir.Value:
    kind, align = shaped_like(indices, word), span.dtype.itemsize
    stride = ir.integer(8 * align)
    if builder.target.gathers:
        addresses = builder.gep(span.address, indices, stride)
        every_lane = shaped_like(indices, I1)(1)
        return builder.intrinsic(
            "masked.gather", kind, addresses, I32(align), every_lane, kind.zero
        )
    words = kind.zero
    for lane, index in enumerate(_scalars(builder, indices)):
        address = builder.gep(span.address, index, stride)
        loaded = builder.load(address, word, align=align)
        words = builder.insert_element(words, loaded, I32(lane))
    return words


def _scalars(builder: Builder, indices: ir.Value) -> Iterator[ir.Value]:
    """Each lane as an int64. Extraction is what limits a gather, so it takes two lanes at once."""
    count = indices.type.count
    if count == 1 or indices.type.element == I64 or builder.target.is_cuda:
        yield from (
            builder.zext(builder.extract_element(indices, I32(k)), I64) for k in range(count)
        )
        return
    pairs = builder.bitcast(indices, ir.vector(I64, count // 2))
    for k in range(count // 2):
        # Seeing into a pair, LLVM may go back to extracting each lane. And if LLVM 22 knows that
        # the indices are small and even, its x86 addresses can lose the mask of the low half.
        pair = builder.opaque(builder.extract_element(pairs, I32(k)))
        yield builder.and_(pair, I64(2**32 - 1))
        yield builder.lshr(pair, I64(32))
