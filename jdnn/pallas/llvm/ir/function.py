"""The text of a function: where each instruction goes, and the loops and branches around them.

A pure instruction is written once, outside every loop that its operands do not change in.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Sequence

from jdnn.pallas.llvm.ir.values import VOID, Type, Value

Values = Sequence[Value]


class Module(dict[str, str]):
    """The text of each definition and declaration, by its global name."""

    def __str__(self) -> str:
        return "\n".join(self.values())


@dataclasses.dataclass
class _Scope:
    """A function's body, a loop's, or a branch. Its lines join the outer scope's when it ends."""

    # The label of the block that is being written.
    block: str
    # For operands of each depth, the depth of the scope in which an instruction on them goes.
    homes: list[int]
    lines: list[str]
    instructions: list[str] = dataclasses.field(default_factory=list)


def listed(values: Iterable[Value]) -> str:
    return ", ".join([value.text for value in values])


@functools.cache
def _suffix(types: tuple[Type, ...]) -> str:
    return re.sub(r"\W", "", "_".join(kind.text for kind in types))


class Function:
    """A function that is being written."""

    def __init__(self, module: Module):
        self.module, self._numbers = module, itertools.count()
        self._parameters: list[str] = []
        self._scopes = [_Scope("entry", [0], ["entry:"])]
        # By their text, the pure instructions of the scopes that are open.
        self._computed: dict[str, Value] = {}

    def parameter(self, kind: Type, attributes: str = "") -> Value:
        value = self._new(kind, 0)
        self._parameters.append(f"{kind.text} {attributes} {value.name}")
        return value

    def define(
        self, name: str, result: Value | None = None, how: str = "", after: str = ""
    ) -> None:
        """Ends the function, and enters it in the module. `how` is its linkage or convention."""
        (body,) = self._scopes
        kind, returned = (result.type.text, result.text) if result else ("void", "void")
        head = f'define {how} {kind} @"{name}"({", ".join(self._parameters)}) nounwind {after} {{'
        self.module[name] = "\n".join([head, *body.lines, f"ret {returned}", "}"])

    def declared(self, name: str, result: Type, *parameters: Type) -> str:
        """The operand that names a function, which is declared unless the module has it."""
        if name not in self.module:
            listing = ", ".join(kind.text for kind in parameters)
            self.module[name] = f'declare {result.text} @"{name}"({listing})'
        return f'@"{name}"'

    def overloaded(self, name: str, *types: Type) -> str:
        """Likewise for `llvm.name`. LLVM's parser corrects the suffix that names the types."""
        return self.declared(f"llvm.{name}.of_{_suffix(types)}", *types)

    def pure(
        self,
        kind: Type,
        operation: str,
        operands: Values,
        text: str,
        low: int | None = None,
        high: int | None = None,
    ) -> Value:
        """An instruction that has no effect, cannot fail, and depends on its operands alone."""
        if low == high and low is not None and kind.width:
            return kind(low)
        if value := self._computed.get(text):
            return value
        depth = self._scopes[-1].homes[max([operand.depth for operand in operands])]
        value = self._computed[text] = self._new(kind, depth, low, high)
        value.operation, value.operands = operation, operands
        home = self._scopes[depth]
        home.lines.append(f"{value.name} = {text}")
        home.instructions.append(text)
        return value

    def effect(self, kind: Type, text: str) -> Value:
        """An instruction that runs right here."""
        value = self._new(kind, len(self._scopes) - 1)
        self._scopes[-1].lines.append(text if kind is VOID else f"{value.name} = {text}")
        return value

    def branches(self, index: Value, count: int, case: Callable[[int], Values]) -> Values:
        """Writes `case(k)` for each k below `count`, and runs that at `index` or else the last."""
        if index.known is not None:
            return case(index.known if 0 <= index.known < count else count - 1)
        *labels, after = (self._label() for _ in range(count + 1))
        table = " ".join(f"{index.type(k).text}, label %{labels[k]}" for k in range(count - 1))
        lines, outcomes = [f"switch {index.text}, label %{labels[-1]} [{table}]"], []
        for number, label in enumerate(labels):
            self._open(label, is_loop=False)
            results, branch = case(number), self._close()
            lines += [f"{label}:", *branch.lines, f"br label %{after}"]
            outcomes.append((results, branch.block))
        return self._merge(lines, after, outcomes)

    def repeat(
        self, enters: Value, initial: Values, step: Callable[[Values], tuple[Values, Value]]
    ) -> Values:
        """Writes a loop. `step` gives the next carry, and whether the loop runs again."""
        if enters.known == 0:
            return initial
        before, head, after = self._scopes[-1].block, self._label(), self._label()
        self._open(head, is_loop=True)
        carry = [self._new(value.type, len(self._scopes) - 1) for value in initial]
        (results, again), body = step(carry), self._close()
        outcomes = [(initial, before), (results, body.block)]
        skip = f"br {enters.text}, label %{head}, label %{after}"
        lines = [f"br label %{head}" if enters.known else skip, f"{head}:"]
        lines += [*_phis(carry, outcomes), *body.lines]
        lines.append(f"br {again.text}, label %{head}, label %{after}")
        return self._merge(lines, after, outcomes[1:] if enters.known else outcomes)

    def _new(
        self, kind: Type, depth: int, low: int | None = None, high: int | None = None
    ) -> Value:
        return Value(kind, f"%v{next(self._numbers)}", depth, low, high)

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _open(self, label: str, *, is_loop: bool) -> None:
        """Only a loop is worth leaving: what a branch computes stays inside it."""
        outer, depth = self._scopes[-1].homes, len(self._scopes)
        homes = outer if is_loop else [depth if home == depth - 1 else home for home in outer]
        self._scopes.append(_Scope(label, [*homes, depth], []))

    def _close(self) -> _Scope:
        scope = self._scopes.pop()
        for text in scope.instructions:
            del self._computed[text]
        return scope

    def _merge(self, lines: list[str], label: str, outcomes: list[tuple[Values, str]]) -> Values:
        """Appends a loop or branches, and starts the block in which their paths meet."""
        scope, depth = self._scopes[-1], len(self._scopes) - 1
        merged = [
            self._new(same[0].type, depth, min(v.low for v in same), max(v.high for v in same))
            for same in zip(*(values for values, _ in outcomes), strict=True)
        ]
        scope.lines += [*lines, f"{label}:", *_phis(merged, outcomes)]
        scope.block = label
        return merged


def _phis(merged: Values, outcomes: list[tuple[Values, str]]) -> Iterable[str]:
    for k, value in enumerate(merged):
        sources = ", ".join(f"[{values[k].name}, %{block}]" for values, block in outcomes)
        yield f"{value.name} = phi {value.type.text} {sources}"
