"""Reads another run's notes and skills. Opening it as a `Store` could migrate it, and this changes nothing."""

from contextlib import closing
from dataclasses import dataclass

from coral_mcp.errors import CoralError
from coral_mcp.store.database import Database
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.notes import Entry
from coral_mcp.store.skills import Skill

_ENTRIES = """SELECT note, e.agent, e.title, body, e.created FROM note_entries e JOIN notes ON number = note
    WHERE superseded_by IS NULL ORDER BY updated, note, id"""
_SKILLS = "SELECT id, name, version, agent, description, instructions, tree, created FROM skills ORDER BY id"


@dataclass(frozen=True)
class Knowledge:
    task: str
    notes: dict[int, list[Entry]]
    """The current ones, by number, the most recently changed last."""
    skills: list[Skill]
    """Every version, oldest first, so that each keeps its number and its author."""


def read_knowledge(folder: RunFolder) -> Knowledge:
    """Read another run's notes and skills without changing it. Opening it as a `Store` could migrate it."""
    notes: dict[int, list[Entry]] = {}
    with closing(Database(folder.database, read_only=True)) as db:
        task = db.value("SELECT name FROM tasks ORDER BY seed LIMIT 1") or ""
        for number, *entry in db.tuples(_ENTRIES):
            notes.setdefault(number, []).append(Entry(*entry))
        skills = [Skill(*row) for row in db.tuples(_SKILLS)]
    if skills and not folder.snapshots.is_dir():
        raise CoralError(f"{folder.snapshots} is missing, and holds the skills. Copy the whole run folder.")
    return Knowledge(task, notes, skills)
