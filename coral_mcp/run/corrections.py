"""How the operator corrects scores: `void` and `regrade`. Both keep the history, and tell the agents."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from coral_mcp import text
from coral_mcp.analysis.lineage import descendants_of
from coral_mcp.analysis.status import run_state
from coral_mcp.errors import CoralError
from coral_mcp.grading import standing
from coral_mcp.grading.graded import before_regrade
from coral_mcp.run import data_folders, voids
from coral_mcp.run.doorbell import ring
from coral_mcp.run.inbox import Announcer
from coral_mcp.run.results import write_best
from coral_mcp.store.attempts import SEED, Attempt
from coral_mcp.store.store import Store

if TYPE_CHECKING:
    from coral_mcp.task.task import TaskSource

MAX_REASON = 1000


def void(store: Store, references: Sequence[str], reason: str, *, descendants: bool = False) -> list[Attempt]:
    """Returns the attempts that it struck out."""
    reason = text.one_line(reason, MAX_REASON)
    with store.transaction():
        chosen = [store.attempts.named(each) for each in references]
        if any(each.agent == SEED for each in chosen):
            raise CoralError("The seed cannot be struck out. Fix the grader, and use 'coral-mcp regrade'.")
        if descendants:
            family = descendants_of(store, [*chosen, *voids.copies_of(store, chosen)])
            chosen += [store.attempts.get(each.number) for each in family]
        struck = _strike(store, chosen, reason)
    ring(store)
    if run_state(store)[0] == "stopped":
        write_best(store)
    return struck


def begin_regrade(store: Store, source: "TaskSource", references: Sequence[str], top: int | None, reason: str) -> int:
    """Take in the task's grader as it is now, and queue the attempts, the best first. Returns how many."""
    with store.transaction():
        task = store.tasks.first()
        chosen = [store.attempts.named(each) for each in references]
        chosen += store.attempts.ranked(task.name, top) if top else []
        if not references and not top:
            everything = (store.attempts.get(each.number) for each in store.attempts.outline(task.name))
            chosen = [each for each in everything if each.status != "void" and not each.trial]
            data_folders.accept_changes(store, task)
        before_regrade(store, task, source.spec.grader.protected, {each.number for each in chosen})
        store.tasks.revise(task, source)
        # A void attempt comes back with its copies. New protected paths can make more copies of those that stay void.
        restored = [each for each in chosen if each.status == "void"]
        chosen += [each for each in voids.copies_of(store, restored) if each.status == "void"]
        numbers = {each.number for each in chosen}
        staying = [each for each in voids.all_void(store, task.name) if each.number not in numbers]
        struck = {each.number for each in _strike(store, staying, "")}
        chosen = [each for each in chosen if each.number not in struck]
        for each in (*store.attempts.pending(), *store.attempts.to_regrade(-1)):
            store.scores.retire_samples(each.number)  # A mean must not mix two graders.
        store.scores.restart_finals(wanted=source.spec.grader.final is not None)
        graded = {each.number: each for each in chosen if each.status != "pending"}.values()
        in_line = sorted(graded, key=lambda each: (each.agent != SEED, math.inf if each.merit is None else -each.merit))
        for turn, each in enumerate(in_line):
            store.scores.set_aside(each, "regrade", text.one_line(reason, MAX_REASON))
            waiting = replace(voids.unscored(each), status="pending", feedback="", regrade_turn=turn)
            store.attempts.save_grade(waiting, store.attempts.details(each.number))
        store.events.add("run", f"Regrading {text.plural(len(in_line), 'attempt')}.")
        Announcer(store).grader_updated(text.one_line(reason, MAX_REASON))
    ring(store)
    return len(in_line)


def _strike(store: Store, chosen: Sequence[Attempt], reason: str) -> list[Attempt]:
    """Strike out these attempts and their copies. Returns those that were not void already."""
    named = list({each.number: each for each in chosen if each.status != "void"}.values())
    copies = [each for each in voids.copies_of(store, chosen) if each.status != "void"]
    for attempts, why in ((named, reason), (copies, voids.COPY_REASON)):
        for each in attempts:
            voids.strike(store, each, why)
    for task in {each.task for each in (*named, *copies)}:
        standing.replay(store, task)
    for attempts, why in ((named, reason), (copies, voids.COPY_REASON.rstrip("."))):
        for task in {each.task for each in attempts}:
            Announcer(store).voided(task, [each for each in attempts if each.task == task], why)
    return [*named, *copies]
