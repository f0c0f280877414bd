"""Full-text search over notes, skills and attempts."""

import re
from dataclasses import dataclass

from coral_mcp.store.authors import OWN_OR_INHERITED
from coral_mcp.store.database import Database

MAX_WORDS = 32
_FILLER = "a an and are as at be by can did do does for from how i in is it of on or that the this to was what with"
STOP_WORDS = frozenset(_FILLER.split())


@dataclass(frozen=True)
class Hit:
    ref: str
    """`n3`, `a17`, or `skill:NAME`."""
    agent: str
    title: str
    excerpt: str


class Search:
    """A note's row id is its number, and a skill's is minus the id of its first version."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def index_knowledge(self, rowid: int, ref: str, agent: str, title: str, body: str) -> None:
        self._index("knowledge_search", rowid, ref, agent, title, body)

    def drop_knowledge(self, rowid: int) -> None:
        self._db.execute("DELETE FROM knowledge_search WHERE rowid = ?", rowid)

    def index_attempt(self, number: int, agent: str, title: str, feedback: str) -> None:
        self._index("attempt_search", number, f"a{number}", agent, title, feedback)

    def knowledge(self, query: str, limit: int, notes_of: str | None = None, skills_of: str | None = None) -> list[Hit]:
        if notes_of is None and skills_of is None:
            return self._find("knowledge_search", query, limit)
        whose = f"AND CASE WHEN rowid > 0 THEN {OWN_OR_INHERITED} ELSE {OWN_OR_INHERITED} END"
        return self._find("knowledge_search", query, limit, whose, notes_of, skills_of)

    def attempts(self, query: str, limit: int, of: str | None = None) -> list[Hit]:
        return self._find("attempt_search", query, limit, *(("AND agent = ?", of) if of else ()))

    def _index(self, table: str, *values: object) -> None:
        self._db.execute(
            f"INSERT OR REPLACE INTO {table} (rowid, ref, agent, title, body) VALUES (?, ?, ?, ?, ?)", *values
        )

    def _find(self, table: str, query: str, limit: int, whose: str = "", *names: str | None) -> list[Hit]:
        if not (expression := _any_word(query)):
            return []
        rows = self._db.rows(
            f"SELECT ref, agent, title, snippet({table}, 3, '', '', '…', 30) AS excerpt FROM {table}"
            f" WHERE {table} MATCH ? {whose} AND rank MATCH 'bm25(0, 0, 4, 1)' ORDER BY rank LIMIT ?",
            *(expression, *names, limit),
        )
        return [Hit(**row) for row in rows]


def _any_word(query: str) -> str:
    """Quote each word, so that nothing in a query is FTS5 syntax."""
    words = list(dict.fromkeys(re.findall(r"\w+", query.lower())))
    telling = [word for word in words if word not in STOP_WORDS] or words
    return " OR ".join(f'"{word}"' for word in telling[:MAX_WORDS])
