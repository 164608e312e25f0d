"""Where a deformable convolution samples: each tap of a window, moved by an offset."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.dtypes import accumulator_type
from jdnn.geometry.epilogue import Epilogue
from jdnn.geometry.taps import FAR_OUTSIDE, Taps, any_nan, apply, combine, linear_taps
from jdnn.typing import Arrays, Result, Results, Shape

Operand = Array | list[Array]


@dataclasses.dataclass(frozen=True)
class Deformation:
    """A point has a sample for each offset group and kernel position, in that order."""

    sizes: Shape
    kernel: Shape
    dilation: Shape
    offset_groups: int
    legacy_border: bool
    sums: np.dtype  # The type of weights and sums.

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def positions(self) -> int:
        return math.prod(self.kernel)

    @property
    def displacements(self) -> np.ndarray:
        """[axes, samples]: how far each sample is from its window's origin, before it moves."""
        places = np.indices(self.kernel).reshape(self.rank, -1) * np.c_[list(self.dilation)]
        return np.tile(places, self.offset_groups).astype(np.int32)

    def taps(
        self,
        pixels: list[Array],
        tangents: Sequence[list[Array]],
        offsets: list[Array],
        scale: Array,
    ) -> Taps:
        """The taps of samples that move from `pixels`, differentiated along each offset tangent.

        It is elementwise, and each list has an array for each axis.
        """

        def from_offsets(offsets: list[Array], scale: Array, number: Array) -> Taps:
            return self.rule(list(map(self.moved, pixels, offsets)), scale, number)

        return apply(from_offsets, scale, tangents, offsets, scale)

    def rule(self, moved: list[Array], scale: Array, _: Array) -> Taps:
        """The `Rule` of samples that have already moved."""
        axes = list(map(self._along_axis, moved, self.sizes))
        return combine(axes, self.sizes, scale.astype(self.sums), any_nan(moved))

    def moved(self, pixel: Array, offset: Array) -> Array:
        dtype = accumulator_type(offset, Result((), self.sums))
        return pixel.astype(dtype) + offset.astype(dtype)

    def _along_axis(self, position: Array, size: int) -> list[tuple[Array, Array]]:
        if self.legacy_border:
            clamped = jnp.where(position >= size - 1, size - 1, position)
            position = jnp.where((position >= 0) & (position < size), clamped, FAR_OUTSIDE)
        return linear_taps(position, size)


def arrays_and_lists(operands: Mapping[str, Operand]) -> tuple[Arrays, dict[str, list[Array]]]:
    lists = {name: value for name, value in operands.items() if isinstance(value, list)}
    return {name: value for name, value in operands.items() if not isinstance(value, list)}, lists


def with_listed_taps(
    compute: Callable[..., Arrays],
    deformation: Deformation,
    epilogue: Epilogue,
    wanted: Results,
    operands: Mapping[str, Operand],
) -> Arrays:
    """The `wanted` results of `forms.DEFORM_CONV`, from a function that takes the taps as arrays.

    That is `compute(wanted, rows=, weight=, ...)`. The taps are [N, taps, (points, samples)], x and
    out are [N, pixels, channels], and results have the type of the sums.
    """
    arrays, lists = arrays_and_lists(operands)
    origins, coordinates = arrays.pop("origins"), arrays.pop("coordinates")
    images, sums = coordinates.shape[0], deformation.sums

    def by_axis(array: Array) -> list[Array]:
        return list(jnp.unstack(join_blocks(array).reshape(images, -1, deformation.rank), axis=-1))

    def listed(coordinates: Array, scale: Array) -> tuple[Array, Array]:
        pairs = zip(origins, deformation.displacements, strict=True)
        pixels = [(origin[:, None] + apart[None]).reshape(1, -1) for origin, apart in pairs]
        tangents = list(map(by_axis, lists["coordinate_tangents"]))
        taps = deformation.taps(pixels, tangents, by_axis(coordinates), lax.collapse(scale, 1))
        return jnp.stack(taps[0], axis=1), jnp.stack(taps[1], axis=1)

    ones = jnp.ones_like(coordinates, sums, shape=(images, coordinates[0].size // deformation.rank))
    scale = join_blocks(arrays.pop("scale")) if "scale" in arrays else ones
    weight, pull_back, rows = jax.vjp(listed, coordinates, scale, has_aux=True)
    direct = {name: Result(like.shape, sums) for name, like in wanted.items() if name == "filters"}
    more = epilogue.merge(lists["per_image"], lists["shared"])
    if "out" in arrays:
        arrays["out"] = epilogue.transpose(arrays["out"], more)
    for name in ("out", "x"):
        if name in arrays:
            arrays[name] = join_blocks(arrays[name])
        if name in wanted:
            direct[name] = Result(jax.eval_shape(join_blocks, wanted[name]).shape, sums)
    if "out" in arrays:
        arrays["out"] = arrays["out"].astype(sums)
    if direct:
        arrays["weight"] = weight
    if len(direct) < len(wanted):
        direct["weight"] = Result(weight.shape, sums)

    results = compute(direct, rows=rows, **arrays)
    if "weight" in results:
        results["coordinates"], results["scale"] = pull_back(results["weight"])
    for name in wanted.keys() & {"out", "x", "scale"}:
        results[name] = split_blocks(results[name], wanted[name].shape)
    if "out" in wanted:
        results["out"] = epilogue.apply(results["out"], more, wanted["out"].dtype)
    return results


def join_blocks(array: Array) -> Array:
    """[N, blocks, pixels, block] to [N, pixels, channels]."""
    return lax.collapse(array.swapaxes(1, 2), 2)


def split_blocks(array: Array, shape: Shape) -> Array:
    """The reverse of `join_blocks`."""
    images, blocks, pixels, block = shape
    return array.reshape(images, pixels, blocks, block).swapaxes(1, 2)
