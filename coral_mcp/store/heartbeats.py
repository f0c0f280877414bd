"""How near each heartbeat is to being due, and agents' own changes to them."""

from dataclasses import dataclass

from coral_mcp.store.database import Database

RUN = ""
"""Stands for the agent in a count that the whole run shares."""


@dataclass(frozen=True)
class HeartbeatState:
    progress: float = 0
    every: float | None = None
    prompt: str | None = None


class Heartbeats:
    def __init__(self, db: Database) -> None:
        self._db = db

    def of(self, agent: str, task: str) -> dict[str, HeartbeatState]:
        sql = "SELECT name, progress, every, prompt FROM heartbeats WHERE agent = ? AND task = ?"
        return {row.pop("name"): HeartbeatState(**row) for row in self._db.rows(sql, agent, task)}

    def save(self, agent: str, task: str, name: str, state: HeartbeatState) -> None:
        values = (agent, task, name, state.progress, state.every, state.prompt)
        self._db.execute("INSERT OR REPLACE INTO heartbeats VALUES (?, ?, ?, ?, ?, ?)", *values)

    def remove(self, agent: str, task: str, name: str) -> None:
        self._db.execute("DELETE FROM heartbeats WHERE agent = ? AND task = ? AND name = ?", agent, task, name)
