"""`forms.map_reduce` in XLA."""

from jax import Array

from jdnn.geometry.options import MapReduceOptions
from jdnn.typing import FUSED, Arrays, Kernels, Results, Shape


def sum_to(x: Array, shape: Shape) -> Array:
    """Adds up the axes that are 1 in `shape`."""
    axes = [k for k, size in enumerate(shape) if size != x.shape[k]]
    return x.sum(axes, keepdims=True) if axes else x


def _map_reduce(options: MapReduceOptions, wanted: Results, **operands: Array) -> Arrays:
    arrays = options.in_order(operands)
    values = options.formula.evaluate(arrays, options.domain(*arrays, *wanted.values()))
    return {name: sum_to(v, wanted[name].shape) for name, v in zip(wanted, values, strict=True)}


KERNELS: Kernels = {FUSED: _map_reduce}
