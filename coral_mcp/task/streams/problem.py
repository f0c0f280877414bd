"""A stream, once it is read."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from coral_mcp.task.task import TaskSource

Kind = Literal["answer", "cases", "task"]


@dataclass(frozen=True)
class StreamProblem:
    name: str
    niche: str
    kind: Kind
    definition: str
    """JSON from which `task_of` makes the task. It holds the hidden answer or cases."""
    source: TaskSource | None
    """Only for the kind `task`."""
    worst: float | None
    """The score that earns a reward of 0. None for the seed's."""
    best: float | None
    """The score that earns 1. None if any gain over `worst` does."""


@dataclass(frozen=True)
class Stream:
    name: str
    file: Path
    problems: tuple[StreamProblem, ...]

    @property
    def niches(self) -> dict[str, int]:
        """How many problems each has, in the order in which they first come."""
        return dict(Counter(each.niche for each in self.problems))
