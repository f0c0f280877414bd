"""Attempts and their grades. `ranked` is the one ranking that every front shows."""

import json
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from coral_mcp import text
from coral_mcp.errors import Refused
from coral_mcp.store.database import Database, Row
from coral_mcp.store.search import Search

SEED = "seed"
Status = Literal["pending", "improved", "tied", "regressed", "crashed", "timeout", "invalid", "grader_error", "void"]
View = Literal["best", "recent", "agents", "pareto"]


@dataclass(frozen=True)
class Attempt:
    number: int
    task: str
    agent: str
    title: str
    parent: int | None
    tree: str
    commit: str
    status: Status
    score: float | None
    merit: float | None
    record: bool
    counted: bool
    feedback: str
    metrics: Mapping[str, Any]
    gaps: tuple[str, ...]
    seconds: float | None
    submitted: float
    graded: float | None

    @property
    def id(self) -> str:
        return f"a{self.number}"

    def public(self) -> dict[str, Any]:
        """The JSON form, which agents may see."""
        return {
            "id": self.id,
            "agent": self.agent,
            "title": self.title,
            "parent": None if self.parent is None else f"a{self.parent}",
            "status": self.status,
            "score": self.score,
            "record": self.record,
            "feedback": self.feedback,
            "metrics": dict(self.metrics),
        }


@dataclass(frozen=True)
class Details:
    output: str = ""
    """What agents may read of the candidate's output. The other fields are for the operator only."""
    private: Mapping[str, Any] = field(default_factory=dict)
    log: str = ""


@dataclass(frozen=True)
class Stash:
    number: int
    parent: int
    tree: str


def parse_number(reference: str, letter: str) -> int | None:
    """The 17 of `a17`, `A17` or `17`."""
    match = re.fullmatch(rf"{letter}?([0-9]{{1,15}})", reference.strip().lower())
    return int(match[1]) if match else None


class Attempts:
    def __init__(self, db: Database, search: Search) -> None:
        self._db = db
        self._search = search

    def next_number(self) -> int:
        return int(self._db.value("SELECT coalesce(max(number) + 1, 0) FROM attempts"))

    def add(
        self, number: int, *, task: str, agent: str, title: str, parent: int | None, tree: str, commit: str
    ) -> Attempt:
        row = {"number": number, "task": task, "agent": agent, "title": title, "parent": parent, "tree": tree}
        with self._db.transaction("attempts"):
            more = {"commit": commit, "status": "pending", "counted": agent != SEED, "submitted": time.time()}
            self._db.insert("attempts", row | more)
        return self.get(number)

    def save_grade(self, graded: Attempt, details: Details) -> None:
        with self._db.transaction("attempts"):
            self._db.execute(
                "UPDATE attempts SET status = ?, score = ?, merit = ?, record = ?, counted = ?, feedback = ?,"
                " metrics = ?, gaps = ?, seconds = ?, graded = ? WHERE number = ?",
                *(graded.status, graded.score, graded.merit, graded.record, graded.counted, graded.feedback),
                *(json.dumps(graded.metrics), json.dumps(graded.gaps), graded.seconds, graded.graded, graded.number),
            )
            self._db.execute(
                "INSERT OR REPLACE INTO attempt_details (attempt, output, private, log) VALUES (?, ?, ?, ?)",
                *(graded.number, details.output, json.dumps(details.private), details.log),
            )
            self._search.index_attempt(graded.number, graded.agent, graded.title, graded.feedback)

    def requeue(self, number: int) -> None:
        with self._db.transaction("attempts"):
            self._db.execute("UPDATE attempts SET status = 'pending', graded = NULL WHERE number = ?", number)

    def get(self, number: int) -> Attempt:
        return self._select("number = ?", number)[0]

    def named(self, reference: str) -> Attempt:
        if found := self._select("number = ?", parse_number(reference, "a")):
            return found[0]
        last = self.next_number() - 1
        raise Refused(f"There is no attempt '{text.one_line(reference, 40)}'. Ids run from a0 to a{last}.")

    def details(self, number: int) -> Details:
        row = self._db.row("SELECT * FROM attempt_details WHERE attempt = ?", number)
        return Details(row["output"], json.loads(row["private"]), row["log"]) if row else Details()

    def with_tree(self, task: str, tree: str) -> list[Attempt]:
        return self._select("tree = ? AND +task = ? ORDER BY number", tree, task)

    def pending(self) -> list[Attempt]:
        return self._select("status = 'pending' ORDER BY number")

    def used(self) -> int:
        """How much of the attempt budget is used. Numbers have no gaps, so this need not count every row."""
        return int(
            self._db.value(
                "SELECT (SELECT coalesce(max(number) + 1, 0) FROM attempts)"
                " - (SELECT count(*) FROM attempts WHERE counted = 0)"
            )
        )

    def ranked(self, task: str, limit: int, *, agent: str | None = None, offset: int = 0) -> list[Attempt]:
        """Scored attempts, best first. Of equal scores the earlier one leads."""
        whose, values = ("", [task]) if agent is None else ("AND agent = ?", [task, agent])
        order = "ORDER BY merit DESC, number LIMIT ? OFFSET ?"
        return self._select(f"task = ? {whose} AND merit IS NOT NULL {order}", *values, limit, offset)

    def best(self, task: str, agent: str | None = None) -> Attempt | None:
        return next(iter(self.ranked(task, 1, agent=agent)), None)

    def view(self, task: str, view: View, limit: int, offset: int = 0, *, of: str | None = None) -> list[Attempt]:
        """With `of`, only that agent's attempts and the seed."""
        if view == "recent":
            whose = "+task = ? AND (? IS NULL OR agent IN (?, ?))"
            return self._select(f"{whose} ORDER BY number DESC LIMIT ? OFFSET ?", task, of, of, SEED, limit, offset)
        if view == "pareto":  # With one objective, the front is the best attempt.
            return self.view(task, "best", 1, of=of)[offset:]
        if view == "best" and of is None:
            return self.ranked(task, limit, offset=offset)
        names = [SEED, of] if of else [SEED, *(row["name"] for row in self._db.rows("SELECT name FROM agents"))]
        depth = 1 if view == "agents" else offset + limit
        found = [attempt for name in names for attempt in self.ranked(task, depth, agent=name)]
        return sorted(found, key=lambda each: (-(each.merit or 0), each.number))[offset : offset + limit]

    def count_by_agent(self) -> dict[str, int]:
        rows = self._db.rows("SELECT agent, count(*) AS count FROM attempts GROUP BY task, agent")
        counts: dict[str, int] = {}
        for row in rows:
            counts[row["agent"]] = counts.get(row["agent"], 0) + row["count"]
        return counts

    def add_stash(self, agent: str, task: str, parent: int, tree: str) -> Stash:
        row = {"agent": agent, "task": task, "parent": parent, "tree": tree, "created": time.time()}
        return Stash(self._db.insert("stashes", row), parent, tree)

    def stash(self, agent: str, task: str, reference: str) -> Stash:
        sql = "SELECT number, parent, tree FROM stashes WHERE number = ? AND agent = ? AND task = ?"
        if row := self._db.row(sql, parse_number(reference, "s"), agent, task):
            return Stash(**row)
        raise Refused(f"You have no saved work '{text.one_line(reference, 40)}'. Attempt ids look like a17.")

    def _select(self, where: str, *values: object) -> list[Attempt]:
        return [_attempt(row) for row in self._db.rows(f"SELECT * FROM attempts WHERE {where}", *values)]


def _attempt(row: Row) -> Attempt:
    row.update(record=bool(row["record"]), counted=bool(row["counted"]))
    row.update(metrics=json.loads(row["metrics"]), gaps=tuple(json.loads(row["gaps"])))
    return Attempt(**row)
