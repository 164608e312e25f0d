"""Rules for calls, loops, branches and the grid."""

from collections.abc import Callable, Sequence

from jax.extend.core import JaxprEqn
from llvmlite import ir

from jdnn.pallas.llvm.builder import I32, I64, VOID, Builder, Value, each_part, scalar, unsupported
from jdnn.pallas.llvm.lowering import Lowering, aval_of, lowers

Values = list[Value]


@lowers("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")
def _call(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    return lowering.run(eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"], operands)


def outlined(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    """`intrinsics.outline`. The function takes the scratch, the grid point and the operands."""
    given, module = [lowering.scratch, *lowering.program_ids, *operands], lowering.builder.module
    parts = [part for value in given for part in value.parts]
    signature = ir.FunctionType(VOID, [part.type for part in parts])
    function = ir.Function(module, signature, module.get_unique_name("outlined"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    arguments, axes = iter(function.args), len(lowering.grid)
    scratch, *rest = (Value(tuple(next(arguments) for _ in v.parts), v.lanes) for v in given)
    builder = Builder(function.append_basic_block(), lowering.target)
    inner = Lowering(builder, scratch, lowering.grid, rest[:axes])
    inner.scratch_bytes, inner.enclosing = lowering.scratch_bytes, lowering.enclosing
    inner.run(eqn.params["jaxpr"], rest[axes:])
    builder.ret_void()
    lowering.scratch_bytes = inner.scratch_bytes
    lowering.builder.call(function, parts)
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
    return [scalar(I32(lowering.grid[eqn.params["axis"]]))]


@lowers("while")
def _while(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    params = eqn.params
    test_consts, rest = operands[: params["cond_nconsts"]], operands[params["cond_nconsts"] :]
    body_consts, initial = rest[: params["body_nconsts"]], rest[params["body_nconsts"] :]
    return loop(
        lowering.builder,
        initial,
        lambda carry: lowering.run(params["cond_jaxpr"], test_consts + carry)[0].only,
        lambda carry: lowering.run(params["body_jaxpr"], body_consts + carry),
    )


@lowers("scan")
def _scan(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    """A loop with a static trip count, unrolled as the kernel asks."""
    builder, body, length = lowering.builder, eqn.params["jaxpr"], eqn.params["length"]
    outer, inner = [*eqn.invars, *eqn.outvars], [*body.in_avals, *body.out_avals]
    if any(aval_of(var).shape != aval.shape for var, aval in zip(outer, inner, strict=True)):
        raise unsupported("the primitive 'scan' over arrays")
    consts, unroll = len(operands) - len(eqn.outvars), max(1, min(eqn.params["unroll"], length))

    def steps(count: int, carry: Values) -> Values:
        for _ in range(count):
            carry = lowering.run(body, operands[:consts] + carry)
        return carry

    _, *carry = loop(
        builder,
        [scalar(I64(0)), *operands[consts:]],
        lambda state: builder.icmp_signed("<", state[0].only, I64(length // unroll)),
        lambda state: [scalar(builder.add(state[0].only, I64(1))), *steps(unroll, state[1:])],
    )
    return steps(length % unroll, carry)


@lowers("cond")
def _cond(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    index, *args = operands
    branches = eqn.params["branches"]
    return switch(
        lowering.builder, index.only, len(branches), lambda k: lowering.run(branches[k], args)
    )


def switch(builder: Builder, index: ir.Value, count: int, case: Callable[[int], Values]) -> Values:
    """Emits `case(k)` for each k below `count`, and runs the one at `index`, or else the last."""
    blocks = [builder.append_basic_block() for _ in range(count)]
    after = builder.append_basic_block()
    jump = builder.switch(index, blocks[-1])
    for number, block in enumerate(blocks[:-1]):
        jump.add_case(index.type(number), block)
    outcomes = []
    for number, block in enumerate(blocks):
        builder.position_at_end(block)
        outcomes.append((case(number), builder.block))
        builder.branch(after)
    builder.position_at_end(after)
    phis = _phis(builder, outcomes[0][0])
    for values, block in outcomes:
        _add_incoming(phis, values, block)
    return phis


def loop(
    builder: Builder,
    initial: Values,
    test: Callable[[Values], ir.Value],
    step: Callable[[Values], Values],
) -> Values:
    """Emits `while test(carry): carry = step(carry)`."""
    before = builder.block
    head, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    carry = _phis(builder, initial)
    _add_incoming(carry, initial, before)
    builder.cbranch(test(carry), body, after)
    builder.position_at_end(body)
    _add_incoming(carry, step(carry), builder.block)
    builder.branch(head)
    builder.position_at_end(after)
    return carry


def _phis(builder: Builder, likes: Sequence[Value]) -> Values:
    return [each_part(lambda part: builder.phi(part.type), like) for like in likes]


def _add_incoming(phis: Sequence[Value], values: Sequence[Value], block: ir.Block) -> None:
    for merged, value in zip(phis, values, strict=True):
        for phi, part in zip(merged.parts, value.parts, strict=True):
            phi.add_incoming(part, block)
