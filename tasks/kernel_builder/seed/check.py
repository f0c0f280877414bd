"""`python check.py` builds the kernel and measures it as the grader does."""

import sys

from entry import program
from machine import Fault
from workload import BATCH, HEIGHT, NODES, ROUNDS, describe, measure

if __name__ == "__main__":
    try:
        print(describe(measure(program(HEIGHT, NODES, BATCH, ROUNDS))))
    except Fault as fault:
        sys.exit(str(fault))
