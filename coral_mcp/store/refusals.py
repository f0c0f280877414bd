"""What agents were denied, counted so that a loop cannot flood the operator's log."""

import time
from dataclasses import dataclass

from coral_mcp import text
from coral_mcp.store.database import Database
from coral_mcp.store.events import Events

MAX_REFUSAL_KINDS = 20
"""For each agent. Further ones are counted together."""
_OTHER_REFUSALS = ("other targets", "There are too many to list.")


@dataclass(frozen=True)
class Refusal:
    agent: str
    target: str
    reason: str
    count: int
    latest: float


class Refusals:
    """Repeats are only counted, so that an agent in a loop cannot flood the operator's log."""

    def __init__(self, db: Database, events: Events) -> None:
        self._db = db
        self._events = events

    def add(self, agent: str, target: str, reason: str) -> None:
        """Only the first of its kind becomes an event."""
        kind = (text.one_line(target, 120), text.one_line(reason, 400))
        with self._db.transaction():
            rows = self._db.rows("SELECT target, reason FROM refusals WHERE agent = ?", agent)
            known = {(row["target"], row["reason"]) for row in rows}
            if kind not in known and len(known) >= MAX_REFUSAL_KINDS:
                kind = _OTHER_REFUSALS
            self._db.execute(
                "INSERT INTO refusals VALUES (?, ?, ?, 1, ?) "
                "ON CONFLICT DO UPDATE SET count = count + 1, latest = excluded.latest",
                agent,
                *kind,
                time.time(),
            )
            if kind not in known:
                self._events.add("refusal", f"was refused {kind[0]}. {kind[1]}", agent)

    def all(self) -> list[Refusal]:
        """The latest first."""
        return [Refusal(**row) for row in self._db.rows("SELECT * FROM refusals ORDER BY latest DESC")]
