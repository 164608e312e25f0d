"""What the kernels of rotated boxes share: a bin's taps, the maps' layout, the boxes' order."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jdnn.geometry import taps
from jdnn.geometry.options import RoiSumOptions
from jdnn.geometry.rotated_roi import AlignRule, sample_positions
from jdnn.pallas.cpu.device import Cpu, Varying, scratch
from jdnn.pallas.cpu.roi.order import visiting_order
from jdnn.pallas.cpu.tiles.bands import Bands
from jdnn.pallas.cpu.tiles.layouts import with_block
from jdnn.pallas.cpu.tuning import roi as tuning
from jdnn.pallas.loops import cdiv, each
from jdnn.typing import GridPoint, Index, Ref, Result, Shaped

TAPS = 4
# The form's operands by name, but for its maps: arrays outside a kernel, and refs inside.
Operands = dict[str, Any]


class Bin(NamedTuple):
    """One bin's samples, and scratch for the taps of a vector of them."""

    rule: AlignRule
    refs: Operands
    at: tuple[Index, Index, Index]  # Its set, its box and its place in that.
    rows: Ref
    weights: Ref

    @staticmethod
    def buffers(cpu: Cpu, options: RoiSumOptions, share: Array) -> list[Ref]:
        lanes = cpu.lanes(share.dtype)
        lanes = min(lanes, (options.max_samples or lanes) ** 2)
        return [scratch(dtype, TAPS, lanes) for dtype in (jnp.uint32, share.dtype)]

    @property
    def lanes(self) -> int:
        return self.rows.shape[1]

    @property
    def vectors(self) -> Index:
        return cdiv(self.refs["samples"][self.at], self.lanes)

    def live(self, vector: Index) -> Array:
        return jnp.minimum(self.refs["samples"][self.at] - vector * self.lanes, self.lanes)

    def own(self, bins: Ref) -> Ref:
        """Its channels in the result or the cotangent."""
        b, box, place = self.at
        return bins.at[b, box * self.refs["samples"].shape[2] + place]

    def lattice(self, ref: Ref) -> list[Array]:
        b, box, place = self.at
        return [jnp.full(self.lanes, ref[b, box, k, place]) for k in range(ref.shape[2])]

    def taps_of(self, vector: Index, lattice: list[Array]) -> taps.Taps:
        number = vector * self.lanes + lax.iota(jnp.int32, self.lanes)
        share, image = (self.refs[name][self.at[:2]] for name in ("share", "image"))

        def rule(lattice: list[Array], scale: Array, number: Array) -> taps.Taps:
            position = sample_positions(lattice, number, self.refs["columns"][self.at])
            return self.rule([*position, image], scale, number)

        tangents = list(map(self.lattice, self.refs.get("coordinate_tangents", [])))
        return taps.apply(rule, number, tangents, lattice, jnp.full(self.lanes, share))

    def list_taps(self, vector: Index) -> None:
        listed = self.taps_of(vector, self.lattice(self.refs["coordinates"]))
        for t, (weight, row) in enumerate(zip(*listed, strict=True)):
            self.weights[t], self.rows[t] = weight, row

    def tap(self, sample: Index, t: Index) -> taps.Tap:
        return self.rows[t, sample], self.weights[t, sample]


def channels_last(cpu: Cpu, maps: Array) -> Array:
    """From [B, N, blocks, H, W, block] to [B, (N, H, W), channels]."""
    sets, items, blocks, *_, block = maps.shape
    flat = with_block(cpu, maps.reshape(sets * items, blocks, -1, block), blocks * block)
    return flat.reshape(sets, -1, blocks * block)


def through_channels_last(cpu: Cpu, result: Result, launch: Callable[[Result], Array]) -> Array:
    """The reverse of `channels_last`, for what a kernel gives."""
    sets, items, blocks, *sizes, block = result.shape
    flat = launch(Result((sets, items * math.prod(sizes), blocks * block), result.dtype))
    return with_block(cpu, flat.reshape(sets * items, 1, -1, blocks * block), block)


def with_order(cpu: Cpu, operands: Operands, x: Shaped, out: Shaped) -> Operands:
    """A bin's first sample places a box as the start of a run does."""
    runs = {
        f"runs_{axis}": operands["coordinates"][:, :, k, :, None] for k, axis in enumerate("yx")
    }
    maps = operands["image"] + operands.get("level", 0) * x.shape[1]
    return operands | {"order": visiting_order(cpu, runs | {"image": maps}, x, out)}


def for_any_boxes(operands: Operands, **counts: int) -> Operands:
    """Lets one kernel serve every number of boxes. It reads the `counts` that follow from that."""
    varying = jax.tree.map(lambda array: Varying(array, 1), operands)
    return varying | {name: np.array([count], np.int32) for name, count in counts.items()}


def over_bins(
    cpu: Cpu,
    options: RoiSumOptions,
    visit: Callable[..., None],
    result: Result,
    levels: Sequence[Array],
    operands: Operands,
    *buffers: Ref,
) -> Array:
    """Calls `visit(bin, its map, result, *buffers)`. A grid point owns some neighbouring boxes."""
    sets, boxes, bins = operands["samples"].shape
    bands = Bands.for_threads(cpu, boxes, among=sets, per_thread=tuning.BOX_POINTS_PER_THREAD)

    def kernel(ids: GridPoint, refs: Operands, maps: list[Ref], out: Ref, *own: Ref) -> None:
        b, span = ids[0], refs["per_point"][0]

        @each(jnp.minimum(span, refs["boxes"][0] - ids[1] * span), ids[1] * span)
        def one_box(turn: Index) -> None:
            box = refs["order"][b, turn]

            def on_level(k: int) -> None:
                @each(bins)
                def one_bin(place: Index) -> None:
                    bin_ = Bin(AlignRule(levels[k].shape[3:5]), refs, (b, box, place), *own[:2])
                    visit(bin_, maps[k].at[b], out, *own[2:])

            branches = [functools.partial(on_level, k) for k in range(len(maps))]
            lax.switch(refs["level"][b, box] if "level" in refs else 0, branches)

    kernel.__name__ = visit.__name__
    marked = for_any_boxes(operands, boxes=boxes, per_point=bands.height)
    arrays = marked, [channels_last(cpu, x) for x in levels]
    own = *Bin.buffers(cpu, options, operands["share"]), *buffers
    return cpu.run(kernel, Varying(result, 1), (sets, bands.count), arrays, own)
