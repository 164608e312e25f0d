"""Lowers a contraction: to its kernel or its XLA form, on each device's shard."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import mlir

from jdnn.core import partition
from jdnn.core.contraction import Contraction
from jdnn.dtypes import sum_type


@functools.partial(jax.jit, static_argnames=("of", "platform"))
def _compute(*args: Array, of: Contraction, platform: str) -> Array:
    """Jitted so that a kernel is traced once, however many programs use it."""
    form, kernels = of.form, of.form.kernels(of.implementation, platform)
    if any(0 in shape for shape in (of.shape, *(arg.shape for arg in args))):
        return jnp.zeros(of.shape, of.dtype)
    arrays: dict[str, Any] = dict(zip(of.operands, args, strict=True))
    like, primal = jax.ShapeDtypeStruct(of.shape, of.dtype), arrays.pop("primal", None)
    # Motions commute, so whichever is missing, it is the gradient of the coordinates.
    motions = [arrays.pop(name) for name in of.motions if name != of.missing]
    missing = "coordinates" if of.missing in of.motions else of.missing
    options = {**dict(of.options), "motions": motions}
    if kernels is None:
        result = _call(functools.partial(form.xla, missing), like, arrays, options)
    elif missing in form.shared:
        likes = {missing: like}
        if of.missing == of.tangent:
            arrays[missing] = primal
            likes = {name: arrays[name] for name in of.together}
        wanted = tuple((k, jax.ShapeDtypeStruct(v.shape, sum_type(v))) for k, v in likes.items())
        route = form, of.implementation, platform, of.options, wanted
        result = _compute_shared(arrays, motions, route)[missing]
    else:
        result = _call(kernels[missing], like, arrays, options)
    return result.astype(of.dtype).reshape(of.shape)


@functools.partial(jax.jit, static_argnames="route")
def _compute_shared(arrays: dict[str, Array], motions: list[Array], route: Any) -> dict[str, Array]:
    """Jitted apart from each gradient, so that all of them lower to the same bytes."""
    form, implementation, platform, options, wanted = route
    kernel = form.kernels(implementation, platform)["shared"]
    return _call(kernel, dict(wanted), arrays, {**dict(options), "motions": motions})


def _call(function: Callable[..., Any], result: Any, arrays: Any, options: dict[str, Any]) -> Any:
    named = inspect.signature(function).parameters
    return function(result, **arrays, **{k: v for k, v in options.items() if k in named})


def lower(ctx: mlir.LoweringRuleContext, *args: Any, of: Contraction, platform: str) -> Any:
    def compute(shape: tuple[int, ...], *args: Array) -> Array:
        return _compute(*args, of=dataclasses.replace(of, shape=shape), platform=platform)

    # What varies over which mesh axes has been checked by now, and need not trouble a kernel.
    avals: Any = ctx.avals_in
    ctx = ctx.replace(avals_in=[jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals])
    function: Any = functools.partial(compute, of.shape)
    if of.implementation != "xla" and (sharded := partition.with_devices(ctx, platform)):
        labels, shapes = [*of.operands.values(), of.labels], [*(a.shape for a in avals), of.shape]
        ctx, function = sharded, partition.partitioned(sharded, compute, labels, shapes)
    return mlir.lower_fun(function, multiple_results=False)(ctx, *args)
