"""Cuts rows into bands. A band is the run of rows that one grid point owns."""

import dataclasses

from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.loops import Range, cdiv, chunk, even_chunk, quotient, round_up
from jdnn.typing import Index


@dataclasses.dataclass(frozen=True)
class Bands:
    """So many rows in all, `size`, in bands of one `height`. The last band may be shorter."""

    size: int
    height: int

    @classmethod
    def at_most(cls, count: int, size: int) -> "Bands":
        """The shortest bands of which there are no more than `count`."""
        return cls(size, cdiv(size, count))

    @classmethod
    def for_threads(
        cls,
        cpu: Cpu,
        size: int,
        *,
        among: int,
        per_thread: int,
        shortest: int = 1,
        tallest: int | None = None,
        multiple: int = 1,
    ) -> "Bands":
        """Even bands that give each thread about `per_thread` grid points.

        The grid's other axes give `among` points for each band. `shortest` is the height that
        repays a band's own overhead, and `tallest`, which overrules it, the one that fits a cache.
        """
        height = max(cpu.chunk_size(size, among=among, per_thread=per_thread), shortest)
        return cls(size, round_up(even_chunk(size, min(height, tallest or size)), multiple))

    @property
    def count(self) -> int:
        return cdiv(self.size, self.height)

    def rows(self, band: Index) -> Range:
        return chunk(band, self.height, self.size)

    def band_of(self, row: Index) -> Index:
        return quotient(row, self.height)
