"""What is static in a call of each form (see `jdnn.forms`)."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from jax import Array, lax

from jdnn.geometry.convolution import Convolution
from jdnn.geometry.deformation import Deformation
from jdnn.geometry.epilogue import Epilogue
from jdnn.geometry.formula import Formula
from jdnn.geometry.image_filters import Method
from jdnn.geometry.resize import Scaling
from jdnn.geometry.taps import Rule
from jdnn.typing import Shape, Shaped


@dataclasses.dataclass(frozen=True)
class NoOptions:
    pass


@dataclasses.dataclass(frozen=True)
class GatherOptions:
    rule: Rule  # From a sample's coordinates to its taps.
    # Taps come in runs of so many, which in the map are among as many consecutive rows.
    run: int = 1
    # Bounds the rows from a sample's first tap in the map to its last, both counted.
    reach: int | None = None
    # The rows in each of some maps that lie end to end, if each has an equal run of the positions.
    levels: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class DeformConvOptions:
    deformation: Deformation
    precision: lax.Precision
    epilogue: Epilogue


@dataclasses.dataclass(frozen=True)
class RoiSumOptions:
    max_samples: int | None  # Bounds every run's count; None if the data decides.


@dataclasses.dataclass(frozen=True)
class RoiMaxOptions:
    max_samples: int | None
    interpolated: bool  # Whether the candidates are bilinear samples, not whole pixels.


@dataclasses.dataclass(frozen=True)
class ConvOptions:
    conv: Convolution
    precision: lax.Precision
    epilogue: Epilogue
    has_bias: bool = True  # If not, the bias operand is zeros.
    is_integral: bool = False  # Whether x and the filters hold integers, whose sums are exact.

    @property
    def is_exact(self) -> bool:
        """Whether the sums must be taken as they are defined, not through a transform."""
        return self.precision == lax.Precision.HIGHEST


@dataclasses.dataclass(frozen=True)
class MapReduceOptions:
    formula: Formula
    # The domain's size along the axes that no operand or result has, and 1 along the others.
    repeats: Shape

    def domain(self, *arrays: Shaped) -> Shape:
        return np.broadcast_shapes(self.repeats, *(array.shape for array in arrays))

    @staticmethod
    def in_order(operands: Mapping[str, Array]) -> list[Array]:
        return [operands[f"operand{k}"] for k in range(len(operands))]


@dataclasses.dataclass(frozen=True)
class ResampleOptions:
    axes: tuple[Scaling, ...]
    epilogue: Epilogue


@dataclasses.dataclass(frozen=True)
class ResizeImageOptions:
    method: Method
    width_first: bool  # Whether integers take that order at every shape.


@dataclasses.dataclass(frozen=True)
class BinaryConvOptions:
    bits: int  # The signs in one tap of one group.
    pad_value: int
