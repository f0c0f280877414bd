"""The tables about members: who is in the pool, what each has earned, and what each remembers."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, NamedTuple

from coral_mcp.coevolution.meeting_tables import DatabaseTable

Origin = Literal["founder", "fork", "seed"]
Operator = Literal["fork", "merge", "prune", "seed", "specialize"]


class Average(NamedTuple):
    """A moving average of rewards, and how many went into it."""

    value: float
    tasks: int


@dataclass(frozen=True)
class Membership:
    agent: str
    origin: Origin = "founder"
    parent: str | None = None
    speciality: str | None = None
    low_streak: int = 0
    """For how many outcomes in a row its rolling reward has been far below the pool's mean."""
    misses: int = 0
    """How many steps in a row it has left unanswered."""
    excused_until: float = 0
    """Its model is unreachable until this time, so a missed step does not count against it."""


@dataclass(frozen=True)
class Decision:
    """One change that the lifecycle made to the pool."""

    operator: Operator
    member: str
    other: str | None
    """A fork's parent, or the member that a merge kept."""
    niche: str | None
    figures: Mapping[str, Any]
    after: int = 0
    """The number of outcomes before it."""


@dataclass(frozen=True)
class PoolOutcome:
    """One reward: for a problem of a stream, or for an attempt at a single task."""

    number: int
    """From 1."""
    attempt: int
    niche: str
    anchor: str
    reward: float
    pool: int
    """The pool's size at the time."""
    specialization: float
    created: float


@dataclass(frozen=True)
class Tag:
    """The approach that an attempt at a single task takes, and the insight that it cites."""

    attempt: int
    niche: str
    insight: int | None


@dataclass(frozen=True)
class Lesson:
    agent: str
    niche: str | None
    """None for a general lesson."""
    text: str
    insight: int | None = None
    times: int = 1
    """How many near-duplicates were merged into it, itself included."""
    fresh: bool = False
    """An insight that the member has not been shown yet."""
    updated: float = 0
    id: int | None = None


class MemberTable(DatabaseTable):
    """Changes announce the topic `pool`."""

    def add(self, agent: str, origin: Origin = "founder", parent: str | None = None) -> None:
        sql = "INSERT OR IGNORE INTO members (agent, origin, parent) VALUES (?, ?, ?)"
        self._db.execute(sql, agent, origin, parent)

    def all(self) -> dict[str, Membership]:
        """Includes removed members. A founder may have no row."""
        return {row["agent"]: Membership(**row) for row in self._db.rows("SELECT * FROM members ORDER BY rowid")}

    def get(self, agent: str) -> Membership:
        row = self._db.row("SELECT * FROM members WHERE agent = ?", agent)
        return Membership(**row) if row else Membership(agent)

    def update(self, agent: str, **columns: object) -> None:
        with self._db.transaction("pool"):
            self.add(agent)
            self._db.update("members", columns, agent=agent)

    def clear_misses(self, agent: str) -> None:
        if self.get(agent).misses:
            self.update(agent, misses=0)

    def competence(self) -> dict[str, dict[str, Average]]:
        """By agent, then by niche."""
        found: dict[str, dict[str, Average]] = {}
        for agent, niche, value, tasks in self._db.tuples("SELECT agent, niche, value, tasks FROM competence"):
            found.setdefault(agent, {})[niche] = Average(value, tasks)
        return found

    def set_competence(self, agent: str, niche: str, average: Average) -> None:
        self._db.execute("INSERT OR REPLACE INTO competence VALUES (?, ?, ?, ?)", agent, niche, *average)

    def niches(self) -> list[str]:
        """The niches that have had an outcome."""
        return [niche for (niche,) in self._db.tuples("SELECT DISTINCT niche FROM competence ORDER BY niche")]

    def synergy(self, niche: str) -> dict[frozenset[str], Average]:
        """The average of the rewards that each pair has shared."""
        rows = self._db.tuples("SELECT first, second, value, tasks FROM synergy WHERE niche = ?", niche)
        return {frozenset(row[:2]): Average(*row[2:]) for row in rows}

    def set_synergy(self, pair: Iterable[str], niche: str, average: Average) -> None:
        self._db.execute("INSERT OR REPLACE INTO synergy VALUES (?, ?, ?, ?, ?)", *sorted(pair), niche, *average)

    def add_decision(self, decision: Decision) -> None:
        row = vars(decision) | {"figures": json.dumps(decision.figures), "created": time.time()}
        with self._db.transaction("pool"):
            self._db.insert("decisions", row)

    def decisions(self) -> list[Decision]:
        rows = self._db.rows("SELECT operator, member, other, niche, figures, after FROM decisions ORDER BY id")
        return [Decision(**row | {"figures": json.loads(row["figures"])}) for row in rows]


class OutcomeTable(DatabaseTable):
    """Changes announce the topic `pool`."""

    def add(self, outcome: PoolOutcome, earners: Sequence[str]) -> None:
        with self._db.transaction("pool"):
            self._db.insert("outcomes", vars(outcome))
            self.add_earners(outcome, earners)

    def add_earners(self, outcome: PoolOutcome, agents: Sequence[str]) -> None:
        with self._db.transaction("pool"):
            for agent in agents:
                self._db.insert("rewards", {"agent": agent, "outcome": outcome.number})

    def earners(self, outcome: PoolOutcome) -> list[str]:
        return [agent for (agent,) in self._db.tuples("SELECT agent FROM rewards WHERE outcome = ?", outcome.number)]

    def of_attempt(self, attempt: int) -> PoolOutcome | None:
        row = self._db.row("SELECT * FROM outcomes WHERE attempt = ? ORDER BY number LIMIT 1", attempt)
        return PoolOutcome(**row) if row else None

    def count(self) -> int:
        return int(self._db.value("SELECT coalesce(max(number), 0) FROM outcomes"))

    def count_before(self, moment: float) -> int:
        first_after = self._db.value("SELECT number FROM outcomes WHERE created >= ? ORDER BY number LIMIT 1", moment)
        return self.count() if first_after is None else int(first_after) - 1

    def latest(self, limit: int) -> list[PoolOutcome]:
        """Oldest first."""
        rows = self._db.rows("SELECT * FROM outcomes ORDER BY number DESC LIMIT ?", limit)
        return [PoolOutcome(**row) for row in reversed(rows)]

    def history(self) -> list[tuple[int, float, float]]:
        """The number, reward and specialization index of every outcome."""
        return self._db.tuples("SELECT number, reward, specialization FROM outcomes ORDER BY number")

    def rewards(self, agent: str, limit: int) -> list[float]:
        """The agent's latest rewards, newest first."""
        sql = "SELECT reward FROM rewards JOIN outcomes ON number = outcome WHERE agent = ? ORDER BY outcome DESC"
        return [reward for (reward,) in self._db.tuples(f"{sql} LIMIT ?", agent, limit)]


class TagTable(DatabaseTable):
    def add(self, tag: Tag, *, settled: bool = False) -> None:
        self._db.insert("attempt_tags", vars(tag) | {"settled": settled})

    def niche_of(self, attempt: int) -> str | None:
        niche: str | None = self._db.value("SELECT niche FROM attempt_tags WHERE attempt = ?", attempt)
        return niche

    def unsettled(self) -> list[Tag]:
        """The tags of graded attempts that have not been rewarded yet, in the order of grading."""
        rows = self._db.rows(
            "SELECT attempt, niche, insight FROM attempt_tags CROSS JOIN attempts ON number = attempt"
            " WHERE settled = 0 AND status != 'pending' ORDER BY graded, number"
        )
        return [Tag(**row) for row in rows]

    def settle(self, attempt: int) -> None:
        self._db.execute("UPDATE attempt_tags SET settled = 1 WHERE attempt = ?", attempt)


class LessonTable(DatabaseTable):
    def of(self, agent: str) -> list[Lesson]:
        rows = self._db.rows("SELECT * FROM lessons WHERE agent = ? ORDER BY id", agent)
        return [Lesson(fresh=bool(row.pop("fresh")), **row) for row in rows]

    def save(self, lesson: Lesson) -> None:
        """A lesson with an id replaces that row."""
        row = asdict(replace(lesson, updated=time.time()))
        sql = f"INSERT OR REPLACE INTO lessons ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        self._db.execute(sql, *row.values())

    def mark_shown(self, agent: str) -> None:
        self._db.execute("UPDATE lessons SET fresh = 0 WHERE agent = ? AND fresh", agent)

    def count_by_agent(self) -> Counter[str]:
        return Counter(dict(self._db.tuples("SELECT agent, count(*) FROM lessons GROUP BY agent")))
