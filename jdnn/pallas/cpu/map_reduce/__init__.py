"""`forms.map_reduce` on the CPU: brings any domain to the rows and lanes that the kernel walks."""

import itertools
import math
from collections.abc import Sequence

from jax import Array

from jdnn.geometry.formula import Formula, Step, broadcast
from jdnn.geometry.options import MapReduceOptions
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.map_reduce import kernel
from jdnn.pallas.cpu.tuning import map_reduce as tuning
from jdnn.typing import FUSED, Arrays, Kernels, Result, Results, Shape


def _map_reduce(cpu: Cpu, options: MapReduceOptions, wanted: Results, **operands: Array) -> Arrays:
    arrays, results = options.in_order(operands), list(wanted.values())
    found = _compute(cpu, options.formula, options.domain(*arrays, *results), arrays, results)
    return dict(zip(wanted, found, strict=True))


def _compute(
    cpu: Cpu, formula: Formula, domain: Shape, arrays: Sequence[Array], results: Sequence[Result]
) -> list[Array]:
    """The results, each in some shape of the right size."""
    domain, *shapes = _merged([domain, *(a.shape for a in arrays), *(r.shape for r in results)])
    factor, count = _widening(domain, shapes, cpu.lanes(results[0].dtype)), len(arrays)
    run, wide = kernel.run, shapes
    if factor > 1:
        domain, *shapes = (_split(shape, factor) for shape in (domain, *shapes))
        run, wide = _compute, [_widened(shape, domain) for shape in shapes]
    arrays = [broadcast(a.reshape(shapes[k]), wide[k]) for k, a in enumerate(arrays)]
    likes = [Result(wide[k], result.dtype) for k, result in enumerate(results, count)]
    parts = run(cpu, formula, domain, arrays, likes)
    if factor > 1:
        parts = [part.reshape(like.shape) for part, like in zip(parts, likes, strict=True)]
    return _add_up(cpu, parts, shapes[count:])


def _add_up(cpu: Cpu, parts: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
    """Adds up partial sums along the axes that are 1 in their results' shapes."""
    totals = list(parts)
    kinds = [(part.shape, shape) for part, shape in zip(parts, shapes, strict=True)]
    for domain, shape in dict.fromkeys(kinds):
        if domain != shape:
            alike = [k for k, kind in enumerate(kinds) if kind == (domain, shape)]
            steps = tuple(Step("operand", (), parts[k].dtype, n) for n, k in enumerate(alike))
            copy, arrays = Formula(steps, tuple(range(len(steps)))), [parts[k] for k in alike]
            sums = _compute(cpu, copy, domain, arrays, [Result(shape, a.dtype) for a in arrays])
            for k, total in zip(alike, sums, strict=True):
                totals[k] = total
    return totals


def _merged(shapes: Sequence[Shape]) -> list[Shape]:
    """Joins neighbouring axes that every array either has both of or lacks. Two at least remain."""
    axes = [sizes for sizes in zip(*shapes, strict=True) if max(sizes) > 1]
    runs = itertools.groupby(axes, key=lambda sizes: [size > 1 for size in sizes])
    joined = [tuple(map(math.prod, zip(*run, strict=True))) for _, run in runs]
    return list(zip(*[(1,) * len(shapes)] * (2 - len(joined)), *joined, strict=True))


def _widening(domain: Shape, shapes: Sequence[Shape], lanes: int) -> int:
    """How many rows are to lie end to end, so that vectors are full: 8 of 3 channels, say.

    An array that has only one of the two axes is then broadcast along the other.
    """
    *outer, rows, length = domain
    factors = [rows] if outer and rows * length <= tuning.WIDEST_LANES else []
    if length % lanes and length < tuning.SHORT_LANES:
        factors += [n for n in (lanes, *range(2 * lanes, 1, -1)) if rows % n == 0]

    def is_cheap(factor: int) -> bool:
        whole, parts = _split(domain, factor), [_split(shape, factor) for shape in shapes]
        grown = [wide for shape in parts if (wide := _widened(shape, whole)) != shape]
        return all(math.prod(shape) * tuning.SPARE_SHARE <= math.prod(domain) for shape in grown)

    return next(filter(is_cheap, factors), 1)


def _split(shape: Shape, factor: int) -> Shape:
    *outer, rows, length = shape
    return *outer, max(rows // factor, 1), min(rows, factor), length


def _widened(shape: Shape, domain: Shape) -> Shape:
    return shape if shape[-2:] == (1, 1) else (*shape[:-2], *domain[-2:])


KERNELS: Kernels = {FUSED: _map_reduce}
