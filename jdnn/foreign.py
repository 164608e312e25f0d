"""Reads other libraries' arrays, and their names for a method, without importing any of them."""

import enum
from typing import Any

import jax.numpy as jnp
import numpy as np

# The numbers behind `Image.NEAREST` and its like, which are plain integers.
PILLOW_FILTERS = "nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"
_SAME_METHODS = (
    {"nearest", "nearest_exact"},
    {"linear", "bilinear", "trilinear"},
    {"cubic", "bicubic"},
    {"lanczos", "lanczos3"},
)


def in_native_order(dtype: np.dtype) -> np.dtype:
    """16-bit TIFF and FITS files are big-endian, which no type of JAX's is."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def readable(value: Any) -> Any:
    """The same values, in a form that `jnp.asarray` takes."""
    if hasattr(value, "detach"):  # PyTorch's. NumPy has no bfloat16 of its own to give it as.
        is_bfloat16 = str(value.dtype).endswith("bfloat16")
        return jnp.asarray(value.detach().float(), jnp.bfloat16) if is_bfloat16 else value.detach()
    if hasattr(type(value), "__array_interface__"):  # NumPy's, or a PIL image.
        array = np.asanyarray(value)
        return array.astype(in_native_order(array.dtype), copy=False)
    return value


def has_palette(value: object) -> bool:
    """Whether this is a PIL image whose pixels are indices into a table of colours."""
    return hasattr(value, "getpalette") and getattr(value, "mode", None) in ("P", "PA")


def method_names(value: object) -> set[str]:
    """All the names of the interpolation that a string or an enum's member names, in any case."""
    name = value.name if isinstance(value, enum.Enum) else value
    if not isinstance(name, str):
        return set()
    name = name.lower().replace("-", "_")
    return next((same for same in _SAME_METHODS if name in same), {name})
