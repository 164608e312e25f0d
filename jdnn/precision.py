"""Reads every precision that `jnp.dot` accepts as one of the three levels of `lax.Precision`.

Only those mean the same on every route: XLA's convolution ignores an algorithm, and its matrix
product refuses most of them on a CPU. Each takes the lowest level that keeps as many digits of the
operands on every device: 8 bits by default, as bfloat16 has, and 11 at HIGH, as TF32 has.
"""

import jax.numpy as jnp
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

_LEVELS = Precision.DEFAULT, Precision.HIGH, Precision.HIGHEST
# By the start of a preset's name, which is its operands' type. Any other keeps all digits.
_PRESET_BITS = {"DEFAULT": 8, "ANY": 4, "BF16": 8, "F16": 11, "TF32": 11}
_ALL_BITS = 24


def precision_level(value: object) -> Precision:
    """Raises `ValueError` or `TypeError` for anything that is no precision."""
    match value:
        case None:
            return Precision.DEFAULT
        case str() if value in DotAlgorithmPreset.__members__:
            return precision_level(DotAlgorithmPreset[value])
        case DotAlgorithmPreset():
            # As in BF16_BF16_F32_X3, which adds up three products of its operands' parts.
            types, _, passes = value.name.partition("_X")
            return _keeping(_PRESET_BITS.get(types.split("_")[0], _ALL_BITS) * int(passes or 1))
        case DotAlgorithm():
            operands = value.lhs_precision_type, value.rhs_precision_type
            bits = max(jnp.finfo(dtype).nmant + 1 for dtype in operands)
            return _keeping(bits * value.num_primitive_operations)
        case (left, right):
            return max(Precision(left), Precision(right), key=_LEVELS.index)
    return Precision(value)


def _keeping(bits: int) -> Precision:
    return _LEVELS[(bits > 8) + (bits > 11)]
