"""What a GPU kernel knows of its device. No other file names Pallas's Triton backend."""

import dataclasses
import importlib
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jdnn.pallas.llvm import unvarying
from jdnn.pallas.loops import unravel
from jdnn.typing import Index, Ref, Result, Results


def _triton() -> ModuleType:
    try:
        return importlib.import_module("jax.experimental.pallas.triton")
    except ImportError as error:
        raise NotImplementedError(
            f'implementation="pallas" needs Pallas\'s Triton backend on a GPU, and JAX '
            f'{jax.__version__} has none; pass None or "xla"'
        ) from error


# An index into each axis of a ref. They broadcast to a tile's shape.
TileIndex = tuple[Index, ...]


class Span(NamedTuple):
    """A tile's indices along one axis, and which of them are real."""

    indices: Array
    real: Array

    def shifted(self, by: Index) -> "Span":
        return Span(self.indices + by, self.real)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """An axis cut into tiles whose length is a power of two."""

    size: int
    length: int

    @classmethod
    def of(cls, size: int, longest: int, shortest: int = 1) -> "Tiling":
        return cls(size, max(min(pl.next_power_of_2(size), longest), shortest))

    @property
    def count(self) -> int:
        return pl.cdiv(self.size, self.length)

    def span(self, tile: Index) -> Span:
        index = tile * self.length + lax.iota(jnp.int32, self.length)
        return Span(index, index < self.size)


@dataclasses.dataclass(frozen=True)
class Gpu:
    """The longest sides of a tile, and the warps that share it.

    A gather's tile of 32 x 64 gives each of 256 threads 8 sums. A GEMM's tile is larger,
    `points` x `features`, and is fed `depth` channels at a time. With fewer warps, most
    backward kernels spill registers.
    """

    gathered_points: int = 32
    channels: int = 64
    points: int = 64
    features: int = 128
    depth: int = 32
    warps: int = 8

    def load(self, ref: Any, index: TileIndex, mask: Array) -> Array:
        """Zero where masked."""
        return _triton().load(ref.at[index], mask=mask, other=jnp.zeros(mask.shape, ref.dtype))

    def store(self, ref: Any, index: TileIndex, mask: Array, value: Array) -> None:
        _triton().store(ref.at[index], value.astype(ref.dtype), mask=mask)

    def add(self, ref: Ref, index: TileIndex, mask: Array, value: Array) -> None:
        """Atomic. Indices may repeat."""
        _triton().atomic_add(ref, index, value.astype(ref.dtype), mask=mask)

    def run(
        self,
        kernel: Callable[..., None],
        results: Results,
        grid: tuple[int, ...],
        arrays: dict[str, Array],
        *,
        zeroed: Sequence[str] = (),
    ) -> dict[str, Array]:
        """Calls `kernel(arrays, results, *ids)` on whole-array refs. `zeroed` results start at 0.

        The grid is launched as one axis, since CUDA keeps its others short.
        """
        zeros = {k: jnp.zeros(v.shape, v.dtype) for k, v in results.items() if k in zeroed}
        aliases = {len(arrays) + n: list(results).index(name) for n, name in enumerate(zeros)}

        def flat(*refs: Ref) -> None:
            ids = unravel(pl.program_id(0), grid)
            outputs = dict(zip(results, refs[-len(results) :], strict=True))
            kernel(dict(zip(arrays, refs, strict=False)), outputs, *ids)

        likes, launch = list(results.values()), (math.prod(grid),)
        call = self.compile(flat, likes, launch, kernel.__name__, input_output_aliases=aliases)
        return dict(zip(results, call(*arrays.values(), *zeros.values()), strict=True))

    def compile(
        self,
        kernel: Callable[..., None],
        results: list[Result],
        grid: tuple[int, ...],
        name: str,
        input_output_aliases: dict[int, int],
    ) -> Callable[..., list[Array]]:
        settings = _triton().CompilerParams(num_warps=self.warps, num_stages=2)
        return pl.pallas_call(
            kernel,
            unvarying(results),
            grid=grid,
            name=f"jdnn_{name}",
            compiler_params=settings,
            input_output_aliases=input_output_aliases,
        )


def tile(leading: Sequence[Index], rows: Span, columns: Span) -> tuple[TileIndex, Array]:
    """The index and mask of a 2-D tile on a ref's last two axes."""
    index = *leading, rows.indices[:, None], columns.indices[None, :]
    return index, rows.real[:, None] & columns.real[None, :]
