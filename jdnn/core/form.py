"""What an operator asks of a kernel, and which kernel answers."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jdnn.dtypes import sum_type
from jdnn.pallas import llvm
from jdnn.pallas.cpu.machine import Cpu
from jdnn.pallas.gpu.machine import Gpu
from jdnn.pallas.machine import Kernels, Machine

Implementation = Literal["pallas", "xla"] | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Form:
    """A sum of products that is linear in each of its `factors`, one of which is called "out".

    Leave one factor out, and the sum of the rest has its shape. Leaving out "out" gives the
    forward pass; leaving out another gives that factor's gradient, with the cotangent as "out".
    The `plan` says which products are summed. A form whose only factor is "out" may be any
    function of its plan.

    Both map an array's name to labels for its leading axes, as in einsum. The work can be cut
    along a letter, which is how it is batched and sharded; "." marks an axis that stays whole.

    Of a plan, only an array called "coordinates" is differentiated. Each derivative along it is
    linear in one more factor, a motion, and the form's functions get these as the option `motions`.

    `xla(missing, result, **arrays, **options)` computes any factor, given its name and its
    shape and type. `cpu[missing](machine, result, **arrays, **options)` computes one; `gpu` too.
    A function gets only the options that it names.

    Gradients that are `shared` have work in common. One kernel, under the name "shared", takes
    the shapes and types of those that are wanted, and returns them, both by name.
    """

    name: str
    factors: Mapping[str, str]
    plan: Mapping[str, str]
    xla: Callable[..., jax.Array]
    cpu: Kernels
    gpu: Kernels = dataclasses.field(default_factory=dict)
    shared: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return self.name

    def kernels(self, implementation: Implementation | Machine, platform: str) -> Kernels | None:
        """The kernels to use on a platform, or None for XLA. A machine stands for itself.

        On a GPU the default is XLA, until a kernel has passed on real hardware and beaten it.
        """
        match implementation, platform:
            case Machine() as machine, _:
                table = getattr(self, machine.platform)
                return {key: functools.partial(f, machine) for key, f in table.items()}
            case "pallas", "cuda" if self.gpu:
                return self.kernels(Gpu(), platform)
            case ((None | "pallas"), "cpu"):
                reason = llvm.why_unavailable()
                if reason is None:
                    return self.kernels(Cpu.host(), platform)
                if implementation == "pallas":
                    raise RuntimeError(f'implementation="pallas" cannot run its kernels: {reason}')
                _warn_once(f'jdnn takes implementation="xla" in place of its kernels: {reason}')
            case "pallas", _:
                raise NotImplementedError(
                    f'implementation="pallas" has no {self} kernel for {platform}; '
                    'pass None or "xla"'
                )
        return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def solve(
    forward: Callable[..., jax.Array], missing: str, result: Any, **arrays: jax.Array
) -> jax.Array:
    """Any factor of a form, by transposing the function that gives "out" from the others."""
    if missing == "out":
        return forward(**arrays)
    cotangent = arrays.pop("out")
    zeros = jnp.zeros_like(cotangent, sum_type(result), shape=result.shape)
    out, pull_back = jax.vjp(lambda factor: forward(**arrays, **{missing: factor}), zeros)
    return pull_back(cotangent.astype(out.dtype))[0]
