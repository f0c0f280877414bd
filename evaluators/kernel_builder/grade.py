"""Grades a kernel by its cycles. Only the program leaves the candidate's sandbox, and the inputs never enter it."""

from machine import Fault
from workload import BATCH, HEIGHT, NODES, ROUNDS, describe, fullness, measure

from coral_mcp.grader import Invalid, Score, Submission


def grade(submission: Submission) -> Score:
    program = submission.call("entry:program", HEIGHT, NODES, BATCH, ROUNDS)
    try:
        result = measure(program)
    except Fault as fault:
        raise Invalid(str(fault)) from None
    metrics = {f"{engine}_full": round(share, 4) for engine, share in fullness(result).items()}
    return Score(result.cycles, feedback=describe(result), metrics=metrics)
