"""The instructions that kernels use, beside those on integers."""

import functools
from collections.abc import Sequence

from jdnn.pallas.llvm.ir.function import listed
from jdnn.pallas.llvm.ir.integers import PREDICATES, Integers, shaped_like
from jdnn.pallas.llvm.ir.values import I1, I8, I32, POINTER, VOID, Type, Value, vector


@functools.lru_cache(maxsize=1024)
def _mask(positions: tuple[int, ...]) -> str:
    kind = vector(I32, len(positions))
    return (kind.of(positions) if any(positions) else kind(0)).text


class Instructions(Integers):
    def arithmetic(self, name: str, *operands: Value) -> Value:
        """An instruction, perhaps with flags, whose operands have the type of its result."""
        kind = operands[0].type
        text = f"{name} {kind.text} {', '.join([x.name for x in operands])}"
        return self.pure(kind, name, operands, text)

    fadd = functools.partialmethod(arithmetic, "fadd")
    fsub = functools.partialmethod(arithmetic, "fsub")
    fmul = functools.partialmethod(arithmetic, "fmul")
    fdiv = functools.partialmethod(arithmetic, "fdiv")
    frem = functools.partialmethod(arithmetic, "frem")
    # Turns poison into some fixed number, so that a later clamp of it holds.
    freeze = functools.partialmethod(arithmetic, "freeze")

    def fcmp(self, predicate: str, a: Value, b: Value) -> Value:
        return self.pure(shaped_like(a, I1), "fcmp", (a, b), f"fcmp {predicate} {a.text}, {b.name}")

    def fcmp_ordered(self, symbol: str, a: Value, b: Value) -> Value:
        return self.fcmp(f"o{PREDICATES[symbol]}", a, b)

    def cast(self, name: str, x: Value, kind: Type) -> Value:
        return (
            x if kind is x.type else self.pure(kind, name, (x,), f"{name} {x.text} to {kind.text}")
        )

    bitcast = functools.partialmethod(cast, "bitcast")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        if condition.known is not None:
            return a if condition.known else b
        text = f"select {condition.text}, {a.text}, {b.text}"
        bounds = min(a.low, b.low), max(a.high, b.high)
        return self.pure(a.type, "select", (condition, a, b), text, *bounds)

    def extract_element(self, source: Value, lane: Value) -> Value:
        operands, text = (source, lane), f"extractelement {source.text}, {lane.text}"
        return self.pure(source.type.element, "extract", operands, text, source.low, source.high)

    def insert_element(self, into: Value, x: Value, lane: Value) -> Value:
        operands, bounds = (into, x, lane), (x.low, x.high)
        if into.type.count > 1:
            bounds = min(into.low, x.low), max(into.high, x.high)
        return self.pure(
            into.type, "insert", operands, f"insertelement {listed(operands)}", *bounds
        )

    def shuffle_vector(self, a: Value, b: Value, positions: tuple[int, ...]) -> Value:
        kind = vector(a.type.element, len(positions))
        if kind is a.type and positions == tuple(range(kind.count)):
            return a
        text = f"shufflevector {a.text}, {b.text}, {_mask(positions)}"
        return self.pure(kind, "shuffle", (a, b), text, min(a.low, b.low), max(a.high, b.high))

    def gep(
        self, base: Value, index: Value, element: Type = I8, *, inbounds: bool = False
    ) -> Value:
        """The address so many elements past `base`, or a vector of them."""
        if index.known == 0 and not index.type.is_vector:
            return base
        text = f"getelementptr {'inbounds' * inbounds} {element.text}, {base.text}, {index.text}"
        return self.pure(shaped_like(index, POINTER), "address", (base, index), text)

    def load(self, address: Value, kind: Type, align: int) -> Value:
        return self.effect(kind, f"load {kind.text}, {address.text}, align {align}")

    def store(self, x: Value, address: Value, align: int) -> None:
        self.effect(VOID, f"store {x.text}, {address.text}, align {align}")

    def call_named(self, name: str, result: Type, *args: Value) -> Value:
        """Calls a function by its exact name."""
        callee = self.declared(name, result, *[arg.type for arg in args])
        return self.effect(result, f"call {result.text} {callee}({listed(args)})")

    def intrinsic(self, name: str, result: Type, *args: Value, flags: str = "") -> Value:
        """Calls an overloaded `llvm.name`."""
        callee = self.overloaded(name, result, *[arg.type for arg in args])
        text = f"call {flags} {result.text} {callee}({listed(args)})"
        if any(arg.type.element is POINTER for arg in args):
            return self.effect(result, text)
        return self.pure(result, name, args, text)

    def assembly(self, code: str, constraints: str, args: Sequence[Value]) -> None:
        """Inline assembly that has an effect, and no result."""
        self.effect(VOID, f'call void asm sideeffect "{code}", "{constraints}"({listed(args)})')

    def opaque(self, word: Value) -> Value:
        """The same integer in a CPU's register, with all that LLVM knows of its bits forgotten."""
        text = f'call {word.type.text} asm "", "=r,0"({word.text}) nounwind readnone'
        return self.pure(word.type, "opaque", (word,), text)
