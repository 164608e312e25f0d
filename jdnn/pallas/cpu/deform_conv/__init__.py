"""`forms.DEFORM_CONV`: sampling fused with the product by the filters.

Every kernel takes one tile of points at a time. It works out their taps (`taps`), and samples and
multiplies a stage at a time (`products`), so neither the taps nor the columns leave the cache.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jdnn.geometry.deformation import Operand, arrays_and_lists
from jdnn.geometry.options import DeformConvOptions
from jdnn.pallas.cpu.deform_conv.bands import pull_back
from jdnn.pallas.cpu.deform_conv.kernels import filter_gradient, forward
from jdnn.pallas.cpu.deform_conv.layer import DeformLayer
from jdnn.pallas.cpu.deform_conv.products import DepthwiseProducts, MatrixProducts
from jdnn.pallas.cpu.device import Cpu
from jdnn.pallas.cpu.schedule import Schedule, pick
from jdnn.pallas.cpu.tuning import deform_conv as tuning
from jdnn.typing import FUSED, Kernels, Shaped


class DeformCase(NamedTuple):
    filters: Shaped  # [positions, groups, inputs, outputs]
    precision: lax.Precision


def _may_round(cpu: Cpu, case: DeformCase) -> bool:
    return case.filters.dtype == jnp.bfloat16 and case.precision != lax.Precision.HIGHEST


def _rounding_pays(cpu: Cpu, case: DeformCase) -> bool:
    """Rounding a sample costs about as much as the dot product saves on one vector of outputs."""
    return cpu.target.gains_from_bfloat16_dot and case.filters.shape[3] > cpu.lanes(jnp.float32)


_IN_BFLOAT16 = functools.partial(MatrixProducts, factors=jnp.bfloat16)
SCHEDULES: tuple[Schedule[DeformCase], ...] = (
    Schedule("deform_depthwise", DepthwiseProducts, lambda _, c: c.filters.shape[2:] == (1, 1)),
    Schedule("deform_bfloat16_gemm", _IN_BFLOAT16, _may_round, _rounding_pays),
    Schedule("deform_gemm", MatrixProducts),
)


def _launch(
    kernel: Callable[..., Any], cpu: Cpu, options: DeformConvOptions, like: Any, **given: Operand
) -> Any:
    arrays, lists = arrays_and_lists(given)
    filters = arrays.get("filters", like)
    schedule = pick(cpu, SCHEDULES, DeformCase(filters, options.precision))
    products = functools.partial(schedule.run, cpu, options.deformation, filters.shape)
    layer = DeformLayer(cpu, options, arrays, lists, products, tuning.DEPTH, tuning.TILE)
    return kernel(layer, like)


_PASSES: Kernels = {"out": forward, "filters": filter_gradient, FUSED: pull_back}
KERNELS: Kernels = {name: functools.partial(_launch, kernel) for name, kernel in _PASSES.items()}
