"""Finds one shape in which arrays that were reshaped and broadcast differently all line up.

A reshape keeps the order of the elements, so an axis is known by its *span*: its stride in the flat
array, and its stride times its size.
"""

import itertools
import math
from collections.abc import Iterable

from jdnn.typing import Shape

Span = tuple[int, int]


def spans(shape: Shape, own: Shape) -> tuple[Span, ...]:
    """Where an array of the shape `own` varies, when it is broadcast to `shape`."""
    found: list[Span] = []
    for k in reversed(range(len(own))):
        if own[k] > 1:
            low = math.prod(shape[k + 1 :])
            found.append((found.pop()[0] if found and found[-1][1] == low else low, low * own[k]))
    return tuple(found)


def edges(shape: Shape) -> set[int]:
    """Both ends of every axis's span."""
    return {math.prod(shape[k:]) for k in range(len(shape) + 1)}


def common_shape(shapes: Iterable[Shape]) -> Shape | None:
    """The shape that splits the axes of all these, which have one size. 6x4 and 4x6 have none."""
    ends = sorted(set().union(*map(edges, shapes)), reverse=True)
    if any(high % low for high, low in itertools.pairwise(ends)):
        return None
    return tuple(high // low for high, low in itertools.pairwise(ends))


def shape_in(domain: Shape, own: tuple[Span, ...]) -> Shape | None:
    """The shape, with the domain's rank, of an array that varies there, if it has one."""
    if not edges(domain).issuperset(itertools.chain(*own)):
        return None
    strides = (math.prod(domain[k + 1 :]) for k in range(len(domain)))
    varies = (any(low <= stride < high for low, high in own) for stride in strides)
    return tuple(size if flag else 1 for size, flag in zip(domain, varies, strict=True))
