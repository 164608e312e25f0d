"""The grid of an affine map, for `grid_sample`."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jdnn import checks
from jdnn.dtypes import accumulator_type
from jdnn.layouts import Tensor
from jdnn.ops._jit import ARRAY, operator


@operator(theta=ARRAY, batch_like=None)
def affine_grid(theta: Tensor, size: int | Sequence[int], *, align_corners: bool = False) -> Array:
    """The grid with which `grid_sample` applies affine maps, as `torch.nn.functional.affine_grid`.

        grid[n, i, j] = theta[n] @ (x_j, y_i, 1)

    On an axis of m pixels, pixel k is at (2k + 1 - m)/m, or at (2k + 1 - m)/(m - 1) with
    align_corners. A single pixel is at 0. The sums have full precision on every device, whatever
    the precision of matrix products.

    Args:
      theta: `[N, 2, 3]` or `[N, 3, 4]`: each map from the result's normalized (x, y) or (x, y, z)
        to those of the image that is to be sampled.
      size: The result's (H, W) or (D, H, W), or one size for all axes.
      align_corners: Whether -1 and 1 are the centres of the end pixels, not their outer edges.
        Pass `grid_sample` the same.

    Returns:
      `[N, H, W, 2]` or `[N, D, H, W, 3]`, in float32, or in float64 if theta is.

    Example:
      >>> mirror = jnp.array([[[-1.0, 0, 0], [0, 1, 0]]])
      >>> x = jnp.arange(4.0).reshape(1, 1, 4, 1)
      >>> jdnn.grid_sample(x, jdnn.affine_grid(mirror, (1, 4))).ravel().tolist()
      [3.0, 2.0, 1.0, 0.0]
    """
    checks.flag("align_corners", align_corners)
    theta = checks.real("theta", theta)
    checks.shape("theta", theta, theta.shape[1:] in ((2, 3), (3, 4)), "be [N, 2, 3] or [N, 3, 4]")
    rank, dtype = theta.shape[1], accumulator_type(theta)
    if isinstance(size, tuple) and len(size) == rank + 2:
        raise ValueError(f"size is {size}, but must leave out the batch and the channels")
    sizes = checks.integers("size", size, rank)
    checks.at_most("the longest axis in size", max(sizes), checks.AXIS_LIMIT)

    spatial = range(1, rank + 1)
    *slopes, grid = jnp.unstack(jnp.expand_dims(theta.astype(dtype), spatial), axis=-1)
    for axis, length, slope in zip(spatial, sizes, reversed(slopes), strict=True):
        # In NumPy, since XLA's division on a GPU would miss -1 and 1.
        centres = np.arange(1 - length, length, 2) / max(length - align_corners, 1)
        others = [k for k in range(rank + 2) if k != axis]
        grid = grid + slope * np.expand_dims(centres.astype(dtype), others)
    return grid
