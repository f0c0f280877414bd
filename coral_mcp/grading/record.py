"""Saves a grade in one transaction, with its status, whether it is a record, and its events.

A noisy task's gradings are averaged first. Scores are compared as merits: a merit is a score with its sign chosen so
that higher is better.
"""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from coral_mcp import text
from coral_mcp.grading.harness import Harness
from coral_mcp.grading.outcome import Outcome
from coral_mcp.store.attempts import SEED, Attempt, AttemptDetails, Status
from coral_mcp.store.scores import FinalGrade, ScoreSample
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import StoredTask
from coral_mcp.task.spec import Phase, TaskSpec

ERRORS_BEFORE_PAUSE = 5


@dataclass(frozen=True)
class Grade:
    attempt: Attempt
    gain: float | None
    """The improvement over the better of its parent and its agent's best. None for a failure."""


@dataclass(frozen=True)
class _CombinedOutcome:
    outcome: Outcome
    repeats: int = 1
    spread: float | None = None


class GradeListener(Protocol):
    """Called inside the transaction that saves a grade."""

    def graded(self, grade: Grade) -> None:
        """An attempt that counts against the budget got its first grade."""

    def regraded(self, task: str) -> None:
        """The last attempt of a regrade got its new grade."""


def record_grade(
    store: Store, number: int, phase: Phase, outcome: Outcome, harness: Harness, listener: GradeListener | None
) -> None:
    """The attempt stays pending if it needs more repeats, or if its grader was replaced meanwhile."""
    with store.transaction("attempts"):
        attempt = store.attempts.get(number)
        if store.tasks.get(attempt.task) != harness.task:
            store.changes.announce(["tasks"])  # The process that changed it may have failed to notify this one.
            return
        if not _is_pending(store, attempt, phase):
            return
        if phase == "search":
            outcome = _save_measure(store, harness.task, outcome)
        if (combined := _combine_repeats(store, attempt, phase, outcome)) is None:
            return
        if phase == "final":
            _record_final(store, attempt, combined)
            return
        grade = _rank(store, attempt, combined)
        gaps = harness.gaps if outcome.gaps is None else outcome.gaps
        graded = replace(grade.attempt, gaps=gaps, graded=attempt.graded or time.time(), regrade_turn=None)
        store.attempts.save_grade(graded, AttemptDetails(outcome.output, outcome.private, outcome.log, outcome.picture))
        if attempt.regrade_turn is not None:
            _conclude_regrade(store, attempt.task, listener)
            return
        if attempt.graded is not None:  # A second try at the seed, which later attempts are compared with.
            recompute_standings(store, attempt.task)
        _log_grade(store, graded)
        _count_errors(store, graded)
        if graded.counted and listener:
            listener.graded(Grade(graded, grade.gain))


def _is_pending(store: Store, attempt: Attempt, phase: Phase) -> bool:
    return attempt.number in store.scores.finals_pending() if phase == "final" else attempt.status == "pending"


def _combine_repeats(store: Store, attempt: Attempt, phase: Phase, outcome: Outcome) -> _CombinedOutcome | None:
    """Store one grading's score, and return the attempt's result, or None while it needs more gradings.

    This is the one place that decides how often an attempt is measured. One failure fails the attempt.
    """
    task, number = store.tasks.get(attempt.task), attempt.number
    count = 1 if phase == "trial" else task.spec.grader.repeats
    if count == 1 or outcome.score is None:
        return _CombinedOutcome(outcome)
    store.scores.add_sample(number, phase, ScoreSample(outcome.score, outcome.metrics))
    samples = store.scores.samples(number, phase)
    if len(samples) % count:
        return None
    # A batch that looks like a record may just be lucky, so the score comes from a second batch alone.
    scores = [sample.score for sample in samples[-count:]]
    mean, best = statistics.mean(scores), store.attempts.best(task.name)
    to_beat = best.score if best else None
    leads = attempt.agent != SEED if to_beat is None else task.direction.gain(mean, to_beat) > 0
    if leads and phase == "search" and len(samples) == count:
        return None
    return _CombinedOutcome(replace(outcome, score=mean, metrics=_averaged(samples[-count:])), count, _spread(scores))


def _spread(scores: Sequence[float]) -> float | None:
    try:
        return statistics.stdev(scores)
    except OverflowError:
        return None


def _averaged(samples: Sequence[ScoreSample]) -> dict[str, Any]:
    metrics = dict(samples[-1].metrics)
    for name in metrics:
        values: list[Any] = [sample.metrics.get(name) for sample in samples]
        if all(type(value) in (int, float) for value in values):
            metrics[name] = statistics.mean(values)
    return metrics


def _standing(merit: float, to_beat: float, best: float) -> tuple[Status, bool]:
    """An attempt's status, and whether it is a record. `to_beat` is the better of its parent and its agent's best."""
    return "improved" if merit > to_beat else "tied" if merit == to_beat else "regressed", merit > best


def _rank(store: Store, attempt: Attempt, combined: _CombinedOutcome) -> Grade:
    outcome = combined.outcome
    if outcome.failure == "grader_error":  # It is refunded, unless an earlier grading has used the budget.
        counted = attempt.counted and attempt.regrade_turn is not None
    else:
        counted = attempt.agent != SEED and not attempt.trial
    attempt = replace(attempt, feedback=outcome.feedback, metrics=outcome.metrics, seconds=outcome.seconds)
    attempt = replace(attempt, repeats=combined.repeats, spread=combined.spread, counted=counted)
    if outcome.score is None:
        return Grade(replace(attempt, status=outcome.failure or "grader_error"), None)
    if attempt.trial:
        return Grade(replace(attempt, status="trial", score=outcome.score), None)
    merit = store.tasks.get(attempt.task).direction.merit(outcome.score)
    own_best = store.attempts.best(attempt.task, attempt.agent)
    to_beat = max(_merit(store.attempts.scored_ancestor(attempt)), _merit(own_best))
    status, is_record = _standing(merit, to_beat, _merit(store.attempts.best(attempt.task)))
    return Grade(replace(attempt, status=status, score=outcome.score, merit=merit, record=is_record), merit - to_beat)


def _record_final(store: Store, attempt: Attempt, combined: _CombinedOutcome) -> None:
    outcome = combined.outcome
    status, log = outcome.failure or "scored", f"{outcome.log}\n{outcome.output}".strip()
    store.scores.save_final(
        FinalGrade(attempt.number, status, outcome.score, combined.spread, outcome.feedback, outcome.metrics, log)
    )
    result = outcome.failure or text.score(outcome.score)
    store.events.add("attempt", f"{attempt.id} held out: {result}, against {text.score(attempt.score)} in the search")


def _conclude_regrade(store: Store, task: str, listener: GradeListener | None) -> None:
    if not store.attempts.to_regrade(1):
        recompute_standings(store, task)
        if listener:
            listener.regraded(task)
        store.events.add("run", "The regrading is done.")


def _merit(attempt: Attempt | None) -> float:
    return -math.inf if attempt is None or attempt.merit is None else attempt.merit


def _log_grade(store: Store, attempt: Attempt) -> None:
    result = attempt.status if attempt.score is None else text.score(attempt.score)
    result += " (a trial)" if attempt.trial else ""
    is_new_record = attempt.record and attempt.agent != SEED
    store.events.add("record" if is_new_record else "attempt", f"{attempt.id} {result}: {attempt.title}", attempt.agent)


def _count_errors(store: Store, attempt: Attempt) -> None:
    before = store.settings.grader_errors
    errors = before + 1 if attempt.status == "grader_error" else 0
    if errors != before:
        store.settings.grader_errors = errors
    if errors >= ERRORS_BEFORE_PAUSE and store.settings.state == "running":
        reason = f"{errors} gradings in a row failed through no fault of the candidate"
        store.settings.set_state("paused", reason)
        advice = f"'coral-mcp show {attempt.id}' has the cause, and 'coral-mcp resume' carries on"
        store.events.add("warning", f"Paused: {reason}. {advice}.")


def recompute_standings(store: Store, task: str) -> None:
    """After scores have changed, work out every status and record again, in the order of first grading."""
    attempts = store.attempts.outline(task)
    parents = {each.number: each.parent for each in attempts}
    merits: dict[int, float] = {}
    bests: dict[str, float] = {}
    best = -math.inf
    with store.transaction("attempts"):
        for each in attempts:
            if each.merit is None:
                continue
            ancestor = each.parent
            while ancestor is not None and ancestor not in merits:
                ancestor = parents[ancestor]
            own = bests.get(each.agent, -math.inf)
            standing = _standing(each.merit, max(own, -math.inf if ancestor is None else merits[ancestor]), best)
            if standing != (each.status, each.record):
                store.attempts.set_status(each.number, *standing)
            merits[each.number], bests[each.agent], best = each.merit, max(own, each.merit), max(best, each.merit)


def has_measure(spec: TaskSpec) -> bool:
    """A `command` task's measure is the quantity and unit that its seed printed. Every later grading uses them."""
    return spec.grader.use == "command"


def _save_measure(store: Store, task: StoredTask, outcome: Outcome) -> Outcome:
    """Store the measure that a search grading reported, and return the outcome without it.

    That changes the task, so its harness must be built again. If the seed has no score the measure is empty, and
    the first attempt with a score fills it in.
    """
    if not has_measure(task.spec) or outcome.failure == "grader_error":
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


def carry_measure_over(old: TaskSpec, new: TaskSpec) -> TaskSpec:
    """The new task with the old one's measure, if it has one. The grader keeps the parts that still apply."""
    measure = old.grader.options.get("measure") if has_measure(old) and has_measure(new) else None
    return with_measure(new, measure) if measure else new


def with_measure(spec: TaskSpec, measure: dict[str, Any]) -> TaskSpec:
    grader = spec.grader
    timed = (measure.get("timed") or None) if grader.timed is None else grader.timed
    changes = {"options": grader.options | {"measure": measure}, "timed": timed}
    return spec.model_copy(update={"grader": grader.model_copy(update=changes)})
