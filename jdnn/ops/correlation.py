"""Cost volumes."""

import math

from jax import Array

from jdnn import checks, forms
from jdnn.dtypes import common_type
from jdnn.geometry.correlation import Displacements
from jdnn.geometry.window import PerAxis
from jdnn.layouts import Blocked, Tensor
from jdnn.layouts.storage import Storage, as_blocks
from jdnn.ops._jit import ARRAY, operator
from jdnn.primitive.rules import contract
from jdnn.typing import Implementation, Layout, Result


@operator(a=ARRAY, b=ARRAY, batch_like="a")
def correlation(
    a: Tensor,
    b: Tensor,
    radius: PerAxis,
    *,
    dilation: PerAxis = 1,
    layout: Layout = "channels_last",
    implementation: Implementation = None,
) -> Array | Blocked:
    """Compares each pixel of a with the pixels of b around it: PWC-Net's cost volume.

        y[n, p, d] = mean over c of a[n, p, c] · b[n, p + dilation·d, c]

    for each d = (dy, dx) from -radius to radius, with dy slowest. Where that is outside b, the
    result is exactly 0. Gradients reach both maps.

    Args:
      a: `[N, H, W, C]`.
      b: A map of the same shape.
      radius: The steps to each side: one integer, or one for y and one for x.
      dilation: The pixels in a step, likewise. FlowNetC has a radius of 10 and a dilation of 2.
      layout: "channels_last", or "channels_first" for PyTorch's tensors.
      implementation: "pallas", "xla", or None for the fastest verified route.

    Returns:
      `[N, H, W, (2·radius + 1)²]`, of the maps' type. Integers and mixed types become at least
      float32.

    Example:
      >>> a, b = jnp.ones((1, 2, 2, 1)), jnp.arange(1.0, 5.0).reshape(1, 2, 2, 1)
      >>> jdnn.correlation(a, b, 1)[0, 0, 0].reshape(3, 3).tolist()
      [[0.0, 0.0, 0.0], [0.0, 1.0, 2.0], [0.0, 3.0, 4.0]]
    """
    radii = checks.integers("radius", radius, 2, least=0)
    displacements = Displacements(radii, checks.integers("dilation", dilation, 2))
    maps = {"a": checks.real("a", a), "b": checks.real("b", b)}
    dtype = common_type(*maps.values())
    (first, storage), (second, _) = (
        as_blocks(k, x.astype(dtype), layout, (2,)) for k, x in maps.items()
    )
    checks.shape("b", b, first.shape == second.shape, f"have that of a, {a.shape}")
    checks.shape("a", a, storage.channels != 0, "have at least one channel")
    images, _, *sizes, _ = first.shape
    checks.count("the number of pixels in a", images * math.prod(sizes))
    checks.count("the number of displacements", count := math.prod(displacements.counts))

    storage = Storage(layout, count)
    wanted = {"out": Result(storage.shape(images, tuple(sizes)), dtype)}
    results = contract(forms.CORRELATION, displacements, implementation, wanted, a=first, b=second)
    return storage.restore(results["out"])
