"""The tools that cause notices: messages and heartbeats."""

from typing import Annotated

from pydantic import Field

from coral_mcp import text
from coral_mcp.heartbeat import own
from coral_mcp.run.messages import send_message
from coral_mcp.server.tools.tool import Arguments, Caller, Tool, in_a_thread


class SendMessage(Arguments):
    """Send a short message, to divide work or warn of a problem. It arrives with the recipient's next tool result;
    do not wait for an answer. Findings belong in notes."""

    to: str
    """A peer's name, all, or operator (the person who started the run)."""
    body: str
    """Up to 2,000 characters."""


class SetHeartbeat(Arguments):
    """Add a recurring reminder for yourself, or retime one that you get (such as reflect, pivot or check_in), as
    far as the task allows. Returns all your heartbeats."""

    name: str
    every: Annotated[int, Field(ge=0, lt=10**9)] | None = None
    """A number of your attempts; for check_in, seconds. 0 removes your own, or restores the task's."""
    prompt: str = ""
    """What to tell yourself. A new heartbeat needs it."""


def _send(caller: Caller, given: SendMessage) -> str:
    names = send_message(caller.store, caller.agent.name, given.to, given.body)
    return f"Sent to {text.one_line(', '.join(names), 500)}." if names else "You have no peers yet, so nobody got it."


def _set(caller: Caller, given: SetHeartbeat) -> str:
    rules = own.set_heartbeat(caller.store, caller.agent, given.name.strip().lower(), given.every, given.prompt.strip())
    return "\n".join(["Your heartbeats:", *(f"{rule.name}: {own.describe(rule)}" for rule in rules)])


SEND_MESSAGE = Tool("send_message", SendMessage, in_a_thread(_send))
SET_HEARTBEAT = Tool("set_heartbeat", SetHeartbeat, in_a_thread(_set))
