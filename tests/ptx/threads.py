"""Runs a launch. All the threads that are at one instruction take it together, as NumPy arrays."""

import collections
import functools
import re

import numpy as np

from tests.ptx.arithmetic import OPERATIONS, TYPES, width
from tests.ptx.memory import Fault, Memory, forbid
from tests.ptx.parse import SPECIAL_REGISTERS, parse, unknown

WARP = 32
# What a register holds before it is written: NaN as any float, and no address.
_GARBAGE = 0xFFF5_FFF5_FFF5_FFF5


def simulate(launch, operands, result_sizes):
    """The bytes of each result, from those of each operand."""
    kernel, steps = _decoded(launch.ptx)
    memory = Memory(operands, result_sizes, launch.aliases)
    try:
        if (kernel.name, len(kernel.parameters)) != (launch.name, len(memory.pointers)):
            raise Fault(f"the module has no such entry with {len(memory.pointers)} parameters")
        with np.errstate(all="ignore"):
            Threads(kernel, memory, launch.blocks, launch.block_threads).run(steps)
        return memory.results()
    except Fault as fault:
        raise Fault(f"in {launch.name}, {fault}") from None


class Threads:
    """Each register has 64 bits for every thread of the grid.

    The method for an instruction takes the numbers of the threads that run it, then its operands,
    and by name what `_OPCODES` finds in its opcode.
    """

    def __init__(self, kernel, memory, blocks, block_threads):
        assert block_threads % WARP == 0
        everyone = np.arange(blocks * block_threads)
        self.kernel, self.memory = kernel, memory
        self.pointers = dict(zip(kernel.parameters, memory.pointers, strict=True))
        self.registers = collections.defaultdict(lambda: np.full(everyone.size, _GARBAGE, "u8"))
        self.registers.update(zip(SPECIAL_REGISTERS, divmod(everyone, block_threads), strict=True))
        self.is_alive = np.ones(everyone.size, bool)
        # By place in the code, the groups of threads that go on from there.
        self.waiting = collections.defaultdict(list, {0: [everyone]})

    def run(self, steps):
        """Sweeps over the code again and again, so threads that have parted soon meet.

        Those at a shuffle wait until no other can move.
        """
        code, place = self.kernel.code, -1
        shuffles = {k for k, instruction in enumerate(code) if instruction.opcode == _SHUFFLE}
        meeting_places = shuffles | set(self.kernel.labels.values())
        while self.waiting:
            ready = self.waiting.keys() - shuffles or self.waiting.keys()
            place = min((k for k in ready if k > place), default=min(ready))
            active = self._step(code[place], steps[place], np.concatenate(self.waiting.pop(place)))
            while active.size and place + 1 not in meeting_places:
                place += 1
                active = self._step(code[place], steps[place], active)
            if active.size:
                self.waiting[place + 1].append(active)

    def _step(self, instruction, step, active):
        """Returns the threads that go on to the next instruction."""
        chosen, others = active, active[:0]
        if instruction.guard:
            is_chosen = self.read(active, instruction.guard, "pred") != instruction.negated
            chosen, others = active[is_chosen], active[~is_chosen]
        try:
            if chosen.size:
                step(self, chosen, *instruction.operands)
        except Fault as fault:
            raise Fault(f"{fault}, at `{instruction.text}`") from None
        return others if step.func in _JUMPS else active

    def read(self, threads, operand, kind):
        """The low bits of a register or a number, as that type."""
        is_number, dtype = isinstance(operand, int), TYPES[kind]
        bits = (
            np.full(threads.size, operand, "u8") if is_number else self.registers[operand][threads]
        )
        return bits != 0 if kind == "pred" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def write(self, threads, register, numbers):
        """A signed integer is extended by its sign, which a wider register keeps."""
        is_signed = numbers.dtype.kind == "i"
        self.registers[register][threads] = numbers.view(f"{'ui'[is_signed]}{numbers.itemsize}")

    def _rows(self, threads, operand, kind):
        return np.stack([self.read(threads, each, kind) for each in _listed(operand)], -1)

    def _write_rows(self, threads, operand, rows):
        for register, column in zip(_listed(operand), rows.T, strict=True):
            self.write(threads, register, column)

    def _addresses(self, threads, address):
        return self.read(threads, address.base, "s64") + address.offset

    def compute(self, threads, result, *operands, operation):
        pairs = zip(operands, operation.operands, strict=True)
        numbers = operation.function(*(self.read(threads, *pair) for pair in pairs))
        self.write(threads, result, numbers.astype(TYPES[operation.result]))

    def move(self, threads, result, source, *, kind):
        """Either side may be a vector of narrower registers, with the low bits first."""
        if kind == "pred":
            return self.write(threads, result, self.read(threads, source, kind))
        taken, given = (f"b{width(TYPES[kind]) // len(_listed(x))}" for x in (source, result))
        self._write_rows(threads, result, self._rows(threads, source, taken).view(TYPES[given]))

    def load_parameter(self, threads, result, address):
        self.registers[result][threads] = self.pointers[address.base] + address.offset

    def load(self, threads, result, address, *, kind, cache):
        addresses, count = self._addresses(threads, address), len(_listed(result))
        rows = self.memory.load(threads, addresses, TYPES[kind], count, coherent=not cache)
        self._write_rows(threads, result, rows)

    def store(self, threads, address, source, *, kind):
        rows = self._rows(threads, source, kind)
        self.memory.store(threads, self._addresses(threads, address), rows)

    def add_atomically(self, threads, address, source, *, kind):
        rows = self._rows(threads, source, kind)
        self.memory.add(threads, self._addresses(threads, address), rows)

    def shuffle(self, threads, result, source, distance, last_lane, members):
        """A butterfly over whole warps. A thread that has exited is not waited for."""
        if (last_lane, members) != (WARP - 1, 2**64 - 1):
            raise unknown(f"{_SHUFFLE} on a part of a warp")
        is_elsewhere = self.is_alive.copy()
        is_elsewhere[threads] = False
        is_split = is_elsewhere.reshape(-1, WARP).any(1)[threads // WARP]
        forbid(is_split, threads, "shuffles without the rest of its warp")
        partners = threads ^ self.read(threads, distance, "u32") % WARP
        forbid(~self.is_alive[partners], threads, "shuffles with a thread that has exited")
        self.write(threads, result, self.read(partners, source, "b32"))

    def branch(self, threads, label):
        self.waiting[self.kernel.labels[label]].append(threads)

    def branch_by_index(self, threads, index, table):
        indices, labels = self.read(threads, index, "u32"), self.kernel.tables[table]
        forbid(indices >= len(labels), threads, "branches past the end of a table")
        for k in np.unique(indices):
            self.branch(threads[indices == k], labels[k])

    def exit(self, threads):
        self.is_alive[threads] = False


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


_SHUFFLE = "shfl.sync.bfly.b32"
_KIND, _VECTOR = f"(?P<kind>{'|'.join(TYPES)})", r"(?:\.v[24])?"
_JUMPS = Threads.branch, Threads.branch_by_index, Threads.exit
_OPCODES = {
    rf"mov\.{_KIND}": Threads.move,
    r"ld\.param\.[bu]64": Threads.load_parameter,
    rf"ld\.global(?P<cache>\.nc)?{_VECTOR}\.{_KIND}": Threads.load,
    rf"st\.global{_VECTOR}\.{_KIND}": Threads.store,
    rf"red\.relaxed\.gpu\.global\.add{_VECTOR}\.(?P<kind>[suf]32|[uf]64)": Threads.add_atomically,
    re.escape(_SHUFFLE): Threads.shuffle,
    r"bra(?:\.uni)?": Threads.branch,
    r"brx\.idx": Threads.branch_by_index,
    r"ret": Threads.exit,
}


def _step_for(instruction):
    if operation := OPERATIONS.get(instruction.opcode):
        return functools.partial(Threads.compute, operation=operation)
    for pattern, method in _OPCODES.items():
        if found := re.fullmatch(pattern, instruction.opcode):
            return functools.partial(method, **found.groupdict())
    raise unknown(instruction.text)


@functools.lru_cache(32)
def _decoded(ptx):
    """An instruction that is not known is refused even if no thread would reach it."""
    kernel = parse(ptx)
    return kernel, [_step_for(instruction) for instruction in kernel.code]
