"""jdnn's one primitive, `contract`, with its rules for JAX's transformations.

A form's derivatives are calls of the same form, so they exist to every order, in both modes, and
all take the same route.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import NamedSharding, PartitionSpec

from jdnn.primitive import checkpoint
from jdnn.primitive.form import (
    COORDINATE_TANGENTS,
    COORDINATES,
    Call,
    Form,
    Options,
    Route,
    current_operator,
)
from jdnn.primitive.lowering import lower, trace_xla_form
from jdnn.typing import Arrays, Result, Results

Operands = list[tuple[str, Array]]

contract_p = Primitive("jdnn_contract")
contract_p.multiple_results = True


def contract(
    form: Form[Options],
    options: Options,
    route: Route,
    wanted: Results,
    **operands: Array | Sequence[Array],
) -> Arrays:
    """Computes the `wanted` results of a form, given the shape and type of each."""
    flat = [(name, array) for name, value in operands.items() for array in jax.tree.leaves(value)]
    call = Call(form, options, route, current_operator.get())
    names, arrays = zip(*flat, strict=True)
    if any(jax.export.is_symbolic_dim(size) for array in arrays for size in array.shape):
        whole = dataclasses.replace(call, wanted=tuple(wanted.items()), operands=names)
        trace_xla_form(whole, arrays)
    return _bind(call, wanted, flat, {})


def _bind(call: Call, wanted: Results, operands: Operands, tangents: Mapping[str, Array]) -> Arrays:
    """Applies the primitive with the form, options and route of `call`."""
    if len(tangents) == 1:
        operands, tangents = _substitute(operands, *next(iter(tangents.items()))), {}
    if len(wanted) == 1:  # A gradient does not depend on its own linear operand.
        unused = set(filter(call.form.is_linear_in, wanted))
        operands = [(name, array) for name, array in operands if name not in unused]
    names, arrays = zip(*sorted(operands, key=lambda pair: pair[0]), strict=True)
    call = dataclasses.replace(
        call, wanted=tuple(wanted.items()), operands=names, tangents=tuple(tangents)
    )
    results = contract_p.bind(*_varying_alike([*arrays, *tangents.values()]), call=call)
    return dict(zip(wanted, results, strict=True))


def _substitute(operands: Operands, name: str, value: Array) -> Operands:
    """Puts a tangent or a cotangent in an operand's place. The coordinates keep theirs."""
    if name == COORDINATES:
        return [*operands, (COORDINATE_TANGENTS, value)]
    return [*(pair for pair in operands if pair[0] != name), (name, value)]


def _varying_alike(args: Sequence[Array]) -> list[Array]:
    """In `shard_map`, all operands must vary over the same mesh axes.

    The transpose of making one vary is the sum of its gradient over the devices.
    """
    varying = [jax.typeof(arg).manual_axis_type.varying for arg in args]
    lacking = [tuple(frozenset().union(*varying) - axes) for axes in varying]
    return [lax.pcast(arg, axes, to="varying") for arg, axes in zip(args, lacking, strict=True)]


def _term_by_term(*args: Array, call: Call) -> list[Array]:
    """The same results, from calls that each have one result and no tangents."""
    operands, tangents = call.named(args)
    terms = [_substitute(operands, *tangent) for tangent in tangents.items()] or [operands]
    return [
        functools.reduce(jnp.add, (_bind(call, {name: like}, term, {})[name] for term in terms))
        for name, like in call.wanted
    ]


@contract_p.def_impl
def _run_eagerly(*args: Array, call: Call) -> list[Array]:
    with jax.disable_jit(False):
        return _bind_jitted(*args, call=call)


_bind_jitted = jax.jit(contract_p.bind, static_argnames="call")


@contract_p.def_abstract_eval
def _result_types(*avals: ShapedArray, call: Call) -> list[ShapedArray]:
    """Explicit mesh axes are automatic inside an operator, so a result has none in its type."""
    meshes = [aval.sharding.mesh for aval in avals]
    whole = NamedSharding(max(meshes, key=lambda mesh: mesh.size), PartitionSpec())
    return [
        avals[0].update(shape=like.shape, dtype=like.dtype, weak_type=False, sharding=whole)
        for _, like in call.wanted
    ]


def _jvp(
    args: Sequence[Array], tangents: Sequence[Array | ad.Zero], *, call: Call
) -> tuple[list[Array], Sequence[Array | ad.Zero]]:
    """The product rule gives a term for each operand that has a tangent.

    Each term is the same call with that operand replaced. Fused operands' terms stay together.
    """
    form, results = call.form, contract_p.bind(*args, call=call)
    moving = {k: dot for k, dot in enumerate(tangents) if not isinstance(dot, ad.Zero)}
    if call.tangents or len(call.wanted) > 1:

        def split(moved: dict[int, Array]) -> list[Array]:
            return _term_by_term(*(moved.get(k, arg) for k, arg in enumerate(args)), call=call)

        return results, jax.jvp(split, ({k: args[k] for k in moving},), (moving,))[1]

    (operands, _), wanted, fused = call.named(args), dict(call.wanted), {}
    terms: list[Array] = []
    for k, dot in moving.items():
        name = call.operands[k]
        if name in form.fused:
            fused[name] = dot
        elif form.is_linear_in(name):
            terms += _bind(call, wanted, [*_without(operands, k), (name, dot)], {}).values()
    if fused:
        terms += _bind(call, wanted, operands, fused).values()
    if not terms:
        return results, [ad.Zero(jax.typeof(results[0]).to_tangent_aval())]
    return results, [functools.reduce(jnp.add, terms)]


def _without(operands: Operands, k: int) -> Operands:
    return operands[:k] + operands[k + 1 :]


def _transpose(cotangents: Sequence[Array | ad.Zero], *args: Any, call: Call) -> list[Array | None]:
    """A cotangent takes its result's place among the operands, and the unknown ones are wanted."""
    operands, tangents = call.named(args)
    given = {
        name: cotangent
        for (name, _), cotangent in zip(call.wanted, cotangents, strict=True)
        if not isinstance(cotangent, ad.Zero)
    }
    names = *call.operands, *call.tangents
    # Derivatives commute, so the gradient of any coordinate tangent is that of the coordinates.
    unknown = {
        k: COORDINATES if name == COORDINATE_TANGENTS else name
        for k, name in enumerate(names)
        if ad.is_undefined_primal(args[k])
    }
    wanted = {name: Result(args[k].aval.shape, args[k].aval.dtype) for k, name in unknown.items()}
    first, terms = min(unknown), given
    if first < len(operands):
        operands = _without(operands, first)
        if tangents and given:
            operands, terms = _substitute(operands, *given.popitem()), tangents
        terms.pop(names[first], None)  # That term does not depend on the unknown operand.
    gradients = _bind(call, wanted, operands, terms) if terms else {}
    return [gradients.get(unknown.get(k, "")) for k in range(len(args))]


def _batch(
    args: Sequence[Array], axes: Sequence[int | None], *, call: Call
) -> tuple[list[Array], list[int]]:
    """Merges the mapped axis into one that the kernel already loops over, or else loops."""
    mapped = {k: axis for k, axis in enumerate(axes) if axis is not None}
    size = next(args[k].shape[axis] for k, axis in mapped.items())
    needed = [*call.result_subscripts, *(call.argument_subscripts[k] for k in mapped)]
    letters = [c for c in needed[0] if c != "." and all(c in each for each in needed)]
    if not letters:

        def one_slice(slices: dict[int, Array]) -> list[Array]:
            return contract_p.bind(*(slices.get(k, arg) for k, arg in enumerate(args)), call=call)

        stacks = {k: jnp.moveaxis(args[k], axis, 0) for k, axis in mapped.items()}
        return lax.map(one_slice, stacks), [0] * len(call.wanted)

    letter = letters[-1]  # The innermost is on the fewest arrays, so it copies the least.

    def merge(arg: Array, axis: int | None, subscripts: str) -> Array:
        if letter not in subscripts:
            return arg
        at = subscripts.index(letter)
        stack = jnp.moveaxis(batching.bdim_at_front(arg, axis, size), 0, at)
        return lax.collapse(stack, at, at + 2)

    places = [subscripts.index(letter) for subscripts in call.result_subscripts]
    shapes = [(like.shape, at) for (_, like), at in zip(call.wanted, places, strict=True)]
    larger = call.resized([(*s[:at], size * s[at], *s[at + 1 :]) for s, at in shapes])
    results = contract_p.bind(*map(merge, args, axes, call.argument_subscripts), call=larger)
    apart = [y.reshape(*s[:at], size, *s[at:]) for y, (s, at) in zip(results, shapes, strict=True)]
    return apart, places


def _lower(
    ctx: mlir.LoweringRuleContext, *args: mlir.ir.Value, call: Call, platform: str
) -> Sequence[Any]:
    if call.tangents:
        return mlir.lower_fun(functools.partial(_term_by_term, call=call))(ctx, *args)
    return lower(ctx, *args, call=call, platform=platform)


ad.primitive_jvps[contract_p] = _jvp
ad.primitive_transposes[contract_p] = _transpose
batching.primitive_batchers[contract_p] = _batch
partial_eval.partial_eval_jaxpr_custom_rules[contract_p] = checkpoint.split
mlir.register_lowering(contract_p, functools.partial(_lower, platform="this platform"))
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(contract_p, functools.partial(_lower, platform=_platform), _platform)
