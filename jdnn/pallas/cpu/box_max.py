"""The largest pixel or sample in each bin of a box, or where it is (see `core.boxes.BOX_MAX`)."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.dtypes import sum_type
from jdnn.pallas.cpu.bin_lists import triple
from jdnn.pallas.cpu.machine import Cpu
from jdnn.pallas.loops import Index, each, each_block, fold, piece
from jdnn.pallas.machine import Kernels
from jdnn.pallas.runs import Search


def _search(cpu: Cpu, result: Any, *, x: Array, interpolated: bool, **plan: Array) -> Array:
    """A grid point owns a box, or some rows of its bins. The best so far stays in registers."""
    (sets, boxes, bins_y, bins_x, channels), dtype = result.shape, sum_type(x)
    locate = result.dtype == jnp.uint32
    height = cpu.share(bins_y, among=sets * boxes)

    def box_max(ids: Any, x: Any, plan: Any, out: Any) -> None:
        box = ids[:2]
        image = plan["image"][box]

        def one_bin(i: Index, j: Index) -> None:
            runs = triple(plan["runs_y"], *box, i), triple(plan["runs_x"], *box, j)
            count_y, count_x = (run[2].astype(jnp.int32) for run in runs)
            search = Search(image, runs, x.shape[2:4], interpolated)
            start = search.start(plan["initial"][*box, i, j])[: 1 + locate]

            @each_block(channels, cpu.width(dtype, len(start)))
            def _(lanes: Any) -> None:
                def read(row: Array, column: Array) -> Array:
                    at = row.astype(jnp.uint32), column.astype(jnp.uint32)
                    return x[box[0], image, *at, lanes].astype(dtype)

                def compare(t: Index, s: Index, state: list[Array]) -> list[Array]:
                    value = search.value(read, dtype, t, s)
                    if locate:
                        return search.advance(state, value, t, s)
                    return [jnp.maximum(state[0], value)]

                def one_row(t: Index, state: list[Array]) -> list[Array]:
                    return fold(count_x, functools.partial(compare, t), state)

                state = fold(count_y, one_row, [jnp.full(lanes.size, part) for part in start])
                out[*box, i, j, lanes] = state[-1].astype(out.dtype)

        @each(*piece(ids[2], height, bins_y))
        def _(i: Index) -> None:
            each(bins_x)(functools.partial(one_bin, i))

    return cpu.run(box_max, result, (sets, boxes, pl.cdiv(bins_y, height)), (x, plan))


KERNELS: Kernels = {"out": _search}
