"""A record of what the server acknowledged to the clients, none of which may be lost."""

import copy
from dataclasses import dataclass, field
from typing import Self


@dataclass(frozen=True)
class Receipt:
    agent: str
    name: str
    """An attempt's or a note's title, or a skill's name. No two are alike."""
    content: str
    number: int
    """Of the attempt, the note, or the skill's version."""


@dataclass
class Ledger:
    attempts: list[Receipt] = field(default_factory=list)
    notes: list[Receipt] = field(default_factory=list)
    skills: list[Receipt] = field(default_factory=list)
    grades: list[tuple[int, float | None]] = field(default_factory=list)
    last_calls: dict[str, float] = field(default_factory=dict)
    """When each agent's latest acknowledged call began. It is copied first, so `reflections` has all before that."""
    reflections: list[str] = field(default_factory=list)
    """An agent's name for each `reflect` heartbeat that reached it."""
    may_repeat: list[str] = field(default_factory=list)
    """The same, for those in the last reply before a failed call: the server cannot know that they arrived."""
    candidate_kills: list[tuple[float, float]] = field(default_factory=list)
    """The instants before and after each. It looks like running out of memory, so it may crash one attempt."""

    def so_far(self) -> Self:
        """A copy that the clients do not add to."""
        return type(self)(**{name: copy.copy(entries) for name, entries in vars(self).items()})
