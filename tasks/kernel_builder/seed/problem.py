"""The names that solutions to the original take-home import, on top of this task's simulator.

A new kernel needs none of this. There is no tracing, and `Machine.run` does not stop at a pause.
"""

from dataclasses import dataclass

import machine
import workload

Engine = str
Instruction = dict[Engine, list[tuple]]
SLOT_LIMITS = machine.SLOT_LIMITS | {"debug": 64}
SCRATCH_SIZE = machine.SCRATCH_SIZE
VLEN = machine.VLEN
N_CORES = 1
HASH_STAGES = workload.HASH_STAGES
cdiv = machine.ARITHMETIC["cdiv"]
myhash = workload.hashed


@dataclass
class DebugInfo:
    scratch_map: dict


@dataclass
class Tree:
    height: int
    values: list

    @classmethod
    def generate(cls, height):
        return cls(height, workload.random_values(2 ** (height + 1) - 1))


@dataclass
class Input:
    indices: list
    values: list
    rounds: int

    @classmethod
    def generate(cls, forest, batch_size, rounds):
        return cls([0] * batch_size, workload.random_values(batch_size), rounds)


class Machine:
    def __init__(self, memory, program, debug_info=None, **ignored):
        self.mem = list(memory)
        self.program = program
        self.cycle = 0

    def run(self):
        result = machine.Simulator(self.program).run(self.mem)
        self.mem, self.cycle = result.memory, result.cycles


def build_mem_image(tree, batch):
    return workload.memory_image(tree.values, batch.indices, batch.values, batch.rounds)


def reference_kernel(tree, batch):
    """Does the work on `batch`, in place."""
    for item, start in enumerate(zip(batch.indices, batch.values, strict=True)):
        batch.indices[item], batch.values[item] = workload.walk(tree.values, *start, batch.rounds)


def reference_kernel2(memory, trace=None):
    """Does the work on a memory image, in place, and yields it once it is done."""
    rounds, nodes, size, _, tree_at, indices_at, values_at = memory[: workload.HEADER]
    tree = memory[tree_at : tree_at + nodes]
    for item in range(size):
        index, value = indices_at + item, values_at + item
        memory[index], memory[value] = workload.walk(tree, memory[index], memory[value], rounds)
    yield memory
