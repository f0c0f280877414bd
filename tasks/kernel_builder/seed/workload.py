"""The work that a kernel must do, and the measurement of a program that claims to do it."""

import random
from collections.abc import Sequence
from typing import Any

from machine import ARITHMETIC, SLOT_LIMITS, Fault, Result, Simulator

HEIGHT = 10
NODES = 2 ** (HEIGHT + 1) - 1
BATCH = 256
ROUNDS = 16
INPUTS = 8
HEADER = 7

# A stage (first, constant, join, second, shift) turns a into (a first constant) join (a second shift).
HASH_STAGES = [
    ("+", 0x7ED55D16, "+", "<<", 12),
    ("^", 0xC761C23C, "^", ">>", 19),
    ("+", 0x165667B1, "+", "<<", 5),
    ("+", 0xD3A2646C, "^", "<<", 9),
    ("+", 0xFD7046C5, "+", "<<", 3),
    ("^", 0xB55A4F09, "^", ">>", 16),
]


def hashed(a: int) -> int:
    for first, constant, join, second, shift in HASH_STAGES:
        a = ARITHMETIC[join](ARITHMETIC[first](a, constant), ARITHMETIC[second](a, shift))
    return a


def walk(tree: Sequence[int], index: int, value: int, rounds: int) -> tuple[int, int]:
    """One item's index and value after that many rounds."""
    for _ in range(rounds):
        value = hashed(value ^ tree[index])
        index = 2 * index + 1 + value % 2
        if index >= len(tree):
            index = 0
    return index, value


def random_values(count: int) -> list[int]:
    source = random.Random()
    return [source.getrandbits(30) for _ in range(count)]


def memory_image(tree: list[int], indices: list[int], values: list[int], rounds: int) -> list[int]:
    sizes = [rounds, len(tree), len(values), len(tree).bit_length() - 1]
    addresses = [HEADER, HEADER + len(tree), HEADER + len(tree) + len(indices)]
    return sizes + addresses + tree + indices + values


def measure(program: Any, inputs: int = INPUTS) -> Result:
    """The slowest run on fresh random inputs. Raises `Fault` unless every run leaves the right values."""
    simulator = Simulator(program)
    return max((_checked_run(simulator) for _ in range(inputs)), key=lambda result: result.cycles)


def _checked_run(simulator: Simulator) -> Result:
    tree, values = random_values(NODES), random_values(BATCH)
    result = simulator.run(memory_image(tree, [0] * BATCH, values, ROUNDS))
    start = len(result.memory) - BATCH
    expected = [walk(tree, 0, value, ROUNDS)[1] for value in values]
    if wrong := [item for item in range(BATCH) if result.memory[start + item] != expected[item]]:
        item = wrong[0]
        raise Fault(
            f"The program halted after {result.cycles:,} cycles with {len(wrong)} of {BATCH} values wrong. The first "
            f"is item {item}: memory[{start + item}] is {result.memory[start + item]}, and should be {expected[item]}."
        )
    return result


def fullness(result: Result) -> dict[str, float]:
    """The share of each engine's slots that the run used."""
    return {engine: used / (SLOT_LIMITS[engine] * result.cycles) for engine, used in result.slots_used.items()}


def describe(result: Result) -> str:
    lines = [f"{result.cycles:,} cycles, with all values right."]
    for engine, share in fullness(result).items():
        used = result.slots_used[engine]
        floor = -(-used // SLOT_LIMITS[engine])
        lines.append(f"{engine}: {share:.1%} full; its {used:,} slots need at least {floor:,} cycles")
    return "\n".join(lines)
