"""`forms.ROTATED_IOU` and its derivatives on the CPU.

One box of a meets a vector of b's, whose fields are planes. Most such vectors are far from it, and
are never clipped.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jdnn.geometry.options import NoOptions
from jdnn.geometry.rotated_overlap import Pair, RotatedBox, are_distant, iou_along
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.tiles.bands import Bands
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import clear, cover, each, fold, lanes_at, round_up, unravel
from jdnn.typing import GridPoint, Index, Kernels, Lanes, Ref, Result

Value = TypeVar("Value")
_FIELDS = range(len(RotatedBox._fields))
# The rows of all sets are cut into about so many bands, each with its own gradient of b.
_GRADIENT_BANDS = 32


class _Lists(NamedTuple):
    """a as [N, A, fields], and b as [N, fields, B]: arrays outside a kernel, and refs inside."""

    a: Ref | Array
    b: Ref | Array

    def pair(self, n: Index, row: Index, lanes: Lanes) -> Pair:
        box = (jnp.full(lanes.size, self.a[n, row, k]) for k in _FIELDS)
        return RotatedBox(*box), RotatedBox(*(self.b[n, k, lanes] for k in _FIELDS))


def _if_near(pair: Pair, compute: Callable[[], Value], otherwise: Value) -> Value:
    return lax.cond(are_distant(*pair).all(), lambda: otherwise, compute)


def rotated_iou(pair: Pair, tangents: Sequence[Pair] = ()) -> Array:
    return _if_near(pair, lambda: iou_along(tangents, pair), jnp.zeros_like(pair[1].x))


def _matrix(cpu: Cpu, result: Result, boxes: _Lists, tangents: list[_Lists]) -> Array:
    """A grid point owns a band of the result's rows."""
    (sets, rows, columns), width = result.shape, cpu.lanes(result.dtype)
    bands = Bands.for_threads(cpu, sets * rows, among=1, per_thread=4)

    def clip_pairs(ids: GridPoint, boxes: _Lists, tangents: list[_Lists], out: Ref) -> None:
        @each(*bands.rows(ids[0]))
        def one_row(number: Index) -> None:
            n, row = unravel(number, (sets, rows))

            @cover(columns, width, width)
            def one_vector(lanes: Lanes) -> None:
                pair, *along = (lists.pair(n, row, lanes) for lists in (boxes, *tangents))
                out[n, row, lanes] = rotated_iou(pair, along)

    return cpu.run(clip_pairs, result, (bands.count,), (boxes, tangents))


def _values(cpu: Cpu, options: NoOptions, result: Result, *, a: Array, b: Array) -> Array:
    return _matrix(cpu, result, _Lists(a, b.swapaxes(1, 2)), [])


def _parted(rows: int, width: int, boxes: Array) -> _Lists:
    """Empty boxes fill b up to whole vectors of `width`."""
    a, b = jnp.split(boxes, [rows], axis=1)
    return _Lists(a, jnp.pad(b.swapaxes(1, 2), [(0, 0), (0, 0), (0, -b.shape[1] % width)]))


def _derivative(
    cpu: Cpu,
    options: NoOptions,
    result: Result,
    *,
    coordinates: Array,
    coordinate_tangents: list[Array],
) -> Array:
    boxes, *tangents = (_parted(result.shape[1], 1, x) for x in (coordinates, *coordinate_tangents))
    return _matrix(cpu, result, boxes, tangents)


def _gradient(
    cpu: Cpu,
    options: NoOptions,
    result: Result,
    *,
    out: Array,
    coordinates: Array,
    coordinate_tangents: list[Array],
) -> Array:
    """A grid point owns a band of a's boxes in one set, and its share of the gradient of all b's.

    The number of threads does not choose the bands, since they decide the order of those sums.
    """
    (sets, rows, columns), dtype = out.shape, result.dtype
    width, bands = (
        min(cpu.lanes(dtype), columns),
        Bands.at_most(max(_GRADIENT_BANDS // sets, 1), rows),
    )
    padded = round_up(columns, width)

    def sweep_sides(
        ids: GridPoint, boxes: _Lists, tangents: list[_Lists], out: Ref, gradients: dict[str, Ref]
    ) -> None:
        (n, band), of_a, of_b = ids, gradients["a"], gradients["b"]
        each(len(_FIELDS))(lambda k: clear(of_b, (n, band, k), padded))

        @each(*bands.rows(band))
        def one_row(row: Index) -> None:
            def add_vector(vector: Index, totals: list[Array]) -> list[Array]:
                lanes = lanes_at(vector * width, width)
                pair, *along = (lists.pair(n, row, lanes) for lists in (boxes, *tangents))

                def pull_back() -> list[Array]:
                    cotangent = simd.load(out.at[n, row], lanes.start, width)
                    ((own, others),) = jax.vjp(functools.partial(iou_along, along), pair)[1](
                        cotangent
                    )
                    for k in _FIELDS:
                        of_b[n, band, k, lanes] += others[k]
                    return list(map(jnp.add, totals, own))

                return _if_near(pair, pull_back, totals)

            totals = fold(padded // width, add_vector, [jnp.zeros(width, dtype)] * len(_FIELDS))
            for k, total in enumerate(totals):
                of_a[n, row, k] = total.sum()

    boxes, *tangents = (_parted(rows, width, x) for x in (coordinates, *coordinate_tangents))
    wanted = {
        "a": Result(boxes.a.shape, dtype),
        "b": Result((sets, bands.count, len(_FIELDS), padded), dtype),
    }
    found = cpu.run(sweep_sides, wanted, (sets, bands.count), (boxes, tangents, out))
    return jnp.concatenate([found["a"], found["b"][..., :columns].sum(1).swapaxes(1, 2)], axis=1)


KERNELS: Kernels = {"out": _values}
DERIVATIVE_KERNELS: Kernels = {"out": _derivative, "coordinates": _gradient}
