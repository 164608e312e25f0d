"""The names of the types that recur in jdnn."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol, TypeAlias

import jax
import numpy as np
from jax import Array

Layout: TypeAlias = Literal["channels_last", "channels_first"]
Implementation: TypeAlias = Literal["pallas", "xla"] | None
BoxFormat: TypeAlias = Literal["xyxy", "xywh", "cxcywh", "cxcywhr"]
Shape: TypeAlias = tuple[int, ...]

# The shape and type of an array that is still to be computed.
Result: TypeAlias = jax.ShapeDtypeStruct
Results: TypeAlias = dict[str, Result]
Arrays: TypeAlias = dict[str, Array]
# One route's functions for a form, by the name of what each computes (see `primitive.form`).
Kernels: TypeAlias = Mapping[str, Callable[..., Array | Arrays]]
# The key, among those, of a function that computes several results in one pass.
FUSED = "fused"

# An integer in a kernel, known while tracing or not.
Index: TypeAlias = Array | int
# A grid point's position along each axis of the grid.
GridPoint: TypeAlias = tuple[Array, ...]


class Shaped(Protocol):
    """An array, a ref, a `Result` or a `Blocked`."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...


class Ref(Shaped, Protocol):
    """An array or scratch as a kernel sees it: indexing loads from it, and stores to it."""

    def reshape(self, *shape: int) -> "Ref":
        """A view to load from."""

    @property
    def at(self) -> Any:
        """Indexing this gives a view, which is again a ref."""

    def __getitem__(self, index: object, /) -> Array: ...
    def __setitem__(self, index: object, value: Array | int, /) -> None: ...


Refs: TypeAlias = dict[str, Ref]


class Lanes(Protocol):
    """The slice of a last axis that one vector covers. Its size is static."""

    @property
    def start(self) -> Index: ...
    @property
    def size(self) -> int: ...
