"""Turns a moment into the running time, and into the cost, up to then."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from coral_mcp.analysis.lineage import ParentResolver
from coral_mcp.store.attempts import SEED
from coral_mcp.store.history import TICKS_PER_SECOND, ChartSample, ParentAttempt, RequestCost
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import StoredTask


class RunningTime:
    """Time when no server held the run does not count."""

    def __init__(self, periods: Sequence[tuple[float, float | None]]) -> None:
        self._starts = [started for started, _ in periods]
        self._lengths = [math.inf if ended is None else ended - started for started, ended in periods]
        self._before = [0.0, *accumulate(self._lengths)]

    def __call__(self, moment: float) -> float:
        index = bisect_right(self._starts, moment) - 1
        return 0.0 if index < 0 else self._before[index] + min(moment - self._starts[index], self._lengths[index])


class CumulativeCost:
    def __init__(self, charges: Iterable[RequestCost]) -> None:
        listed = list(charges)
        self._moments = [each.created for each in listed]
        self._totals = [0.0, *(round(total, 9) for total in accumulate(each.cost for each in listed))]

    def __call__(self, moment: float) -> float:
        return self._totals[bisect_right(self._moments, moment)]


# Every graded attempt, placed by attempts used, running time and cost.


def timeline(store: Store) -> dict[str, list[Any]]:
    """Parallel lists, in the order of grading and without trials."""
    steps = store.history.graded(store.tasks.first().name)
    clock, meter = RunningTime(store.history.periods()), CumulativeCost(store.history.charges())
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


# The overview's chart, and the story that its records tell.


# A browser without a GPU draws this many points at once.
SPREAD = 700
LATEST = 50


@dataclass(frozen=True)
class RecordGain:
    """A record, and how far it moved the best score."""

    number: int
    agent: str
    title: str
    gain: float
    share: float


@dataclass(frozen=True)
class ProgressSummary:
    records: int
    attempts_since: int
    """Since the latest record, or the start."""
    seconds_since: float
    """Of running time."""
    latest: int | None
    """The latest record that an agent set."""
    latest_gain: RecordGain | None
    steps: list[RecordGain]
    """The largest first."""
    borrowed: list[tuple[tuple[str, str], int]]
    """How many records one agent set on top of another's attempt, the commonest pair first."""


def progress(store: Store, task: StoredTask) -> tuple[dict[str, Any], ProgressSummary]:
    found, clock = store.history.sample(task.name, SPREAD, LATEST), RunningTime(store.history.periods())
    elapsed = store.settings.elapsed(live=store.folder.is_held())
    return _chart(task, found, clock), _story(
        task, found, clock, elapsed, ParentResolver(store.history.uncounted(task.name))
    )


def _chart(task: StoredTask, found: ChartSample, clock: RunningTime) -> dict[str, Any]:
    spent = [0.0, *accumulate(found.costs)]

    def place(moment: int) -> dict[str, float]:
        return {
            "count": bisect_right(found.counted, moment),
            "seconds": round(clock(moment / TICKS_PER_SECOND), 3),
            "cost": round(spent[bisect_right(found.charged, moment)], 9),
        }

    best, points = None, []
    for each in found.points:
        best = each.score if each.record else best
        if each.score is not None:
            about = {"number": each.number, "agent": each.agent, "title": each.title[:80], "record": bool(each.record)}
            points.append(about | {"score": each.score, "best": best} | place(each.moment))
    return {
        "kind": "progress",
        "points": points,
        "end": place(found.points[-1].moment) if found.points else {},
        "scored": found.scored,
        "sign": task.direction.merit(1),
        "references": list(task.spec.references.items()),
    }


def _story(
    task: StoredTask, found: ChartSample, clock: RunningTime, elapsed: float, bases: ParentResolver
) -> ProgressSummary:
    marks = [(each.score, each) for each in found.points if each.record and each.score is not None]
    records = [each for _, each in marks if each.agent != SEED]
    gains = [(gain, each) for (old, _), (new, each) in pairwise(marks) if (gain := task.direction.gain(new, old)) > 0]
    total = sum(gain for gain, _ in gains)
    steps = {each.number: RecordGain(each.number, each.agent, each.title, gain, gain / total) for gain, each in gains}
    latest = records[-1] if records else None
    moment = latest.moment if latest else 0
    pairs = (
        (each.agent, base.agent)
        for each in records
        if each.parent is not None and each.parent_agent is not None
        if (base := bases.of_peer(each.agent, ParentAttempt(each.parent, each.parent_agent)))
    )
    return ProgressSummary(
        len(records),
        len(found.counted) - bisect_right(found.counted, moment),
        max(elapsed - clock(moment / TICKS_PER_SECOND), 0),
        latest.number if latest else None,
        steps.get(latest.number) if latest else None,
        sorted(steps.values(), key=lambda step: -step.gain)[:5],
        Counter(pairs).most_common(),
    )
