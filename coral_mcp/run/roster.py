"""Changes who works on a run, live or stopped, from any process. The supervisor follows the rows."""

from collections.abc import Callable, Sequence

from coral_mcp.errors import CoralError
from coral_mcp.run.doorbell import ring
from coral_mcp.store.agents import Agent
from coral_mcp.store.store import Store


def pause(store: Store, names: Sequence[str]) -> list[Agent]:
    """A spawned agent's sandbox ends, and an outside client's submissions are refused."""
    return _order(store, names, "paused", _to_pause)


def resume(store: Store, names: Sequence[str]) -> list[Agent]:
    """Also for a spawned agent that is parked, waiting, finished or removed."""
    return _order(store, names, "resumed", _to_resume)


def remove(store: Store, names: Sequence[str]) -> list[Agent]:
    """Its token stops working. Its attempts, notes and workspace stay."""
    return _order(store, names, "removed", lambda agent: "removed")


def _to_pause(agent: Agent) -> str:
    if agent.state == "removed":
        raise CoralError(f"{agent.name} was removed, so there is nothing to pause.")
    return "paused"


def _to_resume(agent: Agent) -> str:
    if agent.spawned:
        return agent.state if agent.state == "working" else "starting"
    if agent.state == "removed":
        raise CoralError(f"{agent.name}'s token is revoked. 'coral-mcp invite --name {agent.name}' gives it a new one.")
    return "outside"


def _order(store: Store, names: Sequence[str], done: str, state_for: Callable[[Agent], str]) -> list[Agent]:
    """All or nothing."""
    with store.transaction():
        for name in names:
            agent = store.agents.get(name)
            if (state := state_for(agent)) != agent.state:
                store.supervision.order(agent.name, state)
                store.events.add("agent", f"was {done}", agent.name)
    ring(store)
    return [store.agents.get(name) for name in names]
