"""The largest pixel or sample in each bin of a box, or where it is (see `core.boxes.BOX_MAX`)."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.dtypes import sum_type
from jdnn.pallas.cpu.box_sum import triple
from jdnn.pallas.cpu.machine import Cpu
from jdnn.pallas.loops import Index, each, each_block, fold, piece
from jdnn.pallas.machine import Kernels
from jdnn.pallas.runs import bilinear, first_label, neighbours, outdoes


def _search(
    cpu: Cpu, result: Any, *, x: Array, interpolate: bool, most: int | None, **plan: Array
) -> Array:
    """A grid point owns a box, or some rows of its bins. The best so far stays in registers."""
    (sets, boxes, bins_y, bins_x, channels), dtype = result.shape, sum_type(x)
    size_y, size_x = x.shape[2:4]
    locate = result.dtype == jnp.uint32
    height = cpu.share(bins_y, among=sets * boxes)

    def box_max(ids: Any, x: Any, plan: Any, out: Any) -> None:
        box = ids[:2]
        image = plan["image"][box]

        def one_bin(i: Index, j: Index) -> None:
            run_y, run_x = triple(plan["runs_y"], *box, i), triple(plan["runs_x"], *box, j)
            top, count_y, left, count_x = (v.astype(jnp.int32) for v in run_y[::2] + run_x[::2])
            initial = plan["initial"][*box, i, j]

            def label(t: Index, s: Index) -> Array:
                pixel = (image * size_y + top + t) * size_x + left + s
                return (t * count_x + s if interpolate else pixel).astype(jnp.uint32)

            @each_block(channels, cpu.width(dtype, 1 + locate))
            def _(lanes: Any) -> None:
                def read(row: Array, column: Array) -> Array:
                    at = row.astype(jnp.uint32), column.astype(jnp.uint32)
                    return x[box[0], image, *at, lanes].astype(dtype)

                def sample(t: Index, s: Index) -> Array:
                    if not interpolate:
                        return read(top + t, left + s)
                    unit = jnp.ones((), dtype), 0, 0
                    down, across = (
                        neighbours(run_y, unit, t, size_y),
                        neighbours(run_x, unit, s, size_x),
                    )
                    return bilinear(read, down, across)

                def compare(t: Index, s: Index, state: list[Array]) -> list[Array]:
                    value, best = sample(t, s), state[0]
                    if not locate:
                        return [jnp.maximum(best, value)]
                    wins = outdoes(value, best)
                    return [jnp.where(wins, value, best), jnp.where(wins, label(t, s), state[1])]

                state = [jnp.full(lanes.size, initial)]
                if locate:
                    first = first_label(initial, label(0, 0))
                    state.append(jnp.full(lanes.size, first))
                state = fold(
                    count_y, lambda t, row: fold(count_x, functools.partial(compare, t), row), state
                )
                out[*box, i, j, lanes] = state[-1].astype(out.dtype)

        @each(*piece(ids[2], height, bins_y))
        def _(i: Index) -> None:
            each(bins_x)(functools.partial(one_bin, i))

    return cpu.run(box_max, result, (sets, boxes, pl.cdiv(bins_y, height)), (x, plan))


KERNELS: Kernels = {"out": _search}
