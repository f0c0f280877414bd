"""What the supervisor needs of the run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from coral_mcp.agents.duty import Duty, NoDuty
from coral_mcp.agents.inbox import AgentInbox
from coral_mcp.agents.preparation import Kit
from coral_mcp.heartbeat.presence import Presence
from coral_mcp.sandbox.protocol import Backend
from coral_mcp.store.agents import Agent
from coral_mcp.store.store import Store
from coral_mcp.workspace.protocol import Workspace


@dataclass(frozen=True)
class Site:
    store: Store
    backend: Backend
    presence: Presence
    inbox: Callable[[str], AgentInbox]
    workspace_of: Callable[[Agent], Workspace]
    """It blocks."""
    mcp_address: tuple[str, int]
    brief: Callable[[Agent], str]
    """What `read_task` returns. It blocks."""
    recap: Callable[[Agent], str] = lambda agent: ""
    """An agent's own work so far, for a new conversation. It blocks."""
    cost_caveats: Callable[[Mapping[str, Kit]], list[str]] = lambda kits: []
    """Records what the operator should know of these brands' cost figures, and returns it. It blocks."""
    duty: Duty = field(default_factory=NoDuty)
