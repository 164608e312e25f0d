"""Reads a module of PTX with one entry, and refuses any directive or operand that is not known."""

import dataclasses
import re
from typing import NamedTuple

SPECIAL_REGISTERS = "%ctaid.x", "%tid.x"
# What a `mov` that unpacks writes its unwanted parts to.
SINK = "_"

_MODULE = re.compile(
    r"\s*\.version \S+\s+\.target sm_\d+\s+\.address_size 64\s+"
    r"\.visible \.entry (?P<name>\w+)\((?P<parameters>[^)]*)\)\s*\{(?P<body>.*)\}\s*",
    re.DOTALL,
)
_INSTRUCTION = re.compile(r"(?:@(?P<negated>!?)(?P<guard>\S+) )?(?P<opcode>\S+) ?(?P<operands>.*)")


class Address(NamedTuple):
    base: str
    offset: int


@dataclasses.dataclass
class Instruction:
    """An operand is a name, a number's bits, an `Address`, or a list of operands for a vector.

    With a `guard`, only those threads run it in which that predicate differs from `negated`.
    """

    text: str
    opcode: str
    operands: list
    guard: str | None
    negated: bool


@dataclasses.dataclass
class Kernel:
    """`labels` gives places in `code`, and `tables` the labels that `brx` picks from."""

    name: str
    parameters: list[str]
    code: list[Instruction]
    labels: dict[str, int]
    tables: dict[str, list[str]]


def unknown(what):
    return NotImplementedError(f"the PTX simulator does not know `{what}`")


def parse(ptx):
    ptx = re.sub(r"//.*", "", ptx)
    if not (module := _MODULE.fullmatch(ptx)):
        raise unknown(" ".join(ptx.partition("{")[0].split()))
    parameters = [each.split()[-1] for each in module["parameters"].split(",")]
    kernel = Kernel(module["name"], parameters, [], {}, {})
    names = {*parameters, *SPECIAL_REGISTERS, SINK, *re.findall(r"(\S+):", module["body"])}
    for statement in module["body"].split(";"):
        # Braces before a statement only limit the scope of a temporary register.
        *labels, text = (" ".join(part.lstrip("{} \t\n").split()) for part in statement.split(":"))
        if text.startswith(".branchtargets"):
            kernel.tables[labels.pop()] = re.findall(r"\$\w+", text)
        kernel.labels |= dict.fromkeys(labels, len(kernel.code))
        if text.startswith(".reg "):
            names.update(_declared(text))
        elif text and not text.startswith((".branchtargets", ".pragma")):
            kernel.code.append(_instruction(text, names))
    kernel.code.append(_instruction("ret", names))  # The end of the body is one.
    return kernel


def _declared(text):
    """`%r<3>` declares %r0, %r1 and %r2."""
    for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", text.split(maxsplit=2)[2]):
        yield from [f"{name}{k}" for k in range(int(count))] if count else [name]


def _instruction(text, names):
    def operands(listed):
        return [operand(each) for each in re.findall(r"\{.*?\}|[^,\s]+", listed)]

    def operand(word):
        if word in names:
            return word
        if word.startswith("{"):
            return operands(word[1:-1])
        if address := re.fullmatch(r"\[([%\w]+)(?:\+(-?\d+))?\]", word):
            return Address(operand(address[1]), int(address[2] or 0))
        if bits := re.fullmatch(r"0[fdx]([0-9A-Fa-f]+)U?", word):
            return int(bits[1], 16)
        if re.fullmatch(r"0|-?[1-9]\d*", word):
            return int(word) % 2**64
        raise unknown(text)

    parts = _INSTRUCTION.fullmatch(text)
    guard, negated = parts["guard"] and operand(parts["guard"]), bool(parts["negated"])
    return Instruction(text, parts["opcode"], operands(parts["operands"]), guard, negated)
