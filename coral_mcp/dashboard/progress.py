"""The overview's chart, and the story that its records tell.

The chart is a sample of `analysis.timeline`, made without loading every row, since it is redrawn during a run.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from coral_mcp.analysis.axes import Clock
from coral_mcp.analysis.influence import Bases
from coral_mcp.store.attempts import SEED
from coral_mcp.store.history import TICKS, Base, Sample
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import Task

# A browser without a GPU draws this many points at once.
SPREAD = 700
LATEST = 50


@dataclass(frozen=True)
class Step:
    """A record, and how far it moved the best score."""

    number: int
    agent: str
    title: str
    gain: float
    share: float


@dataclass(frozen=True)
class Story:
    records: int
    attempts_since: int
    """Since the latest record, or the start."""
    seconds_since: float
    """Of running time."""
    latest: int | None
    """The latest record that an agent set."""
    latest_gain: Step | None
    steps: list[Step]
    """The largest first."""
    borrowed: list[tuple[tuple[str, str], int]]
    """How many records one agent set on top of another's attempt, the commonest pair first."""


def progress(store: Store, task: Task) -> tuple[dict[str, Any], Story]:
    found, clock = store.history.sample(task.name, SPREAD, LATEST), Clock(store.history.periods())
    elapsed = store.settings.elapsed(live=store.folder.is_held())
    return _chart(task, found, clock), _story(task, found, clock, elapsed, Bases(store.history.uncounted(task.name)))


def _chart(task: Task, found: Sample, clock: Clock) -> dict[str, Any]:
    spent = [0.0, *accumulate(found.costs)]

    def place(moment: int) -> dict[str, float]:
        return {
            "count": bisect_right(found.counted, moment),
            "seconds": round(clock(moment / TICKS), 3),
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


def _story(task: Task, found: Sample, clock: Clock, elapsed: float, bases: Bases) -> Story:
    marks = [(each.score, each) for each in found.points if each.record and each.score is not None]
    records = [each for _, each in marks if each.agent != SEED]
    gains = [(gain, each) for (old, _), (new, each) in pairwise(marks) if (gain := task.direction.gain(new, old)) > 0]
    total = sum(gain for gain, _ in gains)
    steps = {each.number: Step(each.number, each.agent, each.title, gain, gain / total) for gain, each in gains}
    latest = records[-1] if records else None
    moment = latest.moment if latest else 0
    pairs = (
        (each.agent, base.agent)
        for each in records
        if each.parent is not None and each.parent_agent is not None
        if (base := bases.of_peer(each.agent, Base(each.parent, each.parent_agent)))
    )
    return Story(
        len(records),
        len(found.counted) - bisect_right(found.counted, moment),
        max(elapsed - clock(moment / TICKS), 0),
        latest.number if latest else None,
        steps.get(latest.number) if latest else None,
        sorted(steps.values(), key=lambda step: -step.gain)[:5],
        Counter(pairs).most_common(),
    )
