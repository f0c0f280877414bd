"""Notes and skills. A note only grows or is superseded, and every version of a skill is kept, so nothing is lost."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass

from coral_mcp import text
from coral_mcp.errors import Refused
from coral_mcp.store.attempts import parse_number
from coral_mcp.store.authors import OWN_OR_INHERITED
from coral_mcp.store.database import Database
from coral_mcp.store.search import Search

_CONTRIBUTORS = """SELECT json_group_array(DISTINCT entry.agent) FROM note_entries entry
    WHERE entry.note = notes.number AND entry.agent != notes.agent"""


@dataclass(frozen=True)
class Note:
    number: int
    title: str
    agent: str
    superseded_by: int | None
    created: float
    updated: float
    contributors: tuple[str, ...]
    """The other agents that added to it."""

    @property
    def id(self) -> str:
        return f"n{self.number}"

    @property
    def credit(self) -> str:
        return self.agent + (f", with additions by {', '.join(self.contributors)}" if self.contributors else "")


@dataclass(frozen=True)
class Entry:
    """A note's first text, or an addition to it."""

    agent: str
    title: str
    body: str
    created: float


class Notes:
    """`of` limits a query to one agent's notes and the inherited ones."""

    def __init__(self, db: Database, search: Search) -> None:
        self._db = db
        self._search = search

    def create(self, agent: str, title: str, body: str) -> Note:
        now = time.time()
        with self._db.transaction("knowledge"):
            number = self._db.insert("notes", {"title": title, "agent": agent, "created": now, "updated": now})
            return self.add_to(self.get(number), agent, title, body)

    def add_to(self, note: Note, agent: str, title: str, body: str) -> Note:
        now = time.time()
        with self._db.transaction("knowledge"):
            entry = {"note": note.number, "agent": agent, "title": title, "body": body, "created": now}
            self._db.insert("note_entries", entry)
            self._db.execute("UPDATE notes SET title = ?, updated = ? WHERE number = ?", title, now, note.number)
            note = self.get(note.number)
            names = (note.id, note.agent, *note.contributors)
            self._search.index_knowledge(note.number, note.id, note.agent, title, self.body(note), names)
            return note

    def supersede(self, old: Sequence[Note], by: Note) -> None:
        with self._db.transaction("knowledge"):
            for note in old:
                self._db.execute("UPDATE notes SET superseded_by = ? WHERE number = ?", by.number, note.number)

    def get(self, number: int) -> Note:
        return self._select("number = ?", number)[0]

    def find(self, reference: str, of: str | None = None) -> Note | None:
        """By id, or else by exact title."""
        found = self._select(f"number = ? AND {OWN_OR_INHERITED}", parse_number(reference, "n"), of)
        found = found or self._select(
            f"title = ? AND {OWN_OR_INHERITED} ORDER BY number DESC LIMIT 1", reference.strip(), of
        )
        return next(iter(found), None)

    def named(self, reference: str) -> Note:
        if note := self.find(reference):
            return note
        last = self._db.value("SELECT max(number) FROM notes")
        advice = f"Ids run from n1 to n{last}." if last else "Nobody has written one yet."
        raise Refused(f"There is no note '{text.one_line(reference, 60)}'. {advice}")

    def current(self, note: Note) -> Note:
        """The note that has taken this one's place, if any."""
        while note.superseded_by is not None:
            note = self.get(note.superseded_by)
        return note

    def repeat_of(self, agent: str, title: str, body: str, target: Note | None) -> Note | None:
        """The current note in which this agent has already written this. With a target, only that note counts."""
        sql = (
            "SELECT note FROM note_entries AS entry JOIN notes ON number = note WHERE entry.agent = ?"
            " AND entry.title = ? AND entry.body = ? AND superseded_by IS NULL AND note = coalesce(?, note)"
            " ORDER BY entry.id DESC LIMIT 1"
        )
        number = self._db.value(sql, agent, title, body, target.number if target else None)
        return None if number is None else self.get(number)

    def listed(
        self, limit: int = -1, offset: int = 0, *, superseded: bool = False, of: str | None = None
    ) -> list[Note]:
        """The most recently changed first."""
        where = "1" if superseded else "superseded_by IS NULL"
        return self._select(
            f"{where} AND {OWN_OR_INHERITED} ORDER BY updated DESC, number DESC LIMIT ? OFFSET ?", of, limit, offset
        )

    def written_by(self, agent: str, limit: int) -> list[Note]:
        return self._select(
            "agent = ? AND superseded_by IS NULL ORDER BY updated DESC, number DESC LIMIT ?", agent, limit
        )

    def count(self, of: str | None = None) -> int:
        sql = "SELECT count(*) FROM notes WHERE superseded_by IS NULL"
        return int(self._db.value(sql) if of is None else self._db.value(f"{sql} AND {OWN_OR_INHERITED}", of))

    def entries(self, note: Note) -> list[Entry]:
        sql = "SELECT agent, title, body, created FROM note_entries WHERE note = ? ORDER BY id"
        return [Entry(**row) for row in self._db.rows(sql, note.number)]

    def body(self, note: Note) -> str:
        first, *added = self.entries(note)
        return "\n\n".join([first.body, *(f"**Added by {entry.agent}:**\n\n{entry.body}" for entry in added)])

    def public(self, note: Note) -> dict[str, object]:
        """The JSON form."""
        by = f"n{note.superseded_by}" if note.superseded_by else None
        about = {"id": note.id, "title": note.title, "agent": note.agent, "superseded_by": by}
        times = {"created": note.created, "updated": note.updated}
        return {**about, "contributors": list(note.contributors), **times, "body": self.body(note)}

    def markdown(self, note: Note) -> str:
        superseded = f" Superseded by n{note.superseded_by}." if note.superseded_by else ""
        return f"# {note.title}\n\nNote {note.id}, by {note.agent}.{superseded}\n\n{self.body(note)}\n"

    def _select(self, where: str, *values: object) -> list[Note]:
        rows = self._db.rows(f"SELECT *, ({_CONTRIBUTORS}) AS added_by FROM notes WHERE {where}", *values)
        return [Note(contributors=tuple(json.loads(row.pop("added_by"))), **row) for row in rows]
