"""Applies an operator's rule to a tile of samples, in full vectors (see `geometry.taps`).

A sum is what one point adds up in one group of channels. A tile holds the samples of a few sums.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jdnn.geometry import taps
from jdnn.pallas.cpu.device import Cpu, scratch
from jdnn.pallas.loops import chunk, each, each_block, unravel
from jdnn.typing import Index, Lanes, Ref, Refs

# Samples to a tile, at least. Their coordinates and taps take a few kB.
_TILE = 128


class Tile(NamedTuple):
    """Scratch with a column for each sample, and a row for each axis or tap."""

    coordinates: Ref
    tangents: list[Ref]
    scale: Ref
    rows: Ref
    weights: Ref


class Place(NamedTuple):
    """A tile's image, the first of its block of groups, and its number in that block."""

    image: Index
    first_group: Index
    number: Index


class Sum(NamedTuple):
    """Where a sum is in the arrays, and where its samples start in the tile."""

    image: Index
    point: Index
    group: Index
    column: Index


class TapTiler:
    """Cuts the sums of a block of `groups` into tiles, in the order that memory has them."""

    def __init__(
        self, cpu: Cpu, rule: taps.Rule, coordinates: Array, dtype: DTypeLike, groups: int
    ):
        _, self.points, _, self.positions, self.rank = coordinates.shape
        # Jitted, so that it is traced once for all its uses.
        self.rule, self.groups, self.lanes = jax.jit(rule), groups, cpu.lanes(dtype)
        self.dtype, self.coordinate_type = dtype, coordinates.dtype
        self.sums = pl.cdiv(_TILE, self.positions)
        self.tiles = pl.cdiv(self.points * groups, self.sums)
        self.columns = pl.cdiv(self.sums * self.positions, self.lanes) * self.lanes
        kinds = coordinates.dtype, dtype, jnp.uint32
        coordinate, scale, position = (jax.ShapeDtypeStruct([self.lanes], kind) for kind in kinds)
        self.taps = len(jax.eval_shape(self.rule, [coordinate] * self.rank, scale, position)[0])

    def scratch(self, tangents: int) -> Tile:
        by_axis = scratch(self.coordinate_type, self.rank, self.columns)
        by_tap = (scratch(kind, self.taps, self.columns) for kind in (jnp.uint32, self.dtype))
        return Tile(by_axis, [by_axis] * tangents, scratch(self.dtype, self.columns), *by_tap)

    def each_sum(self, place: Place) -> Callable[[Callable[[Sum], None]], None]:
        count, first = chunk(place.number, self.sums, self.points * self.groups)

        def sum_at(i: Index) -> Sum:
            point, group = unravel(first + i, (self.points, self.groups))
            return Sum(place.image, point, place.first_group + group, i * self.positions)

        return lambda body: each(count)(lambda i: body(sum_at(i)))

    def fill(self, tile: Tile, arrays: Refs, tangents: list[Ref], place: Place) -> None:
        """Works out the tile's rows and weights. Without a scale in `arrays`, it is 1."""
        sources, targets = [arrays["coordinates"], *tangents], [tile.coordinates, *tile.tangents]

        @self._each_sample(place)
        def copy_sample(column: Index, at: tuple[Index, ...]) -> None:
            one = jnp.ones((), self.dtype)
            tile.scale[column] = arrays["scale"][at] if "scale" in arrays else one
            for source, target in zip(sources, targets, strict=True):
                for axis in range(self.rank):
                    target[axis, column] = source[*at, axis]

        @each_block(self.columns, self.lanes)
        def apply_rule(lanes: Lanes) -> None:
            rule, *inputs = self._on_vector(tile, lanes)
            for t, (weight, row) in enumerate(zip(*rule(*inputs), strict=True)):
                tile.weights[t, lanes], tile.rows[t, lanes] = weight, row

    def pull_back(self, tile: Tile, gradients: Refs, place: Place) -> None:
        """Stores the gradients of coordinates and scale, once `tile.weights` holds its own."""

        @each_block(self.columns, self.lanes)
        def transpose_rule(lanes: Lanes) -> None:
            _, back, _ = jax.vjp(*self._on_vector(tile, lanes), has_aux=True)
            by_axis, tile.scale[lanes] = back([tile.weights[t, lanes] for t in range(self.taps)])
            for axis, gradient in enumerate(by_axis):
                tile.coordinates[axis, lanes] = gradient

        @self._each_sample(place)
        def store_sample(column: Index, at: tuple[Index, ...]) -> None:
            if "scale" in gradients:
                gradients["scale"][at] = tile.scale[column]
            if "coordinates" in gradients:
                for axis in range(self.rank):
                    gradients["coordinates"][*at, axis] = tile.coordinates[axis, column]

    def _each_sample(
        self, place: Place
    ) -> Callable[[Callable[[Index, tuple[Index, ...]], None]], None]:
        """Runs the decorated function on each sample's column, and its index in the arrays."""

        def of_sum(body: Callable[[Index, tuple[Index, ...]], None], sum_: Sum) -> None:
            each(self.positions)(lambda k: body(sum_.column + k, (*sum_[:3], k)))

        return lambda body: self.each_sum(place)(functools.partial(of_sum, body))

    def _on_vector(self, tile: Tile, lanes: Lanes) -> tuple[Any, ...]:
        """For some columns: the rule as a function of coordinates and scale, and those two."""

        def by_axis(ref: Ref) -> list[Array]:
            return [ref[axis, lanes] for axis in range(self.rank)]

        column = (lanes.start + lax.iota(jnp.int32, lanes.size)).astype(jnp.uint32)
        position = lax.rem(column, jnp.uint32(self.positions))
        rule = functools.partial(taps.apply, self.rule, position, list(map(by_axis, tile.tangents)))
        return rule, by_axis(tile.coordinates), tile.scale[lanes]
