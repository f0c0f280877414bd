"""Averages the gradings of a noisy task, and confirms a would-be record."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from coral_mcp.grading.outcome import Outcome
from coral_mcp.store.attempts import SEED, Attempt
from coral_mcp.store.scores import ScoreSample
from coral_mcp.store.store import Store
from coral_mcp.task.spec import Phase


@dataclass(frozen=True)
class CombinedOutcome:
    outcome: Outcome
    repeats: int = 1
    spread: float | None = None


def combine_repeats(store: Store, attempt: Attempt, phase: Phase, outcome: Outcome) -> CombinedOutcome | None:
    """Store one grading's score, and return the attempt's result, or None while it needs more gradings.

    This is the one place that decides how often an attempt is measured. One failure fails the attempt.
    """
    task, number = store.tasks.get(attempt.task), attempt.number
    count = 1 if phase == "trial" else task.spec.grader.repeats
    if count == 1 or outcome.score is None:
        return CombinedOutcome(outcome)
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
    return CombinedOutcome(replace(outcome, score=mean, metrics=_averaged(samples[-count:])), count, _spread(scores))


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
