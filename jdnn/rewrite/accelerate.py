"""Runs an unchanged JAX function on jdnn's kernels."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from jdnn.ops.default_implementation import chosen_implementation
from jdnn.rewrite import lowering  # noqa: F401  (It registers the rules.)
from jdnn.rewrite.pytrees import call_through
from jdnn.rewrite.region import in_regions
from jdnn.rewrite.report import log

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def accelerate(fun: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """The same function, with its convolutions, pools and norms on jdnn's CPU kernels.

    It rewrites what `fun` traces to, so it serves any layer library. Elementwise work joins the
    convolution that feeds it, or one pass with the sums that are due at the same time. The results
    are those of `fun`, up to rounding. Whatever it cannot make faster is left to XLA, and so is
    everything on a GPU or TPU, in an export, and under `default_implementation("xla")`. At INFO
    level the "jdnn" logger says what was taken, and what was left and why.

    Put `jit` around it, and `grad` inside it. Either works on the other side too, but without `jit`
    it traces `fun` on every call, and under `grad` it cannot fuse one pass with the other.

    Args:
      fun: Any function that JAX can trace. It gets its arguments' leaves as they are, so those
        that are no arrays stay static. What it changes in place in a pytree, as Flax NNX does, is
        changed in the caller's.

    Example:
      >>> def block(x, w):
      ...     y = jax.lax.conv(x, w, (1, 1), "SAME")
      ...     return jax.nn.relu(y - y.mean((0, 2, 3), keepdims=True))
      >>> x, w = jnp.ones((2, 8, 16, 16)), jnp.ones((8, 8, 3, 3))
      >>> jax.jit(jdnn.accelerate(block))(x, w).max().item()
      5.875
    """
    if not callable(fun):
        raise TypeError(f"fun is a {type(fun).__name__}, but must be a function")

    @functools.wraps(fun, updated=())
    def accelerated(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        if chosen_implementation() == "xla":
            log.info('accelerate leaves everything to XLA: the default implementation is "xla"')
            return fun(*args, **kwargs)
        return call_through(in_regions, lambda given: fun(*given[0], **given[1]), (args, kwargs))

    return accelerated
