"""`forms.ROI_MAX`: the largest pixel or sample in each bin of a box, and where it is."""

import functools

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from jdnn.dtypes import accumulator_type
from jdnn.geometry.options import RoiMaxOptions
from jdnn.geometry.roi_bins import Search
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.roi_lists import triple
from jdnn.pallas.loops import chunk, each, each_block, fold
from jdnn.typing import Arrays, GridPoint, Index, Lanes, Ref, Refs, Results


def search(cpu: Cpu, options: RoiMaxOptions, wanted: Results, *, x: Array, **bins: Array) -> Arrays:
    """A grid point owns a box, or some rows of its bins. The best so far stays in registers."""
    (sets, boxes, bins_y, bins_x, channels), dtype = wanted["out"].shape, accumulator_type(x)
    locate = "argmax" in wanted
    height = cpu.chunk_size(bins_y, among=sets * boxes)

    def roi_max(ids: GridPoint, x: Ref, bins: Refs, results: Refs) -> None:
        box = ids[:2]
        image = bins["image"][box]

        def one_bin(i: Index, j: Index) -> None:
            runs = triple(bins["runs_y"], *box, i), triple(bins["runs_x"], *box, j)
            count_y, count_x = (run[2].astype(jnp.int32) for run in runs)
            search = Search(image, runs, x.shape[2:4], options.interpolated)
            start = search.start(bins["initial"][*box, i, j])[: 1 + locate]

            @each_block(channels, cpu.vector_block(dtype, len(start)))
            def search_block(lanes: Lanes) -> None:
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
                for name, found in zip(("out", "argmax"), state, strict=False):
                    results[name][*box, i, j, lanes] = found.astype(results[name].dtype)

        @each(*chunk(ids[2], height, bins_y))
        def search_row(i: Index) -> None:
            each(bins_x)(functools.partial(one_bin, i))

    return cpu.run(roi_max, wanted, (sets, boxes, pl.cdiv(bins_y, height)), (x, bins))
