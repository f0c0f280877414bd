"""Writes a grade, and all that follows from it, in one transaction."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from coral_mcp import text
from coral_mcp.grading.outcome import Outcome
from coral_mcp.store.attempts import SEED, Attempt, Details, Status
from coral_mcp.store.store import Store

ERRORS_BEFORE_PAUSE = 5


@dataclass(frozen=True)
class Grade:
    attempt: Attempt
    gain: float | None
    """Over the better of its parent and its agent's best. None for a failure."""


OnGrade = Callable[[Store, Grade], None]


def record(store: Store, number: int, outcome: Outcome, gaps: Sequence[str], on_grade: OnGrade) -> None:
    with store.transaction():
        attempt = store.attempts.get(number)
        if attempt.status != "pending":
            return
        grade = _judge(store, attempt, outcome)
        graded = replace(grade.attempt, gaps=tuple(gaps), seconds=outcome.seconds, graded=time.time())
        store.attempts.save_grade(graded, Details(outcome.output, outcome.private, outcome.log))
        _announce(store, graded)
        _count_errors(store, graded)
        if graded.counted:
            on_grade(store, Grade(graded, grade.gain))


def _judge(store: Store, attempt: Attempt, outcome: Outcome) -> Grade:
    counted = attempt.agent != SEED and outcome.failure != "grader_error"
    attempt = replace(attempt, feedback=outcome.feedback, metrics=outcome.metrics, counted=counted)
    if outcome.score is None:
        return Grade(replace(attempt, status=outcome.failure or "grader_error"), None)
    merit = store.tasks.get(attempt.task).direction.merit(outcome.score)
    gain = merit - max(
        _merit(_scored_ancestor(store, attempt)), _merit(store.attempts.best(attempt.task, attempt.agent))
    )
    status: Status = "improved" if gain > 0 else "tied" if gain == 0 else "regressed"
    is_record = merit > _merit(store.attempts.best(attempt.task))
    return Grade(replace(attempt, status=status, score=outcome.score, merit=merit, record=is_record), gain)


def _merit(attempt: Attempt | None) -> float:
    return -math.inf if attempt is None or attempt.merit is None else attempt.merit


def _scored_ancestor(store: Store, attempt: Attempt) -> Attempt | None:
    """The parent, or where that has no score, the nearest ancestor that has."""
    while attempt.parent is not None:
        attempt = store.attempts.get(attempt.parent)
        if attempt.merit is not None:
            return attempt
    return None


def _announce(store: Store, attempt: Attempt) -> None:
    result = attempt.status if attempt.score is None else text.score(attempt.score)
    is_news = attempt.record and attempt.agent != SEED
    store.events.add("record" if is_news else "attempt", f"{attempt.id} {result}: {attempt.title}", attempt.agent)
    if not (is_news and store.settings.sharing.attempts):
        return
    news = f'{attempt.agent} set a record of {result} with {attempt.id}, "{attempt.title}". read_attempt shows how.'
    for agent in store.agents.all():
        if agent.name != attempt.agent and agent.task == attempt.task:
            store.notices.add(agent.name, "record", attempt.id, news)


def _count_errors(store: Store, attempt: Attempt) -> None:
    before = store.settings.get("grader_errors", 0)
    errors = before + 1 if attempt.status == "grader_error" else 0
    if errors != before:
        store.settings.set(grader_errors=errors)
    if errors >= ERRORS_BEFORE_PAUSE and store.settings.state == "running":
        reason = f"{errors} gradings in a row failed through no fault of the candidate"
        store.settings.set_state("paused", reason)
        advice = f"'coral-mcp show {attempt.id}' has the cause, and 'coral-mcp resume' carries on"
        store.events.add("warning", f"Paused: {reason}. {advice}.")
