"""What every part of co-evolution works with."""

from dataclasses import dataclass
from typing import Protocol

from coral_mcp.coevolution.settings import Evolution
from coral_mcp.heartbeat.presence import Presence
from coral_mcp.store.agents import Agent
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.problems import Problem
from coral_mcp.store.settings import StopReason
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import StoredTask


class Host(Protocol):
    """What only the run can do. Each method blocks, and is called in a transaction."""

    def task_for(self, problem: Problem) -> StoredTask: ...

    def seat(self, agent: Agent, task: StoredTask) -> None:
        """Put the agent on a task, with a workspace that holds only the seed. Raises `Refused`."""

    def submit(self, agent: str, title: str, parent: int, tree: str) -> Attempt | None:
        """None if the run takes no attempts now."""

    def spawn(self, like: Agent, persona: str, start_from: Attempt | None) -> Agent: ...

    def takes_prompts(self, agent: Agent) -> bool: ...

    def finish(self, reason: StopReason) -> None: ...


@dataclass(frozen=True)
class Context:
    store: Store
    rules: Evolution
    host: Host
    on_stream: bool
    presence: Presence
