"""Rules for calls, loops, branches and the grid."""

import dataclasses

from jax.extend.core import JaxprEqn

from jdnn.pallas.llvm import flow, ir
from jdnn.pallas.llvm.builder import Buffer, Builder, scalar, unsupported
from jdnn.pallas.llvm.flow import Values
from jdnn.pallas.llvm.ir import I64, VOID
from jdnn.pallas.llvm.lowering import Lowering, aval_of, lowers


@lowers("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "jdnn_call")
def _call(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    return lowering.run(eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"], operands)


def outlined(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    """`intrinsics.outline`. The function takes the scratch, the grid point and the operands."""
    module, axes = lowering.builder.module, len(lowering.grid)
    given = [lowering.scratch, *lowering.grid, *lowering.program_ids, *operands]
    builder, parts = Builder(module, lowering.target), flow.parts_of(given)

    def received(part: ir.Value) -> ir.Value:
        if part.is_constant:
            return part
        parameter = builder.parameter(part.type)
        parameter.low, parameter.high = part.low, part.high
        return parameter

    scratch, *rest = (
        dataclasses.replace(old, parts=new.parts) if isinstance(old, Buffer) else new
        for old, new in zip(given, flow.regrouped(map(received, parts), given), strict=True)
    )
    inner = Lowering(builder, scratch, rest[:axes], rest[axes : 2 * axes])
    inner.scratch_bytes, inner.enclosing = lowering.scratch_bytes, lowering.enclosing
    inner.run(eqn.params["jaxpr"], rest[2 * axes :])
    name = f"outlined.{len(module)}"
    builder.define(name, how="internal", after="noinline")
    lowering.scratch_bytes = inner.scratch_bytes
    lowering.builder.call_named(name, VOID, *(part for part in parts if not part.is_constant))
    return []


# Gradients have `reshard` under a mesh, but a kernel has one device.
@lowers("copy", "multiple_of", "reshard", "stop_gradient")
def _identity(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    return operands


@lowers("program_id")
def _program_id(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    return [lowering.program_ids[eqn.params["axis"]]]


@lowers("num_programs")
def _num_programs(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    return [lowering.grid[eqn.params["axis"]]]


@lowers("while")
def _while(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    params = eqn.params
    test_consts, rest = operands[: params["cond_nconsts"]], operands[params["cond_nconsts"] :]
    body_consts, initial = rest[: params["body_nconsts"]], rest[params["body_nconsts"] :]
    return flow.loop(
        lowering.builder,
        initial,
        lambda carry: lowering.run(params["cond_jaxpr"], test_consts + carry)[0].only,
        lambda carry: lowering.run(params["body_jaxpr"], body_consts + carry),
    )


@lowers("scan")
def _scan(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    body, fixed = eqn.params["jaxpr"], len(operands) - len(eqn.outvars)
    outer, inner = [*eqn.invars, *eqn.outvars], [*body.in_avals, *body.out_avals]
    if any(aval_of(var).shape != aval.shape for var, aval in zip(outer, inner, strict=True)):
        raise unsupported("the primitive 'scan' over arrays")
    return flow.unrolled(
        lowering.builder,
        I64(eqn.params["length"]),
        eqn.params["unroll"],
        operands[fixed:],
        lambda _, carry: lowering.run(body, operands[:fixed] + carry),
    )


@lowers("jdnn_fold")
def _fold(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    """Unlike the counter of JAX's loops, this one has bounds, which spare most clamps."""
    body, (count, *rest) = eqn.params["jaxpr"], operands
    consts, initial = rest[: len(body.constvars)], rest[len(body.constvars) :]
    return flow.unrolled(
        lowering.builder,
        count.only,
        eqn.params["unroll"],
        initial,
        lambda counter, carry: lowering.run(body, [*consts, scalar(counter), *carry]),
    )


@lowers("cond")
def _cond(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    index, *args = operands
    branches = eqn.params["branches"]
    return flow.switch(
        lowering.builder, index.only, len(branches), lambda k: lowering.run(branches[k], args)
    )
