"""What every kind of machine offers its kernels."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax

# By the name of the factor that each computes (see `core.form`).
Kernels = Mapping[str, Any]


def unvarying(results: Any) -> Any:
    """Inside `shard_map`, `pallas_call` needs to be told that results vary over no mesh axis."""
    nowhere = jax.sharding.ManualAxisType()
    return jax.tree.map(
        lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype, manual_axis_type=nowhere), results
    )


class Machine(abc.ABC):
    """Kernels size their tiles by a machine, and are launched by it."""

    platform: ClassVar[str]

    @abc.abstractmethod
    def compile(
        self, kernel: Callable[..., None], results: Any, grid: tuple[int, ...], name: str
    ) -> Callable[..., Any]:
        """The kernel as a function of arrays. Tests replace this with Pallas's interpreter."""
