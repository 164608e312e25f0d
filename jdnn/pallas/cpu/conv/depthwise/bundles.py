"""How the "depthwise" schedule lays the channels of narrow groups in vectors."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from jax import Array

from jdnn.geometry.convolution import Convolution
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.tiles.rows import Slabs, even_chunk
from jdnn.pallas.llvm import intrinsics as simd
from jdnn.pallas.loops import cdiv, lanes_at, unravel
from jdnn.typing import Index, Lanes, Ref

# A slab this wide is read in runs long enough for the processor to fetch ahead.
_SLAB_CHANNELS = 256
# A slab's weights are few enough to stay in L2, and to leave several slabs for the threads.
_SLAB_WEIGHTS = 2**15


@dataclasses.dataclass(frozen=True)
class Bundles:
    """A vector of target channels is either some whole groups, or a part of one.

    A bundle is the groups that share a vector, and a slab is some bundles.
    """

    cpu: Cpu
    conv: Convolution
    dtype: np.dtype

    @property
    def lanes(self) -> int:
        return self.cpu.lanes(self.dtype)

    @property
    def bundle_groups(self) -> int:
        fit = self.lanes // max(self.conv.inputs, self.conv.outputs)
        return min(max(fit, 1), self.conv.groups)

    @property
    def bundle_vectors(self) -> int:
        return cdiv(self.conv.outputs, self.lanes)

    @functools.cached_property
    def slab_bundles(self) -> int:
        widest = self.bundle_groups * max(self.conv.inputs, self.conv.outputs)
        channels = min(_SLAB_CHANNELS, _SLAB_WEIGHTS // (self.conv.taps * self.conv.inputs))
        return even_chunk(cdiv(self.conv.groups, self.bundle_groups), channels // widest)

    @property
    def vectors(self) -> int:
        return self.slab_bundles * self.bundle_vectors

    def _slabs(self, per_group: int) -> Slabs:
        width = self.slab_bundles * self.bundle_groups * per_group
        return Slabs(self.cpu, 1, self.conv.groups * per_group, width)

    @property
    def inputs(self) -> Slabs:
        return self._slabs(self.conv.inputs)

    @property
    def outputs(self) -> Slabs:
        return self._slabs(self.conv.outputs)

    def target_lanes(self, vector: Index) -> Lanes:
        """In a slab. Spare lanes overlap the next vector, so store vectors in rising order."""
        bundle, part = unravel(vector, (-1, self.bundle_vectors))
        start = bundle * self.bundle_groups * self.conv.outputs + part * self.lanes
        return lanes_at(start, self.lanes)

    def source_reader(self, pixels: Ref, vector: Index, source: Index) -> Callable[[int], Array]:
        """Gives each lane of a target vector its own group's input number `source`, by pixel."""
        inputs, outputs = self.conv.inputs, self.conv.outputs
        start = unravel(vector, (-1, self.bundle_vectors))[0] * self.bundle_groups * inputs
        if self.bundle_groups == 1:
            channel = pixels.at[:, start + source]
            return lambda pixel: channel[pixel]
        bundle = pixels.at[:, lanes_at(start, self.lanes)]
        if inputs == outputs == 1:
            return lambda pixel: bundle[pixel]
        places = simd.constant(np.arange(self.lanes) // outputs * inputs, np.int32) + source
        return lambda pixel: simd.permute(bundle[pixel], places)
