"""Where a convolution's sums go: the bias, the epilogue, and the result's layout."""

import dataclasses
from collections.abc import Sequence

from jax import Array

from jdnn.geometry.epilogue import Epilogue
from jdnn.typing import Result


@dataclasses.dataclass(frozen=True)
class Output:
    """`result` is [N, blocks, spatial..., block]. `bias` [channels] has the accumulator type."""

    result: Result
    bias: Array
    epilogue: Epilogue = dataclasses.field(default_factory=Epilogue)
    operands: Sequence[Array] = ()
