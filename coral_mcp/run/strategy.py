"""`Strategy` decides what happens around attempts. This module also has the default one, and the registry.

To add a strategy, subclass `Strategy` in a package of its own, and pick it in `strategy_of`. Nothing else may import
that package.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from coral_mcp.analysis.results import Results
from coral_mcp.errors import CoralError
from coral_mcp.store.agents import Agent
from coral_mcp.store.attempts import Attempt
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import StoredTask
from coral_mcp.task.task import Task

# These load pydantic, which would add a third of a second to commands such as `status`.
if TYPE_CHECKING:
    from coral_mcp.agents.context import Assignments
    from coral_mcp.agents.population import AgentSpec
    from coral_mcp.agents.presence import Presence
    from coral_mcp.run.tools import Arguments, Tool
    from coral_mcp.run.workspaces import Workspaces
    from coral_mcp.task.streams.load import Stream

Operation = Literal["regrade", "final", "own_workspace"]


class Strategy:
    """Each method's default is what an independent run does. Methods block, unless they are async.

    A strategy keeps its state in the store, so an instance is cheap and any number may exist for one run.
    """

    self_directed: ClassVar[bool] = True
    """Whether agents search by themselves. If not, they work only on assignments, and get no heartbeats."""
    tools: ClassVar[Sequence[type["Tool"]]] = ()
    """More MCP tools."""
    submit_arguments: ClassVar[type["Arguments"] | None] = None
    """More arguments for `submit_attempt`, which `on_submitted` receives."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.results = Results(store)
        """What the operator is shown."""

    # The operator's side.

    def check_population(self, agents: Sequence["AgentSpec"]) -> None:
        """Raise `CoralError` if the run cannot start with these agents and its stored settings."""

    def check_allowed(self, operation: Operation) -> None:
        """Raise `CoralError` if the operation makes no sense in this kind of run."""

    def upcoming_tasks(self) -> list[StoredTask]:
        """The tasks whose graders are tried on their seeds before any agent starts."""
        return [self.store.tasks.first()]

    def source_file(self) -> Path:
        """The file that the run was started from."""
        return self.store.tasks.first().source

    def hidden_paths(self) -> list[Path]:
        """The user's files that no sandbox may see."""
        return self.store.tasks.hidden()

    # An agent's side.

    def brief(self, agent: Agent, usual: Callable[[], str]) -> str:
        return usual()

    def check_submission(self, agent: Agent) -> None:
        """Raise `Refused` if the agent may not submit now."""

    def on_submitted(self, attempt: Attempt, arguments: Mapping[str, Any]) -> None:
        """Called in the transaction that adds an attempt, unless it is a trial. Raise `Refused` to undo that."""

    def on_client_returned(self, name: str) -> None:
        """An outside client that had left has made a request."""

    # In the run's server.

    def assignments(self, workspaces: "Workspaces") -> "Assignments":
        from coral_mcp.agents.context import Assignments

        return Assignments()

    async def run(self, workspaces: "Workspaces", presence: "Presence") -> None:
        """Runs beside the agents, and is cancelled with them."""

    def finish(self, workspaces: "Workspaces", presence: "Presence") -> None:
        """Called once the agents have stopped and the last attempts are graded."""


class IndependentStrategy(Strategy):
    """Every agent chooses its own work on one task."""


# The registry. `coevolution` is built on this package, so it is imported only when it is needed.


def strategy_of(store: Store) -> Strategy:
    if store.settings.coevolution is None:
        return IndependentStrategy(store)
    from coral_mcp.coevolution.strategy import CoevolvingStrategy, StreamStrategy

    return StreamStrategy(store) if store.settings.stream else CoevolvingStrategy(store)


def check_settings(changes: Mapping[str, Any] | None, source: "Task | Stream") -> None:
    """Raise `CoralError` for co-evolution settings that are invalid or that the source needs, before a run is made."""
    if changes is not None:
        _with_changes(None, changes)
    elif not isinstance(source, Task):
        raise CoralError(f"{source.name} is a stream of problems, which teams work through. Add --coevolve.")


def configure(store: Store, changes: Mapping[str, Any] | None) -> None:
    """Store the operator's co-evolution settings. Even an empty mapping switches it on, for good. None does nothing."""
    if changes is not None:
        store.settings.coevolution = _with_changes(store.settings.coevolution, changes)


def add_stream(store: Store, stream: "Stream") -> None:
    """Make a new run a run of this stream."""
    from coral_mcp.coevolution.stream import add_stream

    add_stream(store, stream)


def _with_changes(stored: Mapping[str, Any] | None, changes: Mapping[str, Any]) -> dict[str, Any]:
    from coral_mcp.coevolution.settings import with_changes

    return with_changes(stored or {}, changes).model_dump()
