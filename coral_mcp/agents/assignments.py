"""Work that the run hands to an agent, beside or instead of its own search."""

from typing import Protocol

from coral_mcp.store.agents import Agent


class Assignments(Protocol):
    """Each method blocks."""

    on_call: bool
    """Agents have no work of their own, so one gets a turn only when it has an errand."""

    def errand(self, agent: Agent) -> str:
        """What it is asked to do now, or nothing. The topic `steps:NAME` announces a new one."""

    def make_ready(self, name: str) -> None:
        """Its last sandbox is gone, and its next is about to start."""

    def done(self, name: str) -> int:
        """Grows with each errand that it completes."""

    def delayed(self, name: str, seconds: float) -> None:
        """It cannot work for this long, through no fault of its own."""


class NoAssignments:
    on_call = False

    def errand(self, agent: Agent) -> str:
        return ""

    def make_ready(self, name: str) -> None:
        pass

    def done(self, name: str) -> int:
        return 0

    def delayed(self, name: str, seconds: float) -> None:
        pass
