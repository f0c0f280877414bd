"""Admits agents to a run."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from coral_mcp.agents.population import Member
from coral_mcp.errors import CoralError
from coral_mcp.run.doorbell import ring
from coral_mcp.run.workspaces import Workspaces
from coral_mcp.store.agents import Agent
from coral_mcp.store.store import Store

OUTSIDE = "outside"
"""The brand of a client that did not say what it is."""


def admit(store: Store, name: str | None, brand: str | None = None, workspace: Path | None = None) -> Agent:
    """Admit an outside client. A known name gets the same identity, and so does a known folder with no name."""
    task = store.tasks.first()
    with store.transaction():
        known = store.agents.find(name) if name else _working_in(store, workspace)
        if known and known.spawned:
            raise CoralError(f"{known.name} is an agent that the run starts itself. Choose another name.")
        name = name or store.agents.unused_name(brand or "client")
        agent = known or store.agents.add(name, task, brand=brand or OUTSIDE)
        if known and brand:
            store.agents.update(agent.name, brand=brand)
        if not known or (workspace and workspace.resolve() != store.agents.workspace(agent).path):
            Workspaces(store).create(agent, task, workspace)
        if not known:
            store.events.add("agent", "was admitted", agent.name)
    return store.agents.get(agent.name)


def invite(store: Store, name: str, brand: str | None, workspace: Path | None) -> Agent:
    """Admit a client that will connect over HTTP, and so depends on the run's address."""
    if not store.settings.get("url"):
        raise CoralError("The run has no address yet. Wait for its server to start, or use 'coral-mcp resume'.")
    agent = admit(store, name, brand, workspace)
    store.settings.set(invited=True)
    ring(store)
    return agent


def spawned_members(store: Store) -> list[Member]:
    return [Member(agent.brand, agent.model) for agent in store.agents.all() if _enlisted(agent)]


def enlist(store: Store, members: Sequence[Member]) -> None:
    """Make the spawned agents match `members`. Those that go keep their work, and come back first."""
    task, wanted = store.tasks.first(), Counter(members)
    with store.transaction():
        for agent in sorted(
            (each for each in store.agents.all() if each.spawned), key=lambda each: not _enlisted(each)
        ):
            member = Member(agent.brand, agent.model)
            store.agents.update(agent.name, state="starting" if wanted[member] > 0 else "removed", reason="")
            wanted[member] -= 1
        for member in wanted.elements():
            name = store.agents.unused_name(member.brand)
            agent = store.agents.add(name, task, brand=member.brand, model=member.model, spawned=True)
            Workspaces(store).create(agent, task)


def _enlisted(agent: Agent) -> bool:
    return agent.spawned and agent.state != "removed"


def _working_in(store: Store, workspace: Path | None) -> Agent | None:
    path = workspace.resolve() if workspace else None
    return next((each for each in store.agents.all() if store.agents.workspace(each).path == path), None)
