"""Stores the quantity and unit that a `command` task's seed printed, so that every later grading uses them."""

from dataclasses import replace
from typing import Any

from coral_mcp.grading.outcome import Outcome
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import StoredTask
from coral_mcp.task.spec import TaskSpec


def applies(spec: TaskSpec) -> bool:
    return spec.grader.use == "command"


def save_measure(store: Store, task: StoredTask, outcome: Outcome) -> Outcome:
    """Store the measure that a search grading reported, and return the outcome without it.

    That changes the task, so its harness must be built again. If the seed has no score the measure is empty, and
    the first attempt with a score fills it in.
    """
    if not applies(task.spec) or outcome.failure == "grader_error":
        return outcome
    private, known = dict(outcome.private), task.spec.grader.options.get("measure")
    measure = private.pop("measure", known or {})
    if measure != known:
        store.tasks.set_grader(task, with_measure(task.spec, measure).grader)
        if not known and measure.get("direction") not in (None, task.direction):
            what = f"{measure['label']} {measure['text']}".strip()
            advice = f"If that is wrong, write 'direction: {measure['direction']}'."
            store.events.add("warning", f"The score is '{what}', and the task says {task.direction.phrase}. {advice}")
    return replace(outcome, private=private)


def carried_over(old: TaskSpec, new: TaskSpec) -> TaskSpec:
    """The new task with the old one's measure, if it has one. The grader keeps the parts that still apply."""
    measure = old.grader.options.get("measure") if applies(old) and applies(new) else None
    return with_measure(new, measure) if measure else new


def with_measure(spec: TaskSpec, measure: dict[str, Any]) -> TaskSpec:
    grader = spec.grader
    timed = (measure.get("timed") or None) if grader.timed is None else grader.timed
    changes = {"options": grader.options | {"measure": measure}, "timed": timed}
    return spec.model_copy(update={"grader": grader.model_copy(update=changes)})
