"""Loops and branches that carry `Value`s."""

import functools
from collections.abc import Callable, Iterable, Sequence

from jdnn.pallas.llvm import ir
from jdnn.pallas.llvm.builder import Builder, Value, scalar

Values = list[Value]


def parts_of(values: Iterable[Value]) -> list[ir.Value]:
    return [part for value in values for part in value.parts]


def regrouped(parts: Iterable[ir.Value], likes: Iterable[Value]) -> Values:
    """The inverse of `parts_of`."""
    rest = iter(parts)
    return [Value(tuple(next(rest) for _ in like.parts), like.lanes) for like in likes]


def switch(builder: Builder, index: ir.Value, count: int, case: Callable[[int], Values]) -> Values:
    """Emits `case(k)` for each k below `count`, and runs the one at `index`, or else the last."""
    likes: Values = []

    def flat_case(number: int) -> list[ir.Value]:
        likes[:] = case(number)
        return parts_of(likes)

    return regrouped(builder.branches(index, count, flat_case), likes)


def when(
    builder: Builder,
    condition: ir.Value,
    then: Callable[[], object],
    otherwise: Callable[[], object] = lambda: None,
) -> None:
    def case(holds: int) -> list[ir.Value]:
        (then if holds else otherwise)()
        return []

    builder.branches(condition, 2, case)


def loop(
    builder: Builder,
    initial: Values,
    test: Callable[[Values], ir.Value],
    step: Callable[[Values], Values],
) -> Values:
    """Emits `while test(carry): carry = step(carry)`."""

    def flat_step(parts: Sequence[ir.Value]) -> tuple[list[ir.Value], ir.Value]:
        carry = step(regrouped(parts, initial))
        return parts_of(carry), test(carry)

    return regrouped(builder.repeat(test(initial), parts_of(initial), flat_step), initial)


def count(
    builder: Builder,
    start: ir.Value,
    stop: ir.Value,
    initial: Values,
    step: Callable[[ir.Value, Values], Values],
) -> Values:
    """Emits `for k in range(start, stop): carry = step(k, carry)`, where k has those bounds."""
    if start.low + 1 >= stop.high:
        enters = builder.icmp_signed("<", start, stop)
        return switch(builder, enters, 2, lambda once: step(start, initial) if once else initial)

    def advance(state: Values) -> Values:
        counter = state[0].only
        counter.low, counter.high = start.low, stop.high - 1
        carry = step(counter, state[1:])
        return [scalar(builder.add(counter, counter.type(1))), *carry]

    def goes_on(state: Values) -> ir.Value:
        return builder.icmp_signed("<", state[0].only, stop)

    return loop(builder, [scalar(start), *initial], goes_on, advance)[1:]


def unrolled(
    builder: Builder,
    stop: ir.Value,
    unroll: int,
    initial: Values,
    step: Callable[[ir.Value, Values], Values],
) -> Values:
    """Like `count` from 0. If `stop` is a constant, each turn of the loop takes `unroll` steps."""
    kind = stop.type
    if stop.known is None or stop.known <= 0 or unroll <= 1:
        return count(builder, kind(0), stop, initial, step)
    turns, rest = divmod(stop.known, unroll)

    def steps(number: int, turn: ir.Value, carry: Values) -> Values:
        first = builder.mul(turn, kind(unroll))
        for k in range(number):
            carry = step(builder.add(first, kind(k)), carry)
        return carry

    carry = count(builder, kind(0), kind(turns), initial, functools.partial(steps, unroll))
    return steps(rest, kind(turns), carry)
