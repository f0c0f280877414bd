"""Agents' rows: identity, state, workspace, and what the supervisor remembers of them."""

import re
import secrets
import time
from dataclasses import dataclass
from pathlib import Path

from coral_mcp import text
from coral_mcp.errors import Refused
from coral_mcp.store.database import Database, Row
from coral_mcp.store.tasks import Task

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,47}")
RESERVED = ("all", "operator", "seed")


@dataclass(frozen=True)
class Agent:
    name: str
    token: str
    task: str
    spawned: bool
    brand: str
    model: str | None
    state: str
    """`outside` for a client that the run did not start. The supervisor sets the others."""
    reason: str
    conversation: str | None
    created: float
    connected: float | None
    persona: str = ""
    options: str = ""
    """From a population file, as JSON."""
    departed: float | None = None
    """When an outside client was found to have left. Its next MCP request clears this."""


@dataclass(frozen=True)
class Workspace:
    path: Path
    borrowed: bool
    """A folder of the user's, not one that the run made."""
    parent: int
    """The attempt that the agent's next one builds on."""


def new_token() -> str:
    return f"coral-agent-{secrets.token_hex(20)}"


def check_name(name: str) -> None:
    if not NAME.fullmatch(name) or name.lower() in RESERVED:
        raise Refused(
            f"'{text.one_line(name, 60)}' is not a valid agent name. Use up to 48 letters, digits, '-', '_' and '.', "
            f"and none of: {', '.join(RESERVED)}."
        )


class Agents:
    def __init__(self, db: Database, run_folder: Path) -> None:
        self._db = db
        self._folder = run_folder

    def add(self, name: str, task: Task, *, brand: str, model: str | None = None, spawned: bool = False) -> Agent:
        check_name(name)
        row = {
            "name": name,
            "token": new_token(),
            "task": task.name,
            "spawned": spawned,
            "brand": brand,
            "model": model,
            "state": "starting" if spawned else "outside",
            "created": time.time(),
        }
        with self._db.transaction("agents"):
            self._db.insert("agents", row)
        return self.get(name)

    def find(self, name: str) -> Agent | None:
        row = self._db.row("SELECT * FROM agents WHERE name = ?", name)
        return _agent(row) if row else None

    def get(self, name: str) -> Agent:
        if agent := self.find(name):
            return agent
        advice = text.did_you_mean(name, (each.name for each in self.all()))
        raise Refused(f"There is no agent '{text.one_line(name, 60)}'. {advice}")

    def with_token(self, token: str) -> Agent | None:
        row = self._db.row("SELECT * FROM agents WHERE token = ?", token)
        return _agent(row) if row else None

    def all(self) -> list[Agent]:
        return [_agent(row) for row in self._db.rows("SELECT * FROM agents ORDER BY rowid")]

    def names(self) -> list[str]:
        """Of the agents that have not been removed."""
        return [name for (name,) in self._db.tuples("SELECT name FROM agents WHERE state != 'removed' ORDER BY rowid")]

    def unused_name(self, stem: str) -> str:
        taken = {agent.name.lower() for agent in self.all()}
        return next(name for count in range(1, len(taken) + 2) if (name := f"{stem}-{count}").lower() not in taken)

    def update(self, name: str, **columns: object) -> None:
        assignments = ", ".join(f"{column} = ?" for column in columns)
        with self._db.transaction("agents"):
            self._db.execute(f"UPDATE agents SET {assignments} WHERE name = ?", *columns.values(), name)

    def own_folder(self, name: str) -> Path:
        """Where the run keeps an agent's workspace, unless the user lends a folder."""
        return self._folder / "workspaces" / name

    def set_workspace(self, name: str, task: Task, path: Path) -> None:
        stored = path.relative_to(self._folder) if path == self.own_folder(name) else path
        self._db.execute(
            "INSERT OR REPLACE INTO workspaces VALUES (?, ?, ?, ?)", name, task.name, str(stored), task.seed
        )

    def workspace(self, agent: Agent) -> Workspace:
        (row,) = self._db.rows("SELECT * FROM workspaces WHERE agent = ? AND task = ?", agent.name, agent.task)
        return Workspace(self._folder / row["path"], Path(row["path"]).is_absolute(), row["parent"])

    def set_parent(self, agent: Agent, attempt: int) -> None:
        self._db.execute(
            "UPDATE workspaces SET parent = ? WHERE agent = ? AND task = ?", attempt, agent.name, agent.task
        )


def _agent(row: Row) -> Agent:
    row.update(spawned=bool(row["spawned"]))
    return Agent(**row)
