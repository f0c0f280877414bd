"""What is true of the run as a whole: its state, budget, clock and named settings."""

import json
import time
from dataclasses import asdict, dataclass
from typing import Any, Literal

from coral_mcp.store.database import Database

State = Literal["starting", "running", "paused", "finishing", "stopped"]
"""`finishing` grades what is pending and then stops."""


@dataclass(frozen=True)
class Budget:
    max_attempts: int | None = None
    max_time: float | None = None
    target: float | None = None
    max_cost: float | None = None
    """In US dollars."""


@dataclass(frozen=True)
class Sharing:
    attempts: bool = True
    workspaces: bool = True
    notes: bool = True
    skills: bool = True
    messages: bool = True
    knowledge: bool = True


class RunSettings:
    def __init__(self, db: Database) -> None:
        self._db = db

    def get(self, key: str, default: Any = None) -> Any:
        value = self._db.value("SELECT value FROM settings WHERE key = ?", key)
        return default if value is None else json.loads(value)

    def set(self, **values: object) -> None:
        with self._db.transaction("run"):
            for key, value in values.items():
                self._db.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", key, json.dumps(value))

    @property
    def state(self) -> State:
        """As last written. A killed server leaves it at `running`, so also ask whether the folder is held."""
        state: State = self.get("state", "stopped")
        return state

    def set_state(self, state: State, reason: str = "") -> None:
        self.set(state=state, reason=reason)

    @property
    def budget(self) -> Budget:
        return Budget(**self.get("budget", {}))

    def set_budget(self, budget: Budget) -> None:
        self.set(budget=asdict(budget))

    @property
    def sharing(self) -> Sharing:
        return Sharing(**self.get("sharing", {}))

    def settle_periods(self) -> None:
        """End the period of a server that was killed, at its last sign of life."""
        self._db.execute("UPDATE periods SET ended = max(started, ?) WHERE ended IS NULL", self._last_sign())

    def begin_period(self) -> None:
        self._db.insert("periods", {"started": time.time()})

    def end_period(self) -> None:
        self._db.execute("UPDATE periods SET ended = ? WHERE ended IS NULL", time.time())

    def elapsed(self, *, live: bool = True) -> float:
        """Seconds that servers have held the run. A killed server counts up to its last event."""
        now = time.time() if live else self._last_sign()
        return float(self._db.value("SELECT total(max(coalesce(ended, ?) - started, 0)) FROM periods", now))

    def _last_sign(self) -> float:
        return float(self._db.value("SELECT created FROM events ORDER BY id DESC LIMIT 1") or 0)
