"""What every part of co-evolution works with."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

import jinja2

from coral_mcp import text
from coral_mcp.agents.presence import Presence
from coral_mcp.coevolution.settings import CoevolutionSettings
from coral_mcp.coevolution.tables import Problem
from coral_mcp.store.agents import Agent
from coral_mcp.store.attempts import Attempt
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
    rules: CoevolutionSettings
    host: Host
    on_stream: bool
    presence: Presence


# The prompts of co-evolution. A value is inserted once and never read as a template.


def render(prompt: str, /, **values: object) -> str:
    return _environment().get_template(f"{prompt}.md").render(values).strip()


def notify(context: Context, agent: str, name: str, words: str) -> None:
    if context.host.takes_prompts(context.store.agents.get(agent)):
        context.store.notices.add(agent, "heartbeat", name, words)


def _quoted(words: str) -> str:
    """So that a peer's words cannot pass for the server's."""
    return "\n".join(f"> {line}" for line in words.strip().splitlines() or ["(nothing)"])


@cache
def _environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("prompts"))
    environment = jinja2.Environment(
        loader=loader, trim_blocks=True, lstrip_blocks=True, auto_reload=False, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(quoted=_quoted, score=text.score)
    return environment
