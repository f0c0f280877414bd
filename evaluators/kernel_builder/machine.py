"""A simulator of the VLIW machine. It takes any value as a program, and either runs it or raises `Fault`.

An instruction is decoded when it is first reached, into one function for each slot. Such a function only reads,
and returns the write that it wants, so that all slots of an instruction see the state from before it.
"""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

SLOT_LIMITS = {"alu": 12, "valu": 6, "load": 2, "store": 2, "flow": 1}
SCRATCH_SIZE = 1536
VLEN = 8
MAX_CYCLES = 1_000_000
MASK = 2**32 - 1

ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": lambda a, b: (a + b) & MASK,
    "-": lambda a, b: (a - b) & MASK,
    "*": lambda a, b: (a * b) & MASK,
    "//": operator.floordiv,
    "cdiv": lambda a, b: -(-a // b),
    "^": operator.xor,
    "&": operator.and_,
    "|": operator.or_,
    "<<": lambda a, b: (a << b) & MASK if b < 32 else 0,
    ">>": operator.rshift,
    "%": operator.mod,
    "<": lambda a, b: 1 if a < b else 0,
    "==": lambda a, b: 1 if a == b else 0,
}

Words = list[int]
Write = tuple[Words, Any, Any]
"""A list of words, an index or a slice of it, and what to put there."""
Slot = Callable[[], Write]


class Fault(Exception):
    """The program broke a rule of the machine."""


@dataclass(frozen=True)
class Result:
    memory: Words
    cycles: int
    slots_used: dict[str, int]


class Simulator:
    """Runs one program, on as many memories as you like."""

    def __init__(self, program: Any) -> None:
        if not isinstance(program, list | tuple):
            raise Fault(f"The program must be a list of instructions, but is {show(program)}.")
        self._program = program
        self._scratch: Words = []
        self._memory: Words = []
        self._next = [0]  # A list, so that a jump is a write like any other.
        self._decoded: list[list[Slot] | None] = [None] * len(program)
        self._landing = _landings(program)

    def run(self, memory: Sequence[int]) -> Result:
        self._scratch[:] = [0] * SCRATCH_SIZE
        self._memory[:] = memory
        trail: list[int] = []
        try:
            self._execute(trail)
        except (Fault, ZeroDivisionError) as fault:
            why = fault if isinstance(fault, Fault) else "division by zero"
            where = f"Instruction {trail[-1]}, in cycle {len(trail):,}"
            raise Fault(f"{where}: {why}. The instruction is {show(self._program[trail[-1]])}") from None
        return Result(list(self._memory), len(trail), self._slots_used(trail))

    def _execute(self, trail: list[int]) -> None:
        end, following, landing, decoded = len(self._program), self._next, self._landing, self._decoded
        at = landing[0]
        while at < end:
            trail.append(at)
            if len(trail) > MAX_CYCLES:
                raise Fault(f"the program has not halted after {MAX_CYCLES:,} cycles")
            slots = decoded[at]
            if slots is None:
                slots = decoded[at] = self._decode(at)
            following[0] = at + 1
            if len(slots) == 1:
                words, place, value = slots[0]()
                words[place] = value
            else:
                for words, place, value in [slot() for slot in slots]:
                    words[place] = value
            at = following[0]
            if at < 0:
                raise Fault(f"it jumps to {show(at)}, before the start of the program")
            if at < end:
                at = landing[at]

    def _slots_used(self, trail: list[int]) -> dict[str, int]:
        used = dict.fromkeys(SLOT_LIMITS, 0)
        for at, times in Counter(trail).items():
            for engine, slots in self._program[at].items():
                if engine != "debug":
                    used[engine] += times * len(slots)
        return used

    def _decode(self, at: int) -> list[Slot]:
        instruction = self._program[at]
        if not isinstance(instruction, dict):
            raise Fault("an instruction must be a dict from engine names to lists of slots")
        decoded = []
        for engine, slots in instruction.items():
            if engine == "debug":
                continue
            if engine not in SLOT_LIMITS:
                raise Fault(f"there is no engine {show(engine)}")
            if not isinstance(slots, list | tuple):
                raise Fault(f"{engine} needs a list of slots")
            if len(slots) > SLOT_LIMITS[engine]:
                raise Fault(f"it has {len(slots)} {engine} slots, and the limit is {SLOT_LIMITS[engine]}")
            decoded += [self._decode_slot(engine, slot, at) for slot in slots]
        return decoded

    def _decode_slot(self, engine: str, slot: Any, at: int) -> Slot:
        if not (isinstance(slot, list | tuple) and slot and isinstance(slot[0], str)):
            raise Fault(f"the {engine} slot {show(slot)} is no tuple of an operation and its operands")
        op, *operands = slot
        for operand in operands:
            if not isinstance(operand, int):
                raise Fault(f"the operand {show(operand)} of {show(op)} is no int")
        if engine == "flow":
            decoded = self._flow(op, operands) or self._jump(op, operands, at)
        else:
            decoded = getattr(self, f"_{engine}")(op, operands)
        if decoded is None:
            raise Fault(f"{engine} has no operation {show(op)} with {len(operands)} operands")
        return decoded

    def _alu(self, op: str, operands: Words) -> Slot | None:
        if op not in ARITHMETIC or len(operands) != 3:
            return None
        scratch, compute = self._scratch, ARITHMETIC[op]
        dest, a, b = map(_word, operands)
        return lambda: (scratch, dest, compute(scratch[a], scratch[b]))

    def _valu(self, op: str, operands: Words) -> Slot | None:
        scratch = self._scratch
        match op, len(operands):
            case "vbroadcast", 2:
                dest, source = _vector(operands[0]), _word(operands[1])
                return lambda: (scratch, dest, [scratch[source]] * VLEN)
            case "multiply_add", 4:
                dest, a, b, c = map(_vector, operands)
                return lambda: (scratch, dest, list(map(_multiply_add, scratch[a], scratch[b], scratch[c])))
            case _, 3 if op in ARITHMETIC:
                dest, a, b = map(_vector, operands)
                compute = ARITHMETIC[op]
                return lambda: (scratch, dest, list(map(compute, scratch[a], scratch[b])))
        return None

    def _load(self, op: str, operands: Words) -> Slot | None:
        scratch, memory = self._scratch, self._memory
        match op, operands:
            case "load", [dest, address]:
                dest, address = _word(dest), _word(address)
                return lambda: (scratch, dest, memory[_address(memory, scratch[address], 1)])
            case "load_offset", [dest, address, offset]:
                return self._load("load", [dest + offset, address + offset])
            case "vload", [dest, address]:
                lanes, address = _vector(dest), _word(address)
                return lambda: (scratch, lanes, memory[_span(memory, scratch[address])])
            case "const", [dest, literal]:
                write = (scratch, _word(dest), literal & MASK)
                return lambda: write
        return None

    def _store(self, op: str, operands: Words) -> Slot | None:
        scratch, memory = self._scratch, self._memory
        match op, operands:
            case "store", [address, source]:
                address, source = _word(address), _word(source)
                return lambda: (memory, _address(memory, scratch[address], 1), scratch[source])
            case "vstore", [address, source]:
                address, lanes = _word(address), _vector(source)
                return lambda: (memory, _span(memory, scratch[address]), scratch[lanes])
        return None

    def _flow(self, op: str, operands: Words) -> Slot | None:
        scratch = self._scratch
        match op, len(operands):
            case "select", 4:
                dest, condition, a, b = map(_word, operands)
                return lambda: (scratch, dest, scratch[a] if scratch[condition] else scratch[b])
            case "vselect", 4:
                lanes, *sources = map(_vector, operands)
                return lambda: (scratch, lanes, list(map(_select, *(scratch[each] for each in sources))))
            case "add_imm", 3:
                dest, a, literal = _word(operands[0]), _word(operands[1]), operands[2] & MASK
                return lambda: (scratch, dest, (scratch[a] + literal) & MASK)
            case "coreid", 1:
                return self._load("const", [operands[0], 0])
        return None

    def _jump(self, op: str, operands: Words, at: int) -> Slot | None:
        scratch, following = self._scratch, self._next
        match op, operands:
            case "jump", [target]:
                return lambda: (following, 0, target)
            case "cond_jump", [condition, target]:
                condition = _word(condition)
                return lambda: (following, 0, target if scratch[condition] else at + 1)
            case "cond_jump_rel", [condition, offset]:
                return self._jump("cond_jump", [condition, at + 1 + offset], at)
            case "jump_indirect", [address]:
                address = _word(address)
                return lambda: (following, 0, scratch[address])
            case "halt", []:
                return self._jump("jump", [len(self._program)], at)
            case "pause", []:
                return self._jump("jump", [at + 1], at)
            case "trace_write", [source]:
                _word(source)
                return self._jump("pause", [], at)
        return None


def _landings(program: Sequence[Any]) -> list[int]:
    """For each position, the first instruction from there on that costs a cycle.

    Stepping through the free ones would let a loop over them take hours within the limit on cycles.
    """
    landing = list(range(len(program) + 1))
    for at in reversed(range(len(program))):
        if isinstance(program[at], dict) and program[at].keys() <= {"debug"}:
            landing[at] = landing[at + 1]
    return landing


def _word(address: int) -> int:
    if not 0 <= address < SCRATCH_SIZE:
        raise Fault(f"scratch address {show(address)} is outside 0 to {SCRATCH_SIZE - 1}")
    return address


def _vector(address: int) -> slice:
    if not 0 <= address <= SCRATCH_SIZE - VLEN:
        raise Fault(f"the vector at scratch address {show(address)} does not fit in 0 to {SCRATCH_SIZE - 1}")
    return slice(address, address + VLEN)


def _address(memory: Words, address: int, width: int) -> int:
    if address + width > len(memory):
        raise Fault(f"memory address {max(address, len(memory))} is outside 0 to {len(memory) - 1}")
    return address


def _span(memory: Words, address: int) -> slice:
    return slice(_address(memory, address, VLEN), address + VLEN)


def _multiply_add(a: int, b: int, c: int) -> int:
    return (a * b + c) & MASK


def _select(condition: int, a: int, b: int) -> int:
    return a if condition else b


def show(value: Any, depth: int = 4) -> str:
    """A part of a program as one short line, however large or deep it is."""
    if isinstance(value, int):
        return str(value) if abs(value) < 10**20 else "<a huge int>"
    if isinstance(value, str | float | None):
        return ascii(value[:30] if isinstance(value, str) else value)
    if not (depth and isinstance(value, dict | list | tuple)):
        return f"<{type(value).__name__}>"
    if isinstance(value, dict):
        items = [f"{show(key, 0)}: {show(value[key], depth - 1)}" for key in list(value)[:14]]
    else:
        items = [show(each, depth - 1) for each in value[:14]]
    inside = ", ".join(items)
    inside = inside[:1000] + " ..." if len(inside) > 1000 or len(value) > 14 else inside
    return f"{{{inside}}}" if isinstance(value, dict) else f"[{inside}]"
