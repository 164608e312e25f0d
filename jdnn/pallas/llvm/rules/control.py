"""Rules for calls, loops, branches and the grid."""

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from jdnn.pallas.llvm import flow, ir
from jdnn.pallas.llvm.builder import Argument, Builder, Value, scalar, unsupported
from jdnn.pallas.llvm.flow import Values
from jdnn.pallas.llvm.ir import I32, I64, VOID
from jdnn.pallas.llvm.lowering import Lowering, aval_of, lowers


@lowers("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")
def _call(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    return lowering.run(eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"], operands)


def outlined(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    """`intrinsics.outline`. The function takes the scratch, the grid point and the operands."""
    given, module = [lowering.scratch, *lowering.program_ids, *operands], lowering.builder.module
    builder, parts, axes = (
        Builder(module, lowering.target),
        flow.parts_of(given),
        len(lowering.grid),
    )

    def received(part: ir.Value) -> ir.Value:
        if part.is_constant:
            return part
        parameter = builder.parameter(part.type)
        parameter.low, parameter.high = part.low, part.high
        return parameter

    scratch, *rest = flow.regrouped(map(received, parts), given)
    rest = [
        Argument(v.parts) if isinstance(g, Argument) else v
        for v, g in zip(rest, given[1:], strict=True)
    ]
    inner = Lowering(builder, scratch, lowering.grid, rest[:axes])
    inner.scratch_bytes, inner.enclosing = lowering.scratch_bytes, lowering.enclosing
    inner.run(eqn.params["jaxpr"], rest[axes:])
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
    return [scalar(I32(lowering.grid[eqn.params["axis"]]))]


def _increment(body: ClosedJaxpr, position: int) -> int | None:
    """What a loop's body adds to a signed scalar, at a negative position in its carry."""
    before, after = body.jaxpr.invars[position], body.jaxpr.outvars[position]
    if aval_of(before).shape or aval_of(before).dtype.kind != "i":
        return None
    if after is before:
        return 0
    for eqn in body.jaxpr.eqns:
        if eqn.primitive.name == "add" and eqn.outvars[0] is after:
            old, term = eqn.invars
            return int(term.val) if old is before and isinstance(term, Literal) else None
    return None


@lowers("while")
def _while(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    """The loop that `fori_loop` makes is told by its counter, whose bounds then spare clamps."""
    builder, test, body = lowering.builder, eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    first, count = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    test_consts, consts = operands[:first], operands[first : first + count]
    initial = operands[first + count :]
    stop = _limit(test, body, test_consts + initial, len(initial))
    if stop is None:
        return flow.loop(
            builder,
            initial,
            lambda carry: lowering.run(test, test_consts + carry)[0].only,
            lambda carry: lowering.run(body, consts + carry),
        )
    start = initial[0].only

    def step(counter: ir.Value, rest: Values) -> Values:
        return lowering.run(body, [*consts, scalar(counter), *rest])[1:]

    rest = flow.count(builder, start, stop, initial[1:], step)
    return [scalar(builder.extremum("smax", start, stop)), *rest]


def _limit(test: ClosedJaxpr, body: ClosedJaxpr, args: Values, carried: int) -> ir.Value | None:
    """The fixed number up to which a loop counts its first carry by ones, if that is its test."""
    eqns, inputs = test.jaxpr.eqns, test.jaxpr.invars
    if [eqn.primitive.name for eqn in eqns] != ["lt"] or test.jaxpr.outvars != eqns[0].outvars:
        return None
    counter, limit = eqns[0].invars
    if counter is not inputs[-carried] or _increment(body, -carried) != 1:
        return None
    if not isinstance(limit, Var) or limit not in inputs:
        return None
    position = inputs.index(limit) - len(inputs)
    return args[position].only if position < -carried or _increment(body, position) == 0 else None


@lowers("scan")
def _scan(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    """A loop with a static trip count, unrolled as the kernel asks.

    A carry that grows by a constant is computed from the loop's counter, which bounds it.
    """
    builder, body, length = lowering.builder, eqn.params["jaxpr"], eqn.params["length"]
    outer, inner = [*eqn.invars, *eqn.outvars], [*body.in_avals, *body.out_avals]
    if any(aval_of(var).shape != aval.shape for var, aval in zip(outer, inner, strict=True)):
        raise unsupported("the primitive 'scan' over arrays")
    fixed, unroll = len(operands) - len(eqn.outvars), max(1, min(eqn.params["unroll"], length))
    consts, initial = operands[:fixed], operands[fixed:]
    increments = [_increment(body, position) for position in range(-len(initial), 0)]

    def carried(state: Values) -> Values:
        return [value for value, by in zip(state, increments, strict=True) if by is None]

    def state_after(turns: ir.Value, carry: Values) -> Values:
        def grown(start: ir.Value, by: int) -> Value:
            growth = builder.mul(builder.sext(turns, start.type), start.type(by * unroll))
            return scalar(builder.add(start, growth))

        rest, pairs = iter(carry), zip(initial, increments, strict=True)
        return [next(rest) if by is None else grown(start.only, by) for start, by in pairs]

    def steps(count: int, state: Values) -> Values:
        for _ in range(count):
            state = lowering.run(body, consts + state)
        return state

    def turn(counter: ir.Value, carry: Values) -> Values:
        return carried(steps(unroll, state_after(counter, carry)))

    turns = (I32 if length <= I32.high else I64)(length // unroll)
    carry = flow.count(builder, turns.type(0), turns, carried(initial), turn)
    return steps(length % unroll, state_after(turns, carry))


@lowers("cond")
def _cond(lowering: Lowering, eqn: JaxprEqn, operands: Values) -> Values:
    index, *args = operands
    branches = eqn.params["branches"]
    return flow.switch(
        lowering.builder, index.only, len(branches), lambda k: lowering.run(branches[k], args)
    )
