"""jdnn's one primitive: the contraction of a form, with its rules for JAX's transformations.

A form's derivatives are contractions of the same form, so they exist to every order, in both
modes, and all run on the same route.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jdnn.core.contraction import Contraction
from jdnn.core.dispatch import lower
from jdnn.core.form import Form, Implementation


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
    of = Contraction(form, "out", tuple(shape), np.dtype(dtype), implementation, static)
    return _bind(of, arrays)


contract_p = Primitive("jdnn_contract")


def _bind(of: Contraction, arrays: dict[str, Array]) -> Array:
    args = [arrays[name] for name in of.operands]
    # In `shard_map`, all operands must vary over the same axes. The transpose of making one
    # vary is the sum of its gradient over the devices.
    varying = [jax.typeof(arg).manual_axis_type.varying for arg in args]
    lacking = [tuple(frozenset().union(*varying) - axes) for axes in varying]
    args = [lax.pcast(a, axes, to="varying") for a, axes in zip(args, lacking, strict=True)]
    return contract_p.bind(*args, of=of)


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
    result = _bind(of, arrays)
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
        return _bind(along, arrays | {slot: moving[name], "primal": arrays[name]})

    return result, functools.reduce(jnp.add, map(term, moving))


def _transpose(cotangent: Any, *args: Any, of: Contraction) -> list[Array | None]:
    arrays = dict(zip(of.operands, args, strict=True))
    (wanted,) = (name for name, array in arrays.items() if ad.is_undefined_primal(array))
    if isinstance(cotangent, ad.Zero):
        return [None] * len(args)
    aval = arrays[wanted].aval
    transposed = dataclasses.replace(of, missing=wanted, shape=aval.shape, dtype=aval.dtype)
    result = _bind(transposed, arrays | {of.missing: cotangent})
    return [result if name == wanted else None for name in arrays]


def _batch(args: Sequence[Array], axes: Sequence[Any], *, of: Contraction) -> tuple[Array, int]:
    """Merges the mapped axis into one that the kernel already loops over, where there is one."""
    arrays = dict(zip(of.operands, args, strict=True))
    mapped = {name: axis for name, axis in zip(arrays, axes, strict=True) if axis is not None}
    size = next(arrays[name].shape[axis] for name, axis in mapped.items())
    letters = [c for c in of.labels if c != "." and all(c in of.operands[k] for k in mapped)]
    if not letters:
        stacks = {name: jnp.moveaxis(arrays[name], axis, 0) for name, axis in mapped.items()}
        return lax.map(lambda slices: _bind(of, arrays | slices), stacks), 0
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
    merged = _bind(dataclasses.replace(of, shape=(*before, size * length, *after)), arrays)
    return merged.reshape(*before, size, length, *after), at


ad.primitive_jvps[contract_p] = _jvp
ad.primitive_transposes[contract_p] = _transpose
batching.primitive_batchers[contract_p] = _batch
mlir.register_lowering(contract_p, functools.partial(lower, platform="this platform"))
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(contract_p, functools.partial(lower, platform=_platform), _platform)
