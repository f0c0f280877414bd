"""Skills, with every version kept."""

import time
from dataclasses import dataclass
from itertools import groupby

from coral_mcp import text
from coral_mcp.errors import Refused
from coral_mcp.store.authors import OWN_OR_INHERITED
from coral_mcp.store.database import Database
from coral_mcp.store.search import Search

MANIFEST = "SKILL.md"


@dataclass(frozen=True)
class Skill:
    id: int
    name: str
    version: int
    agent: str
    description: str
    instructions: str
    tree: str
    created: float


class Skills:
    """`of` limits a query to one agent's skills and the inherited ones."""

    def __init__(self, db: Database, search: Search) -> None:
        self._db = db
        self._search = search

    def publish(self, agent: str, name: str, description: str, instructions: str, tree: str, of: str | None) -> Skill:
        with self._db.transaction("knowledge"):
            row = {"name": name, "version": len(self.versions(name)) + 1, "agent": agent, "description": description}
            self._db.insert("skills", row | {"instructions": instructions, "tree": tree, "created": time.time()})
            # An isolated agent's version must not take an inherited one's place in its peers' searches.
            versions = [each for each in self.versions(name, of) if of in (None, each.agent)]
            body = f"{description}\n\n{instructions}"
            authors = dict.fromkeys(each.agent for each in versions)
            self._search.index_knowledge(-versions[0].id, f"skill:{name}", agent, name, body, authors)
            return versions[-1]

    def versions(self, name: str, of: str | None = None) -> list[Skill]:
        sql = f"SELECT * FROM skills WHERE name = ? AND {OWN_OR_INHERITED} ORDER BY version"
        return [Skill(**row) for row in self._db.rows(sql, name, of)]

    def credit(self, name: str, of: str | None = None) -> str:
        """Who wrote which version: `ann`, or `ann (v1-2, v4), bob (v3)`."""
        sql = f"SELECT agent, version FROM skills WHERE name = ? AND {OWN_OR_INHERITED} ORDER BY version"
        spans: dict[str, list[str]] = {}
        for agent, rows in groupby(self._db.tuples(sql, name, of), key=lambda row: row[0]):
            first, *later = (version for _, version in rows)
            spans.setdefault(agent, []).append(f"v{first}-{later[-1]}" if later else f"v{first}")
        return ", ".join(f"{agent} ({', '.join(own)})" if len(spans) > 1 else agent for agent, own in spans.items())

    def named(self, name: str, of: str | None = None) -> Skill:
        if versions := self.versions(name.strip().lower().removeprefix("skill:"), of):
            return versions[-1]
        advice = text.did_you_mean(name, (skill.name for skill in self.latest(of)))
        raise Refused(f"There is no skill '{text.one_line(name, 70)}'. {advice}")

    def count(self, of: str | None = None) -> int:
        return int(self._db.value(f"SELECT count(DISTINCT name) FROM skills WHERE {OWN_OR_INHERITED}", of))

    def latest(self, of: str | None = None) -> list[Skill]:
        newest = f"SELECT max(id) FROM skills WHERE {OWN_OR_INHERITED} GROUP BY name"
        return [Skill(**row) for row in self._db.rows(f"SELECT * FROM skills WHERE id IN ({newest}) ORDER BY name", of)]
