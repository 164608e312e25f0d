"""What a kernel does to its sums before it stores them: post-ops, then the conversion."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from jdnn.dtypes import accumulator_type, convert
from jdnn.typing import Result


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """The static part of a chain of post-ops. The default only converts.

    The chain's operands have the result's rank, with any sizes set to 1. A form takes them in two
    lists: `per_image` for those that have its batch axis, and `shared` for the others.
    """

    # Hashable, and elementwise in the sums and the operands.
    chain: Callable[[Array, Sequence[Array]], Array] | None = None
    is_per_image: tuple[bool, ...] = ()

    def split(self, operands: Sequence[Array]) -> dict[str, list[Array]]:
        """The operands as a form takes them."""
        flagged = list(zip(operands, self.is_per_image, strict=True))
        return {
            "per_image": [operand for operand, flag in flagged if flag],
            "shared": [operand for operand, flag in flagged if not flag],
        }

    def merge(self, per_image: Sequence[Array], shared: Sequence[Array]) -> list[Array]:
        """The reverse of `split`."""
        lists = {True: iter(per_image), False: iter(shared)}
        return [next(lists[flag]) for flag in self.is_per_image]

    def apply(self, v: Array, operands: Sequence[Array], dtype: np.dtype) -> Array:
        """Runs the chain in at least float32, on whole arrays or on a kernel's vectors."""
        if self.chain:
            wide = accumulator_type(v, Result((), dtype))
            v = self.chain(v.astype(wide), [operand.astype(wide) for operand in operands])
        return convert(v, dtype)

    def transpose(self, cotangent: Array, operands: Sequence[Array]) -> Array:
        """For `jax.linear_transpose` of a linear chain. Derivatives never see a fused one."""
        if not self.chain:
            return cotangent
        sums = Result(cotangent.shape, accumulator_type(cotangent))
        linear = jax.linear_transpose(lambda v: self.apply(v, operands, cotangent.dtype), sums)
        return linear(cotangent)[0]
