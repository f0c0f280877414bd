"""The co-evolving pool: who is in it, what each has earned, and what the lifecycle decided."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from coral_mcp.store.database import Database, Row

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
    misses: int = 0
    excused_until: float = 0


@dataclass(frozen=True)
class Outcome:
    number: int
    """From 1."""
    attempt: int
    niche: str
    anchor: str
    reward: float
    pool: int
    specialization: float
    created: float


@dataclass(frozen=True)
class Decision:
    operator: Operator
    member: str
    other: str | None
    niche: str | None
    figures: Mapping[str, Any]
    after: int = 0


@dataclass(frozen=True)
class Tag:
    attempt: int
    niche: str
    insight: int | None


class PoolTable:
    def __init__(self, db: Database) -> None:
        self._db = db

    def join(self, agent: str, origin: Origin = "founder", parent: str | None = None) -> None:
        self._db.execute(
            "INSERT OR IGNORE INTO members (agent, origin, parent) VALUES (?, ?, ?)", agent, origin, parent
        )

    def memberships(self) -> dict[str, Membership]:
        """Of those that have left, too."""
        return {row["agent"]: Membership(**row) for row in self._db.rows("SELECT * FROM members ORDER BY rowid")}

    def membership(self, agent: str) -> Membership:
        row = self._db.row("SELECT * FROM members WHERE agent = ?", agent)
        return Membership(**row) if row else Membership(agent)

    def update(self, agent: str, **columns: object) -> None:
        assignments = ", ".join(f"{column} = ?" for column in columns)
        with self._db.transaction("pool"):
            self.join(agent)
            self._db.execute(f"UPDATE members SET {assignments} WHERE agent = ?", *columns.values(), agent)

    def competence(self) -> dict[str, dict[str, Average]]:
        """By agent and niche."""
        found: dict[str, dict[str, Average]] = {}
        for agent, niche, value, tasks in self._db.tuples("SELECT agent, niche, value, tasks FROM competence"):
            found.setdefault(agent, {})[niche] = Average(value, tasks)
        return found

    def set_competence(self, agent: str, niche: str, average: Average) -> None:
        self._db.execute("INSERT OR REPLACE INTO competence VALUES (?, ?, ?, ?)", agent, niche, *average)

    def niches(self) -> list[str]:
        """Those that have had an outcome."""
        return [niche for (niche,) in self._db.tuples("SELECT DISTINCT niche FROM competence ORDER BY niche")]

    def synergy(self, niche: str) -> dict[frozenset[str], Average]:
        rows = self._db.tuples("SELECT first, second, value, tasks FROM synergy WHERE niche = ?", niche)
        return {frozenset(row[:2]): Average(*row[2:]) for row in rows}

    def set_synergy(self, pair: Iterable[str], niche: str, average: Average) -> None:
        self._db.execute("INSERT OR REPLACE INTO synergy VALUES (?, ?, ?, ?, ?)", *sorted(pair), niche, *average)

    def add_outcome(self, outcome: Outcome, team: Sequence[str]) -> None:
        with self._db.transaction("pool"):
            self._db.insert("outcomes", vars(outcome))
            self.add_earners(outcome, team)

    def add_earners(self, outcome: Outcome, agents: Sequence[str]) -> None:
        with self._db.transaction("pool"):
            for agent in agents:
                self._db.insert("rewards", {"agent": agent, "outcome": outcome.number})

    def earners(self, outcome: Outcome) -> list[str]:
        return [agent for (agent,) in self._db.tuples("SELECT agent FROM rewards WHERE outcome = ?", outcome.number)]

    def outcome_of(self, attempt: int) -> Outcome | None:
        row = self._db.row("SELECT * FROM outcomes WHERE attempt = ? ORDER BY number LIMIT 1", attempt)
        return Outcome(**row) if row else None

    def was_handed_in(self, attempt: int) -> bool:
        """Whether a team was rewarded for it."""
        sql = "SELECT 1 FROM meetings WHERE kind = 'round' AND attempt = ? AND reward IS NOT NULL"
        return bool(self._db.value(sql, attempt))

    def outcome_count(self) -> int:
        return int(self._db.value("SELECT coalesce(max(number), 0) FROM outcomes"))

    def outcomes(self, last: int) -> list[Outcome]:
        """The latest, oldest first."""
        rows = self._db.rows("SELECT * FROM outcomes ORDER BY number DESC LIMIT ?", last)
        return [Outcome(**row) for row in reversed(rows)]

    def rewards(self, agent: str, last: int) -> list[float]:
        """Its latest, newest first."""
        sql = (
            "SELECT reward FROM rewards JOIN outcomes ON number = outcome WHERE agent = ? ORDER BY outcome DESC LIMIT ?"
        )
        return [reward for (reward,) in self._db.tuples(sql, agent, last)]

    def add_decision(self, decision: Decision) -> None:
        more = {"figures": json.dumps(decision.figures), "after": self.outcome_count(), "created": time.time()}
        with self._db.transaction("pool"):
            self._db.insert("decisions", vars(decision) | more)

    def decisions(self) -> list[Decision]:
        rows = self._db.rows("SELECT operator, member, other, niche, figures, after FROM decisions ORDER BY id")
        return [Decision(**row | {"figures": json.loads(row["figures"])}) for row in rows]

    def add_tag(self, tag: Tag, *, settled: bool = False) -> None:
        self._db.insert("attempt_tags", vars(tag) | {"settled": settled})

    def niche_of(self, attempt: int) -> str | None:
        niche: str | None = self._db.value("SELECT niche FROM attempt_tags WHERE attempt = ?", attempt)
        return niche

    def graded_tags(self) -> list[Tag]:
        """Of the attempts whose grades have not been taken into account yet, in the order of grading."""
        rows = self._db.rows(
            "SELECT attempt, niche, insight FROM attempt_tags CROSS JOIN attempts ON number = attempt"
            " WHERE settled = 0 AND status != 'pending' ORDER BY graded, number"
        )
        return [Tag(**row) for row in rows]

    def settle_tag(self, attempt: int) -> None:
        self._db.execute("UPDATE attempt_tags SET settled = 1 WHERE attempt = ?", attempt)


# Rounds and dreams, and the steps that they ask of members.


MeetingKind = Literal["round", "dream"]


@dataclass(frozen=True)
class Meeting:
    id: int
    kind: MeetingKind
    task: str
    problem: int | None
    niche: str
    team: tuple[str, ...]
    figures: Mapping[str, Any]
    subject: str
    after: int
    cause: str
    round: int | None
    phase: str
    stage: int
    structure: str
    draft: int | None
    attempt: int | None
    reward: float | None
    remark: str
    started: float
    ended: float | None


@dataclass(frozen=True)
class Step:
    id: int
    meeting: int
    stage: int
    phase: str
    agent: str
    prompt: str
    choices: tuple[str, ...]
    insight: int | None
    state: Literal["open", "answered", "missed"]
    text: str
    choice: str
    items: tuple[str, ...]
    general: tuple[str, ...]
    tree: str | None
    parent: int | None
    created: float
    closed: float | None

    @property
    def name(self) -> str:
        return f"t{self.id}"


class MeetingTable:
    """Changes announce the topic `meetings`, and a member's steps also `steps:NAME`."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, kind: MeetingKind, team: Sequence[str], figures: Mapping[str, Any], **columns: object) -> Meeting:
        row = {"kind": kind, "team": json.dumps(team), "figures": json.dumps(figures), "started": time.time()}
        with self._db.transaction("meetings"):
            return self.get(self._db.insert("meetings", row | columns))

    def update(self, meeting: Meeting, **columns: object) -> Meeting:
        self._update("meetings", meeting.id, columns)
        return self.get(meeting.id)

    def get(self, number: int) -> Meeting:
        return self._select("id = ?", number)[0]

    def current(self) -> Meeting | None:
        return next(iter(self._select("ended IS NULL")), None)

    def latest(self, kind: MeetingKind, limit: int) -> list[Meeting]:
        """Newest first."""
        return self._select("kind = ? ORDER BY id DESC LIMIT ?", kind, limit)

    def add_step(self, meeting: Meeting, agent: str, prompt: str, choices: Sequence[str], insight: int | None) -> Step:
        row = {"meeting": meeting.id, "stage": meeting.stage, "phase": meeting.phase, "agent": agent}
        more = {"prompt": prompt, "choices": json.dumps(choices), "insight": insight, "created": time.time()}
        with self._db.transaction("meetings", f"steps:{agent}"):
            return self._steps("id = ?", self._db.insert("steps", row | more))[0]

    def close_step(self, step: Step, state: Literal["answered", "missed"], **columns: object) -> None:
        stored = {key: json.dumps(value) if isinstance(value, tuple) else value for key, value in columns.items()}
        self._update("steps", step.id, stored | {"state": state, "closed": time.time()})

    def step(self, number: int | None) -> Step | None:
        return next(iter(self._steps("id = ?", number)), None)

    def steps(self, meeting: int) -> list[Step]:
        return self._steps("meeting = ? ORDER BY id", meeting)

    def open_step(self, agent: str) -> Step | None:
        return next(iter(self._steps("agent = ? AND state = 'open'", agent)), None)

    def last_answered(self, agent: str) -> int:
        """The id of the step, or 0."""
        sql = "SELECT id FROM steps WHERE agent = ? AND state = 'answered' ORDER BY id DESC LIMIT 1"
        return int(self._db.value(sql, agent) or 0)

    def _update(self, table: str, number: int, columns: Mapping[str, object]) -> None:
        assignments = ", ".join(f'"{column}" = ?' for column in columns)
        with self._db.transaction("meetings"):
            self._db.execute(f"UPDATE {table} SET {assignments} WHERE id = ?", *columns.values(), number)

    def _select(self, where: str, *values: object) -> list[Meeting]:
        rows = self._db.rows(f"SELECT * FROM meetings WHERE {where}", *values)
        return [Meeting(**_with_lists(row, "team") | {"figures": json.loads(row["figures"])}) for row in rows]

    def _steps(self, where: str, *values: object) -> list[Step]:
        rows = self._db.rows(f"SELECT * FROM steps WHERE {where}", *values)
        return [Step(**_with_lists(row, "choices", "items", "general")) for row in rows]


def _with_lists(row: Row, *columns: str) -> Row:
    return row | {column: tuple(json.loads(row[column])) for column in columns}


# Members' private lessons, and the insights that dreams give.


InsightState = Literal["proposed", "verified", "unverified"]


@dataclass(frozen=True)
class Lesson:
    agent: str
    niche: str | None
    """None for a general one."""
    text: str
    insight: int | None = None
    times: int = 1
    fresh: bool = False
    updated: float = 0
    id: int | None = None


@dataclass(frozen=True)
class Insight:
    id: int
    dream: int
    author: str
    niche: str
    general: bool
    text: str
    state: InsightState
    attempt: int | None

    @property
    def name(self) -> str:
        return f"i{self.id}"


class MemoryTable:
    def __init__(self, db: Database) -> None:
        self._db = db

    def lessons(self, agent: str) -> list[Lesson]:
        rows = self._db.rows("SELECT * FROM lessons WHERE agent = ? ORDER BY id", agent)
        return [Lesson(**_with_flag(row, "fresh")) for row in rows]

    def save(self, lesson: Lesson) -> None:
        """One with an id replaces that row."""
        row = asdict(replace(lesson, updated=time.time()))
        sql = f"INSERT OR REPLACE INTO lessons ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        self._db.execute(sql, *row.values())

    def mark_shown(self, agent: str) -> None:
        self._db.execute("UPDATE lessons SET fresh = 0 WHERE agent = ? AND fresh", agent)

    def add_insight(self, dream: int, author: str, niche: str, general: bool, text: str) -> None:
        row = {"dream": dream, "author": author, "niche": niche, "general": general, "text": text}
        self._db.insert("insights", row)

    def insight(self, number: int | None) -> Insight | None:
        return next(iter(self._insights("id = ?", number)), None)

    def insights(self, dream: int) -> list[Insight]:
        return self._insights("dream = ? ORDER BY id", dream)

    def set_state(self, insight: Insight, state: InsightState, attempt: int | None) -> None:
        with self._db.transaction("meetings"):
            self._db.execute("UPDATE insights SET state = ?, attempt = ? WHERE id = ?", state, attempt, insight.id)

    def add_teaching(self, insight: Insight, pupil: str, competence: float, median: float) -> None:
        self._db.execute("INSERT INTO teachings VALUES (?, ?, ?, ?)", insight.id, pupil, competence, median)

    def _insights(self, where: str, *values: object) -> list[Insight]:
        rows = self._db.rows(f"SELECT * FROM insights WHERE {where}", *values)
        return [Insight(**_with_flag(row, "general")) for row in rows]


def _with_flag(row: Row, column: str) -> Row:
    return row | {column: bool(row[column])}


# The problems of a stream.


if TYPE_CHECKING:
    from coral_mcp.task.streams.load import ProblemKind


@dataclass(frozen=True)
class Problem:
    number: int
    """From 1."""
    name: str
    niche: str
    kind: "ProblemKind"
    definition: str
    task: str | None
    worst: float | None
    best: float | None


class ProblemTable:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add(self, problem: Problem) -> None:
        self._db.insert("problems", vars(problem))

    def set_task(self, number: int, task: str) -> None:
        self._db.execute("UPDATE problems SET task = ? WHERE number = ?", task, number)

    def count(self) -> int:
        """0 for a run of one task."""
        return int(self._db.value("SELECT coalesce(max(number), 0) FROM problems"))

    def get(self, number: int) -> Problem:
        return self._select("number = ?", number)[0]

    def of_task(self, task: str) -> Problem | None:
        return next(iter(self._select("name = ?", task)), None)

    def tasks_from(self, number: int) -> list[str]:
        """Of this problem and later ones, where they are made already."""
        return [each.name for each in self._select("number >= ? AND task IS NOT NULL", number)]

    def following(self) -> Problem | None:
        """The first that has no reward yet."""
        last = "SELECT coalesce(max(problem), 0) FROM meetings WHERE reward IS NOT NULL"
        return next(iter(self._select(f"number = ({last}) + 1")), None)

    def _select(self, where: str, *values: object) -> list[Problem]:
        return [Problem(**row) for row in self._db.rows(f"SELECT * FROM problems WHERE {where}", *values)]
