"""Every graded attempt, placed by attempts used, running time and cost."""

from itertools import accumulate
from typing import Any

from coral_mcp.analysis.axes import Clock, Meter
from coral_mcp.store.store import Store


def timeline(store: Store) -> dict[str, list[Any]]:
    """Parallel lists, in the order of grading and without trials."""
    steps = store.history.steps(store.tasks.first().name)
    clock, meter = Clock(store.history.periods()), Meter(store.history.charges())
    best: float | None = None
    return {
        "number": [step.number for step in steps],
        "agent": [step.agent for step in steps],
        "parent": [step.parent for step in steps],
        "status": [step.status for step in steps],
        "score": [step.score for step in steps],
        "record": [bool(step.record) for step in steps],
        "best": [best := step.score if step.record else best for step in steps],
        "count": list(accumulate(int(step.counted) for step in steps)),
        "seconds": [round(clock(step.graded), 3) for step in steps],
        "cost": [meter(step.graded) for step in steps],
    }
