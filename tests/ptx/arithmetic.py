"""The instructions that compute one register from others, as NumPy functions over many threads.

`OPERATIONS` spells out every opcode with its modifiers, so one that is not listed, such as
`div.approx.f32` or `add.ftz.f32`, cannot pass for another.
"""

import ctypes
import ctypes.util
import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

SIGNED, UNSIGNED, BITS = ([f"{kind}{bits}" for bits in (16, 32, 64)] for kind in "sub")
FLOATS = {"f16": np.float16, "bf16": jnp.bfloat16, "f32": np.float32, "f64": np.float64}
TYPES = {name: np.dtype(dtype) for name, dtype in (FLOATS | {"pred": bool}).items()} | {
    f"{kind}{8 * size}": np.dtype(f"{letter}{size}")
    for kind, letter in ["si", "uu", "bu"]
    for size in (1, 2, 4, 8)
}


class Operation(NamedTuple):
    """What `function` returns is converted to the type `result`, as `astype` does."""

    function: Callable
    result: str
    operands: tuple[str, ...]


OPERATIONS: dict[str, Operation] = {}


def _define(functions, types, signature):
    """Each function at each type, which `T` stands for in a signature such as "pred = T T".

    `W` is the integer type of twice that width.
    """
    for (name, function), kind in itertools.product(functions.items(), types):
        meanings = {"T": kind, "W": f"{kind[0]}{2 * width(TYPES[kind])}"}
        result, _, *operands = (meanings.get(word, word) for word in signature.split())
        OPERATIONS[f"{name}.{kind}"] = Operation(function, result, tuple(operands))


def width(numbers):
    return 8 * numbers.itemsize


def _widened(integers):
    return integers.astype(f"{integers.dtype.kind}8")


def _high_product(a, b):
    exact = object if width(a) == 64 else _widened(a).dtype
    return a.astype(exact) * b.astype(exact) >> width(a)


def _quotient(a, b):
    """Rounds towards zero, where NumPy's rounds down."""
    return (a - np.fmod(a, b)) // b


def _bit_field(a, start, length):
    """It ends at the top bit at the latest, and a signed one is extended by its last bit."""
    start, length = (np.int64(number & 255) for number in (start, length))
    stop = np.minimum(start + length, width(a))
    at_top = a << (width(a) - stop).astype(a.dtype)
    field = at_top >> np.minimum(width(a) - stop + start, width(a)).astype(a.dtype)
    return np.where(length > 0, field, 0)


def _with_bit_field(field, a, start, length):
    start, length = ((number & 255).astype(a.dtype) for number in (start, length))
    mask = ((1 << length) - 1) << start
    return a & ~mask | field << start & mask


def _joined(low, high):
    return _widened(high) << 32 | low


def _permuted_bytes(low, high, selectors):
    """A nibble picks each byte of the result from eight. Its top bit asks for that byte's sign."""
    places = np.arange(4, dtype=np.uint32)[:, None]
    nibbles = selectors >> 4 * places & 15
    picked = _joined(low, high) >> 8 * (nibbles & 7) & 255
    return (np.where(nibbles & 8, 255 * (picked >> 7), picked) << 8 * places).sum(0)


def _leading_zeros(a):
    return np.array([width(a) - number.bit_length() for number in a.tolist()])


_INTEGERS = SIGNED + UNSIGNED
_define({"add": np.add, "sub": np.subtract, "mul.lo": np.multiply}, _INTEGERS, "T = T T")
_define({"mul.hi": _high_product, "div": _quotient, "rem": np.fmod}, _INTEGERS, "T = T T")
_define({"min": np.minimum, "max": np.maximum}, _INTEGERS, "T = T T")
_define({"mad.lo": lambda a, b, c: a * b + c}, _INTEGERS, "T = T T T")
_define({"mul.wide": lambda a, b: _widened(a) * b}, SIGNED[:2] + UNSIGNED[:2], "W = T T")
_define({"mad.wide": lambda a, b, c: _widened(a) * b + c}, SIGNED[:2] + UNSIGNED[:2], "W = T T W")
_define({"neg": np.negative, "abs": np.abs}, [*SIGNED, *FLOATS], "T = T")
_define({"selp": lambda a, b, p: np.where(p, a, b)}, [*_INTEGERS, *BITS, *FLOATS], "T = T T pred")
_define({"cvta.to.global": np.copy, "cvta.global": np.copy}, ["u64"], "T = T")

_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_define(_LOGIC, [*BITS, "pred"], "T = T T")
_define({"not": np.invert}, [*BITS, "pred"], "T = T")
# In NumPy, as in PTX, a shift by more than the width shifts everything out.
_define({"shl": lambda a, n: _widened(a) << n}, BITS, "T = T u32")
_define({"shr": lambda a, n: _widened(a) >> n}, _INTEGERS + BITS, "T = T u32")
_define({"bfe": _bit_field}, SIGNED[1:] + UNSIGNED[1:], "T = T u32 u32")
_define({"bfi": _with_bit_field}, BITS[1:], "T = T T u32 u32")
_define({"popc": np.bitwise_count, "clz": _leading_zeros}, BITS[1:], "u32 = T")
_ON_TWO_WORDS = {
    "prmt": _permuted_bytes,
    "shf.l.wrap": lambda low, high, n: _joined(low, high) << n % 32 >> 32,
    "shf.r.wrap": lambda low, high, n: _joined(low, high) >> n % 32,
    "shf.l.clamp": lambda low, high, n: _joined(low, high) << np.minimum(n, 32) >> 32,
    "shf.r.clamp": lambda low, high, n: _joined(low, high) >> np.minimum(n, 32),
}
_define(_ON_TWO_WORDS, ["b32"], "T = T T T")

_fma64 = ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)(
    ("fma", ctypes.CDLL(ctypes.util.find_library("m")))
)


def _fused(a, b, c):
    """A product of narrower floats is exact in float64."""
    if a.dtype == np.float64:
        return np.frompyfunc(_fma64, 3, 1)(a, b, c)
    return np.float64(a) * np.float64(b) + np.float64(c)


def _larger(choose, a, b):
    """+0 is larger than -0."""
    return np.where(a == b, np.where(np.signbit(a), b, a), choose(a, b))


def _smaller(choose, a, b):
    return -_larger(choose, -a, -b)


# Without `.rn`, a card's assembler is free to fuse a product into a sum. Here none is fused.
for _name, _function in {"add": np.add, "sub": np.subtract, "mul": np.multiply}.items():
    _define({_name: _function, f"{_name}.rn": _function}, FLOATS, "T = T T")
_define({"fma.rn": _fused}, FLOATS, "T = T T T")
_define({"div.rn": np.divide, "copysign": lambda sign, a: np.copysign(a, sign)}, FLOATS, "T = T T")
_define({"rcp.rn": np.reciprocal, "sqrt.rn": np.sqrt}, FLOATS, "T = T")
for _name, _function in {"max": _larger, "min": _smaller}.items():
    _define({_name: partial(_function, np.fmax)}, FLOATS, "T = T T")
    _define({f"{_name}.NaN": partial(_function, np.maximum)}, FLOATS, "T = T T")


def _unordered(a, b):
    return np.isnan(a) | np.isnan(b)


def _compare(relation, with_nan, a, b):
    return np.where(_unordered(a, b), with_nan, relation(a, b))


_RELATIONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_RELATIONS |= {"gt": np.greater, "ge": np.greater_equal}
for _name, _function in _RELATIONS.items():
    _define({f"setp.{_name}": _function}, _INTEGERS + BITS * (_name in ("eq", "ne")), "pred = T T")
    _define({f"setp.{_name}": partial(_compare, _function, False)}, FLOATS, "pred = T T")
    _define({f"setp.{_name}u": partial(_compare, _function, True)}, FLOATS, "pred = T T")
_define({"setp.nan": _unordered, "setp.num": lambda a, b: ~_unordered(a, b)}, FLOATS, "pred = T T")


def _to_integer(rounded, dtype, a):
    """It saturates. NaN gives 0, or the top bit alone if either type has 64 bits."""
    whole, limits = rounded(np.float64(a)), np.iinfo(dtype)
    top_bit = np.uint64(1 << width(dtype) - 1).astype(dtype)
    cases = [np.isnan(whole), whole <= limits.min, whole >= limits.max]
    ends = [top_bit * (64 in (width(a), width(dtype))), limits.min, limits.max]
    return np.select(cases, list(map(dtype.type, ends)), whole.astype(dtype))


def _pair(dtype, high, low):
    return np.stack([low, high], -1).astype(dtype).view(np.uint32)[:, 0]


_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_WITH_BYTES = ["s8", "u8", *_INTEGERS]
for _to in _WITH_BYTES:
    _define({f"cvt.{_to}": np.copy}, _WITH_BYTES, f"{_to} = T")
    for _name, _function in _ROUNDINGS.items():
        _convert = partial(_to_integer, _function, TYPES[_to])
        _define({f"cvt.{_name}.{_to}": _convert}, FLOATS, f"{_to} = T")
for _to in FLOATS:
    _narrower = [kind for kind in FLOATS if TYPES[kind].itemsize < TYPES[_to].itemsize]
    _define({f"cvt.{_to}": np.copy}, _narrower, f"{_to} = T")
    _define({f"cvt.rn.{_to}": np.copy}, [*_WITH_BYTES, *FLOATS], f"{_to} = T")
    _define({f"cvt.{name}.{_to}": each for name, each in _ROUNDINGS.items()}, [_to], "T = T")
for _to in ("f16", "bf16"):
    _define({f"cvt.rn.{_to}x2": partial(_pair, TYPES[_to])}, ["f32"], "b32 = T T")
