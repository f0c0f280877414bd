"""What every part of co-evolution works with: the run's store, the pool's settings and tables, and the prompts."""

from functools import cache
from pathlib import Path

import jinja2

from coral_mcp import text
from coral_mcp.agents.brands import load_brand
from coral_mcp.agents.presence import Presence
from coral_mcp.coevolution.meeting_tables import InsightTable, MeetingTable, ProblemTable, StepTable
from coral_mcp.coevolution.member_tables import LessonTable, MemberTable, OutcomeTable, TagTable
from coral_mcp.coevolution.settings import CoevolutionSettings
from coral_mcp.run.inbox import Inbox
from coral_mcp.run.workspaces import Workspaces
from coral_mcp.store.agents import Agent
from coral_mcp.store.settings import StreamSource
from coral_mcp.store.store import Store


class Pool:
    """The co-evolving population of a run, live or stopped. Everything here blocks."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.settings = CoevolutionSettings.model_construct(**store.settings.coevolution or {})
        self.on_stream = store.settings.stream is not None
        self.members = MemberTable(store.db)
        self.outcomes = OutcomeTable(store.db)
        self.tags = TagTable(store.db)
        self.lessons = LessonTable(store.db)
        self.problems = ProblemTable(store.db)
        self.meetings = MeetingTable(store.db)
        self.steps = StepTable(store.db)
        self.insights = InsightTable(store.db)

    @property
    def stream(self) -> StreamSource:
        """Only if `on_stream`."""
        source = self.store.settings.stream
        assert source is not None
        return source


class LivePool(Pool):
    """A pool in the run's server, where it can also reach workspaces and see who is connected."""

    def __init__(self, store: Store, workspaces: Workspaces, presence: Presence) -> None:
        super().__init__(store)
        self.workspaces = workspaces
        self.presence = presence
        self._brand_takes_prompts = cache(lambda brand: load_brand(brand, store.folder).takes_prompts)

    def takes_prompts(self, agent: Agent) -> bool:
        return not agent.spawned or self._brand_takes_prompts(agent.brand)

    def notify(self, agent: str, notice: str, message: str) -> None:
        if self.takes_prompts(self.store.agents.get(agent)):
            Inbox(self.store, agent).post_heartbeat(notice, message)


def render(prompt: str, /, **values: object) -> str:
    """Fill in a file of `prompts/`. Values are inserted as text, and never evaluated as templates."""
    return _prompts().get_template(f"{prompt}.md").render(values).strip()


def _quoted(message: str) -> str:
    """Quote a peer's text, so that it cannot be mistaken for the server's."""
    return "\n".join(f"> {line}" for line in message.strip().splitlines() or ["(nothing)"])


@cache
def _prompts() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("prompts"))
    environment = jinja2.Environment(
        loader=loader, trim_blocks=True, lstrip_blocks=True, auto_reload=False, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(quoted=_quoted, score=text.score)
    return environment
