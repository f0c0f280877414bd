"""A plain kernel: one item at a time, and one slot in each instruction."""

from machine import SCRATCH_SIZE
from workload import HASH_STAGES, HEADER


class KernelBuilder:
    def __init__(self):
        self.instrs = []
        self.words_used = 0
        self.constants = {}

    def emit(self, engine, *slot):
        self.instrs.append({engine: [slot]})

    def allocate(self, words=1):
        address = self.words_used
        self.words_used += words
        if self.words_used > SCRATCH_SIZE:
            raise MemoryError("The scratch space is full.")
        return address

    def constant(self, value):
        """The scratch address of a constant, which is loaded at its first use."""
        if value not in self.constants:
            self.constants[value] = self.allocate()
            self.emit("load", "const", self.constants[value], value)
        return self.constants[value]

    def build_kernel(self, forest_height, n_nodes, batch_size, rounds):
        indices_start = HEADER + n_nodes
        values_start = indices_start + batch_size
        index, value, index_at, value_at, spare = (self.allocate() for _ in range(5))
        for _ in range(rounds):
            for item in range(batch_size):
                self.emit("load", "const", index_at, indices_start + item)
                self.emit("load", "const", value_at, values_start + item)
                self.emit("load", "load", index, index_at)
                self.emit("load", "load", value, value_at)
                self.mix(value, index, spare)
                self.descend(index, value, spare, n_nodes)
                self.emit("store", "store", index_at, index)
                self.emit("store", "store", value_at, value)

    def mix(self, value, index, spare):
        """value = hash(value ^ tree[index])"""
        self.emit("alu", "+", spare, index, self.constant(HEADER))
        self.emit("load", "load", spare, spare)
        self.emit("alu", "^", value, value, spare)
        for first, constant, join, second, shift in HASH_STAGES:
            self.emit("alu", second, spare, value, self.constant(shift))
            self.emit("alu", first, value, value, self.constant(constant))
            self.emit("alu", join, value, value, spare)

    def descend(self, index, value, spare, n_nodes):
        """index = 2 * index + (2 if value is odd else 1), or 0 if that is past the tree"""
        self.emit("alu", "%", spare, value, self.constant(2))
        self.emit("flow", "select", spare, spare, self.constant(2), self.constant(1))
        self.emit("alu", "*", index, index, self.constant(2))
        self.emit("alu", "+", index, index, spare)
        self.emit("alu", "<", spare, index, self.constant(n_nodes))
        self.emit("flow", "select", index, spare, index, self.constant(0))
