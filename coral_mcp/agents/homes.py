"""Where things are in a spawned agent's home. The agent can plant links there, so never follow a plain path into it."""

from pathlib import Path

from coral_mcp.agents.brands import load_brand
from coral_mcp.store.agents import Agent
from coral_mcp.store.store import Store


def skills_folder(store: Store, agent: Agent) -> tuple[Path, str] | None:
    """The agent's home, and the folder below it where its CLI finds skills."""
    folder = load_brand(agent.brand, store.folder).skills if agent.spawned else None
    return (store.folder.home(agent.name), folder) if folder else None
