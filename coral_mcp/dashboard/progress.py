"""The overview's chart, and the story that its records tell."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from coral_mcp.store import browse
from coral_mcp.store.attempts import SEED
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import Task

MAX_POINTS = 1500
"""Besides records. A browser without a GPU draws this many at once."""
LATEST = 200

Timeline = Mapping[str, list[Any]]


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
    steps: list[Step]
    """The largest first."""
    borrowed: list[tuple[tuple[str, str], int]]
    """How many records one agent set on top of another's attempt, the commonest pair first."""


def chart(store: Store, task: Task, line: Timeline) -> dict[str, Any]:
    scored = [at for at, score in enumerate(line["score"]) if score is not None]
    shown = thin(scored, line["record"])
    labels = browse.labels(store, (line["number"][at] for at in shown))
    columns = ("number", "agent", "score", "record", "count", "seconds", "cost")
    return {
        "kind": "progress",
        **{name: [line[name][at] for at in shown] for name in columns},
        "title": [labels[line["number"][at]].title[:80] for at in shown],
        "best": [line["best"][at] for at in shown],
        "end": {name: line[name][-1] for name in ("count", "seconds", "cost")} if shown else {},
        "scored": len(scored),
        "sign": task.direction.merit(1),
        "references": list(task.spec.references.items()),
    }


def thin(rows: list[int], record: list[bool]) -> list[int]:
    """Every record, the latest rows, and an even sample of the others."""
    if len(rows) <= MAX_POINTS:
        return rows
    stride = -(-len(rows) // (MAX_POINTS - LATEST))
    return sorted({*rows[::stride], *rows[-LATEST:], *(at for at in rows if record[at])})


def story(store: Store, task: Task, line: Timeline, elapsed: float) -> Story:
    score, agent = line["score"], line["agent"]
    marks = [at for at, record in enumerate(line["record"]) if (record or agent[at] == SEED) and score[at] is not None]
    records = [at for at in marks if agent[at] != SEED]
    gains = [(task.direction.gain(score[new], score[old]), new) for old, new in pairwise(marks)]
    largest = sorted((each for each in gains if each[0] > 0), reverse=True)[:5]
    total = sum(gain for gain, _ in gains if gain > 0)
    labels = browse.labels(store, (line["number"][at] for _, at in largest))
    authors = dict(zip(line["number"], agent, strict=True))
    pairs = ((agent[at], authors.get(line["parent"][at], SEED)) for at in records)
    return Story(
        len(records),
        line["count"][-1] - (line["count"][records[-1]] if records else 0) if score else 0,
        max(elapsed - (line["seconds"][records[-1]] if records else 0), 0),
        [Step(n := line["number"][at], agent[at], labels[n].title, gain, gain / total) for gain, at in largest],
        Counter(pair for pair in pairs if pair[1] not in (pair[0], SEED)).most_common(),
    )
