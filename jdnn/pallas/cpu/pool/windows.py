"""The "windows" schedule, which reads each target's sources straight from their array.

A grid point owns a band of lines, a strip wide. The state of one pixel's channels stays in
registers while its sources pass by. It needs no scratch, and never visits padding.
"""

import jax.numpy as jnp
from jax import Array

from jdnn.pallas.cpu.pool.reductions import COLUMNS, Place
from jdnn.pallas.cpu.pool.walk import Walk
from jdnn.pallas.cpu.tiles.streams import prefetch_ahead
from jdnn.pallas.loops import each, unsigned
from jdnn.typing import GridPoint, Index, Lanes, Ref, Result


def reduce_windows(walk: Walk, sources: list[Array], results: list[Result]) -> list[Array]:
    reduction, (bands, strips) = walk.reduction, walk.plan(walk.target[COLUMNS])

    def pool_windows(ids: GridPoint, sources: list[Ref], results: list[Ref]) -> None:
        @each(*bands.rows(ids[0]))
        def pool_line(number: Index) -> None:
            line = walk.line(number)

            @each(*strips.rows(ids[1]))
            def pool_pixel(column: Index) -> None:
                target = line.place | {COLUMNS: jnp.asarray(column)}

                @walk.each_vector(walk.block)
                def pool_channels(lanes: Lanes) -> None:
                    def read(source: Place) -> list[Array]:
                        at = walk.source_line(line, source), unsigned(source[COLUMNS]), lanes
                        return walk.load(sources, *at)

                    state = reduction.reduce(walk.terms(target, lanes.size, read), target)
                    values = reduction.finish(state, target)
                    for out, value in zip(results, values, strict=False):
                        prefetch_ahead(out.at[line.number, unsigned(column)], lanes)
                        out[line.number, unsigned(column), lanes] = value.astype(out.dtype)

    shape = walk.lines, walk.target[COLUMNS], walk.block
    arrays = [source.reshape(-1, walk.source[COLUMNS], walk.block) for source in sources]
    return walk.cpu.run(
        pool_windows,
        [Result(shape, r.dtype) for r in results],
        (bands.count, strips.count),
        [arrays],
    )
