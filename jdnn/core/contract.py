"""jdnn's one primitive: the contraction of a form, with its rules for JAX's transformations.

A form's derivatives are contractions of the same form, so they exist to every order, in both
modes, and all run on the same route.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jdnn.core import partition
from jdnn.core.form import Form, Implementation
from jdnn.dtypes import sum_type
from jdnn.pallas.machine import Machine


@dataclasses.dataclass(frozen=True)
class Contraction:
    """The static half of a call: which factor of which form is wanted, and how.

    When several of a form's shared gradients are asked for, each term of the tangent lists them
    in `together`, names the operand that is its `tangent`, and carries the value which that
    replaced as "primal". The terms' transposes can then make the very same call of one kernel,
    and XLA merges the calls.
    """

    form: Form
    missing: str
    shape: tuple[int, ...]
    dtype: np.dtype
    implementation: Implementation | Machine
    options: tuple[tuple[str, Any], ...]
    motions: tuple[str, ...] = ()
    together: tuple[str, ...] = ()
    tangent: str | None = None

    @property
    def factors(self) -> dict[str, str]:
        return {**self.form.factors, **{m: self.form.plan["coordinates"] for m in self.motions}}

    @property
    def operands(self) -> dict[str, str]:
        """The names and labels of the arrays from which the missing factor is computed."""
        arrays = {**self.factors, **self.form.plan}
        if self.tangent:
            arrays["primal"] = arrays[self.tangent]
        return {name: labels for name, labels in arrays.items() if name != self.missing}

    @property
    def labels(self) -> str:
        return self.factors[self.missing]

    def __call__(self, **arrays: Array) -> Array:
        args = [arrays[name] for name in self.operands]
        # In `shard_map`, all operands must vary over the same axes. The transpose of making one
        # vary is the sum of its gradient over the devices.
        varying = [jax.typeof(arg).manual_axis_type.varying for arg in args]
        lacking = [tuple(frozenset().union(*varying) - axes) for axes in varying]
        args = [lax.pcast(a, axes, to="varying") for a, axes in zip(args, lacking, strict=True)]
        return contract_p.bind(*args, of=self)


def contract(
    form: Form,
    shape: Sequence[int],
    dtype: Any,
    implementation: Implementation,
    arrays: dict[str, Array],
    **options: Any,
) -> Array:
    """The "out" of a form, which has this shape and type. Options are static."""
    static = tuple(options.items())
    return Contraction(form, "out", tuple(shape), np.dtype(dtype), implementation, static)(**arrays)


contract_p = Primitive("jdnn_contract")


@contract_p.def_impl
def _run_eagerly(*args: Array, of: Contraction) -> Array:
    with jax.disable_jit(False):
        return _bind_jitted(*args, of=of)


_bind_jitted = jax.jit(contract_p.bind, static_argnames="of")


@contract_p.def_abstract_eval
def _result_type(*avals: Any, of: Contraction) -> Any:
    """Explicit mesh axes are automatic inside an operator, so a result has none in its type."""
    meshes = [aval.sharding.mesh for aval in avals]
    whole = NamedSharding(max(meshes, key=lambda mesh: mesh.size), PartitionSpec())
    return avals[0].update(shape=of.shape, dtype=of.dtype, weak_type=False, sharding=whole)


def _jvp(args: Sequence[Array], tangents: Sequence[Any], *, of: Contraction) -> tuple[Array, Any]:
    arrays = dict(zip(of.operands, args, strict=True))
    result = of(**arrays)
    moving = {
        name: tangent
        for name, tangent in zip(of.operands, tangents, strict=True)
        if name in (*of.factors, "coordinates") and not isinstance(tangent, ad.Zero)
    }
    if not moving:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    shared = tuple(name for name in of.form.shared if name in moving)

    def term(name: str) -> Array:
        slot, motions = name, of.motions
        if name == "coordinates":
            slot = f"motion{len(motions)}"
            motions += (slot,)
        together, tangent = (shared, slot) if name in shared and len(shared) > 1 else ((), None)
        along = dataclasses.replace(of, motions=motions, together=together, tangent=tangent)
        return along(**arrays | {slot: moving[name], "primal": arrays[name]})

    return result, functools.reduce(jnp.add, map(term, moving))


def _transpose(cotangent: Any, *args: Any, of: Contraction) -> list[Array | None]:
    arrays = dict(zip(of.operands, args, strict=True))
    (wanted,) = (name for name, array in arrays.items() if ad.is_undefined_primal(array))
    if isinstance(cotangent, ad.Zero):
        return [None] * len(args)
    aval = arrays[wanted].aval
    transposed = dataclasses.replace(of, missing=wanted, shape=aval.shape, dtype=aval.dtype)
    result = transposed(**arrays, **{of.missing: cotangent})
    return [result if name == wanted else None for name in arrays]


def _batch(args: Sequence[Array], axes: Sequence[Any], *, of: Contraction) -> tuple[Array, int]:
    """Merges the mapped axis into one that the kernel already loops over, where there is one."""
    arrays = dict(zip(of.operands, args, strict=True))
    mapped = {name: axis for name, axis in zip(arrays, axes, strict=True) if axis is not None}
    size = next(arrays[name].shape[axis] for name, axis in mapped.items())
    letters = [c for c in of.labels if c != "." and all(c in of.operands[k] for k in mapped)]
    if not letters:
        stacks = {name: jnp.moveaxis(arrays[name], axis, 0) for name, axis in mapped.items()}
        return lax.map(lambda slices: of(**arrays | slices), stacks), 0
    letter = letters[-1]  # The innermost is on the fewest arrays, so it copies the least.
    for name, labels in of.operands.items():
        if letter in labels:
            at = labels.index(letter)
            stack = jnp.moveaxis(
                batching.bdim_at_front(arrays[name], mapped.get(name), size), 0, at
            )
            arrays[name] = lax.collapse(stack, at, at + 2)
    at = of.labels.index(letter)
    before, length, after = of.shape[:at], of.shape[at], of.shape[at + 1 :]
    merged = dataclasses.replace(of, shape=(*before, size * length, *after))(**arrays)
    return merged.reshape(*before, size, length, *after), at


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


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, of: Contraction, platform: str) -> Any:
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


ad.primitive_jvps[contract_p] = _jvp
ad.primitive_transposes[contract_p] = _transpose
batching.primitive_batchers[contract_p] = _batch
mlir.register_lowering(contract_p, functools.partial(_lower, platform="this platform"))
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(contract_p, functools.partial(_lower, platform=_platform), _platform)
