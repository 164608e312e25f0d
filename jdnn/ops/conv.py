"""Convolution."""

from collections.abc import Sequence

from jax import Array, lax
from jax.typing import DTypeLike

from jdnn.geometry.polyphase import Axis
from jdnn.geometry.window import Padding, PerAxis, Window
from jdnn.layouts import Blocked, Tensor
from jdnn.ops._conv import convolve, read_filters, read_maps
from jdnn.ops._jit import ARRAY, FUSED_POST_OPS, IN_PLACE, WEIGHTS, operator
from jdnn.post_ops.chain import PostOp
from jdnn.typing import Implementation, Layout


@operator(x=IN_PLACE, weight=WEIGHTS, bias=ARRAY, post_ops=FUSED_POST_OPS)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    post_ops: Sequence[PostOp] = (),
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    layout: Layout = "channels_last",
    implementation: Implementation = None,
) -> Array | Blocked:
    """A convolution in 1 to 3 dimensions, as PyTorch's `conv2d`.

    Along each axis, over the taps k and the channels c of the group that holds o,

        y[n, j, o] = bias[o] + sum of x[n, j·stride + k·dilation - low, c] · weight[k, c, o]

    where x is 0 outside its map. The size of y is

        (I + low + high - (K - 1)·dilation - 1) // stride + 1

    Sums are at least float32, so integers are exact only up to 2^24.

    Args:
      x: `[N, I..., IC]`.
      weight: `[K..., IC/G, OC]`; channels-first, `[OC, IC/G, K...]` as in PyTorch. It is not
        flipped. `Blocked` weights are `[OC, IC/G, K...]` or `[G, OC/G, IC/G, K...]`.
        With a tag like "Ohwi16o" or "gOhwi16o", the direct CPU kernel need not pack them.
      bias: `[OC]`.
      stride: One integer, or one per axis.
      padding: Zeros at the ends: an integer, or an integer or a (low, high) pair per axis.
        "SAME" and "VALID" are TensorFlow's: a size of ceil(I/stride), and no padding.
      dilation: One integer, or one per axis; 1 is dense.
      groups: G.
      post_ops: Steps from `jdnn.post_ops`, applied after the bias. They and the conversion to
        `dtype` run inside the CPU's kernel, unless a derivative is taken.
      dtype: The result's type; by default, the float type that x and weight share. Integers are
        rounded, halves to even, and saturated.
      precision: That of the matrix product on a GPU or TPU. A CPU always has full precision.
      layout: "channels_last", or "channels_first" for PyTorch's tensors.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[N, O..., OC]`.

    Example:
      >>> x, weight = jnp.arange(1.0, 5.0).reshape(1, 4, 1), jnp.array([1.0, 10.0]).reshape(2, 1, 1)
      >>> jdnn.conv(x, weight, padding="SAME").ravel().tolist()
      [21.0, 32.0, 43.0, 4.0]
    """
    maps, storage = read_maps(x, layout)
    sizes = maps.shape[2:-1]
    filters = read_filters(weight, storage, len(sizes), groups, transposed=False)
    window = Window(sizes, filters.kernel, stride, padding, dilation)
    lows = [low for low, _ in window.padding]
    axes = map(Axis, window.output, sizes, filters.kernel, window.stride, window.dilation, lows)
    return convolve(
        maps,
        storage,
        filters,
        bias,
        tuple(axes),
        transposed=False,
        post_ops=post_ops,
        dtype=dtype,
        precision=precision,
        implementation=implementation,
    )
