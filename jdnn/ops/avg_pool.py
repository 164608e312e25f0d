"""Average pooling."""

from jax import Array

from jdnn import checks, forms
from jdnn.dtypes import accumulator_type, float_type
from jdnn.geometry.pool import Pooling
from jdnn.geometry.window import Padding, PerAxis
from jdnn.layouts import Blocked, Tensor
from jdnn.ops._conv import read_maps
from jdnn.ops._jit import IN_PLACE, operator
from jdnn.ops._pool import pooled_shape, read_pooling
from jdnn.primitive.rules import contract
from jdnn.typing import Implementation, Layout, Result


@operator(x=IN_PLACE)
def avg_pool(
    x: Tensor,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    layout: Layout = "channels_last",
    implementation: Implementation = None,
) -> Array | Blocked:
    """The mean of each window, in 1 to 3 dimensions, as PyTorch's `avg_pool2d`.

    Along each axis, over the taps k that are inside the map,

        y[n, j, c] = (sum of x[n, j·stride + k - low, c]) / count

    The size of y is (I + low + high - K) // stride + 1. A window that holds no pixel gives 0.

    Args:
      x: `[N, I..., C]`.
      window: K: one integer, or one per axis.
      stride: One integer, or one per axis. None is the window.
      padding: As in `conv`, and of any width: an integer, an integer or a (low, high) pair per
        axis, "VALID", "SAME", "SAME_LOWER" or "CAUSAL".
      ceil_mode: Whether to round the size up. That adds a last window which reaches past the
        padding, unless it would start after the map's last pixel.
      count_include_pad: Whether the count includes the taps on padding, as in PyTorch and Flax, or
        only those on pixels, as in Keras and ONNX. Taps past the padding never count.
      layout: "channels_last", or "channels_first" for PyTorch's tensors.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[N, O..., C]`, of x's type. Integers become float32. Sums are at least float32.

    Example:
      >>> x = jnp.array([2.0, 4.0, 6.0]).reshape(1, 3, 1)
      >>> jdnn.avg_pool(x, 2, padding="SAME").ravel().tolist()
      [3.0, 3.0]
      >>> jdnn.avg_pool(x, 2, padding="SAME", count_include_pad=False).ravel().tolist()
      [3.0, 6.0]
    """
    checks.flag("count_include_pad", count_include_pad)
    maps, storage = read_maps(x, layout)
    pooling = read_pooling(maps, window, stride, padding, 1, ceil_mode, count_include_pad)
    return storage.restore(_add_up(maps, pooling, implementation))


@operator(x=IN_PLACE)
def sum_pool(
    x: Tensor,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    layout: Layout = "channels_last",
    implementation: Implementation = None,
) -> Array | Blocked:
    """`avg_pool` with a count of 1, which is `lax.reduce_window`'s sum. It is not exported."""
    maps, storage = read_maps(x, layout)
    pooling = read_pooling(maps, window, stride, padding, 1, ceil_mode=False)
    return storage.restore(_add_up(maps, pooling, implementation))


def _add_up(maps: Array, whole: Pooling, route: Implementation) -> Array:
    """A half type is rounded once, by the last pass."""
    types = [*[accumulator_type(maps)] * (len(whole.passes) - 1), float_type(maps)]
    for pooling, dtype in zip(whole.passes, types, strict=True):
        wanted = {"out": Result(pooled_shape(maps, pooling), dtype)}
        maps = contract(forms.POOL_SUM, pooling, route, wanted, x=maps)["out"]
    return maps
