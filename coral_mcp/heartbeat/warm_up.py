"""The time that an agent spends on research before it may submit. It is kept on the run's clock."""

from coral_mcp import text
from coral_mcp.errors import Refused
from coral_mcp.heartbeat import wording
from coral_mcp.store.agents import Agent
from coral_mcp.store.store import Store

NAME = "warm_up"


def begin(store: Store, agent: Agent) -> None:
    """Call this whenever an agent gets a prompt. Only its first one starts a warm-up."""
    with store.transaction():
        if not store.supervision.of(agent.name).prompted:
            length = store.tasks.get(agent.task).spec.warm_up
            ends = store.settings.elapsed() + length if length else None
            store.supervision.update(agent.name, prompted=True, warm_up_ends=ends)


def seconds_left(store: Store, name: str) -> float | None:
    """None if the agent is not warming up."""
    ends = store.supervision.of(name).warm_up_ends
    return None if ends is None else max(ends - store.settings.elapsed(), 0)


def check_over(store: Store, name: str) -> None:
    if left := seconds_left(store, name):
        early = "write what you found in a note and " if store.settings.sharing.knowledge else ""
        raise Refused(
            f"You are warming up, and can submit in {text.duration(left)}. Until then, research and experiment "
            f"locally. If your research is complete, {early}end your turn, which ends the warm-up."
        )


def end(store: Store, name: str) -> None:
    with store.transaction():
        if seconds_left(store, name) is not None:
            store.supervision.update(name, warm_up_ends=None)
            store.notices.add(name, "heartbeat", NAME, wording.prompt(NAME, store.settings.sharing))
            store.events.add("agent", "finished its warm-up", name)


def end_if_researched(store: Store, name: str) -> bool:
    """For an agent that has ended its turn. Holding it back longer would only pay for idle turns."""
    researched = store.supervision.latest_writing(name) or not store.settings.sharing.knowledge
    if not researched or seconds_left(store, name) is None:
        return False
    end(store, name)
    return True
