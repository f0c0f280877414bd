"""What the supervisor must remember of each spawned agent across a restart."""

from dataclasses import dataclass

from coral_mcp.store.database import Database


@dataclass(frozen=True)
class Standing:
    agent: str
    orders: int = 0
    """How often it was paused, resumed or removed. A minder acts only while this stays what it was."""
    prompted: bool = False
    warm_up_ends: float | None = None
    """On the run's clock."""
    hand_over_asked: float | None = None
    handed_over: float | None = None
    hand_over_entry: int | None = None


@dataclass(frozen=True)
class Writing:
    """One write to a note."""

    id: int
    note: int
    body: str
    created: float


class Supervision:
    def __init__(self, db: Database) -> None:
        self._db = db

    def of(self, agent: str) -> Standing:
        row = self._db.row("SELECT * FROM supervision WHERE agent = ?", agent)
        if row is None:
            return Standing(agent)
        row.update(prompted=bool(row["prompted"]))
        return Standing(**row)

    def update(self, agent: str, **columns: object) -> None:
        assignments = ", ".join(f"{column} = ?" for column in columns)
        with self._db.transaction():
            self._db.execute("INSERT OR IGNORE INTO supervision (agent) VALUES (?)", agent)
            self._db.execute(f"UPDATE supervision SET {assignments} WHERE agent = ?", *columns.values(), agent)

    def order(self, agent: str, state: str, reason: str = "") -> None:
        """Set a state from outside the supervisor, which then drops whatever it was doing for the agent."""
        with self._db.transaction("agents", "orders"):
            self._db.execute("UPDATE agents SET state = ?, reason = ? WHERE name = ?", state, reason, agent)
            self.update(agent, orders=self.of(agent).orders + 1)

    def latest_writing(self, agent: str, since: float = 0) -> Writing | None:
        return self._writing("agent = ? AND created >= ?", agent, since)

    def hand_over_note(self, agent: str) -> Writing | None:
        return self._writing("id = ?", self.of(agent).hand_over_entry)

    def _writing(self, where: str, *values: object) -> Writing | None:
        sql = f"SELECT id, note, body, created FROM note_entries WHERE {where} ORDER BY id DESC LIMIT 1"
        row = self._db.row(sql, *values)
        return Writing(**row) if row else None
