"""Max pooling."""

import jax.numpy as jnp
from jax import Array, lax

from jdnn import checks, forms
from jdnn.geometry.pool import Pooling
from jdnn.geometry.window import Padding, PerAxis
from jdnn.layouts import Blocked, Tensor
from jdnn.ops._conv import read_maps
from jdnn.ops._jit import IN_PLACE, operator
from jdnn.ops._pool import pooled_shape, read_pooling
from jdnn.primitive.derivatives import unless_differentiated, with_derivatives_of
from jdnn.primitive.rules import contract
from jdnn.typing import Arrays, Implementation, Layout, Result


@operator(x=IN_PLACE)
def max_pool(
    x: Tensor,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis | None = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    layout: Layout = "channels_last",
    implementation: Implementation = None,
) -> Array | Blocked | tuple[Array | Blocked, Array | Blocked]:
    """The maximum of each window, in 1 to 3 dimensions, as PyTorch's `max_pool2d`.

    Along each axis, over the taps k that are inside the map,

        y[n, j, c] = the largest of x[n, j·stride + k·dilation - low, c]

    so padding never wins. The size of y is

        (I + low + high - (K - 1)·dilation - 1) // stride + 1

    NaN counts as the largest value. The first maximum, in row-major order, takes the gradient.
    A window that holds no pixel gives -inf or the lowest integer, the index -1, and no gradient.

    Args:
      x: `[N, I..., C]`.
      window: K: one integer, or one per axis.
      stride: One integer, or one per axis. None is the window.
      padding: As in `conv`, and of any width: an integer, an integer or a (low, high) pair per
        axis, "VALID", "SAME", "SAME_LOWER" or "CAUSAL".
      dilation: One integer, or one per axis. 1 or None is dense.
      ceil_mode: Whether to round the size up. That adds a last window which reaches past the
        padding, unless it would start after the map's last pixel.
      return_indices: Whether to return the place of each maximum too.
      layout: "channels_last", or "channels_first" for PyTorch's tensors.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[N, O..., C]`, of x's type. With `return_indices`, also int32 indices of that shape, which
      count through one image's pixels in row-major order.

    Example:
      >>> x = jnp.array([3.0, 1.0, 4.0, 4.0, 5.0]).reshape(1, 5, 1)
      >>> y, indices = jdnn.max_pool(x, 2, ceil_mode=True, return_indices=True)
      >>> y.ravel().tolist(), indices.ravel().tolist()
      ([3.0, 4.0, 5.0], [0, 2, 4])
    """
    checks.flag("return_indices", return_indices)
    y, storage = read_maps(x, layout)
    passes = read_pooling(y, window, stride, padding, dilation, ceil_mode).passes
    if not return_indices:
        for pooling in passes:
            y = _maximum(y, pooling, implementation)
        return storage.restore(y.astype(x.dtype))
    y, indices = _with_argmax(y, passes[0], implementation)
    indices = indices.astype(jnp.int32)
    for pooling in passes[1:]:
        y, argmax = _with_argmax(y, pooling, implementation)
        indices = _pick(indices + 1, argmax, pooling, implementation) - 1
    return storage.restore(y.astype(x.dtype)), storage.restore(indices)


def _search(x: Array, pooling: Pooling, route: Implementation, *names: str) -> Arrays:
    types = {"out": x.dtype, "argmax": pooling.argmax_type}
    wanted = {name: Result(pooled_shape(x, pooling), types[name]) for name in names}
    return contract(forms.POOL_MAX, pooling, route, wanted, x=lax.stop_gradient(x))


def _pick(x: Array, argmax: Array, pooling: Pooling, route: Implementation) -> Array:
    wanted = {"out": Result(argmax.shape, x.dtype)}
    return contract(forms.POOL_PICK, pooling, route, wanted, x=x, argmax=argmax)["out"]


def _with_argmax(x: Array, pooling: Pooling, route: Implementation) -> tuple[Array, Array]:
    """Once its place is known, a maximum has the derivatives of that one pixel."""

    def pick(found: Arrays, x: Array) -> Array:
        return _pick(x, found["argmax"], pooling, route)

    found = _search(x, pooling, route, "out", "argmax")
    return with_derivatives_of(pick, lambda found, _: found["out"])(found, x), found["argmax"]


def _maximum(x: Array, pooling: Pooling, route: Implementation) -> Array:
    """Looks for the places only if a derivative needs them."""
    return unless_differentiated(
        lambda x: _search(x, pooling, route, "out")["out"],
        lambda x: _with_argmax(x, pooling, route)[0],
    )(x)
