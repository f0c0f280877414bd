"""Messages between agents and the operator."""

from coral_mcp import text
from coral_mcp.errors import Refused
from coral_mcp.store.store import Store

MAX_MESSAGE = 2000
MAX_UNREAD = 20
"""From one agent to another."""
OPERATOR = "operator"


def send_message(store: Store, sender: str, to: str, body: str) -> list[str]:
    """Returns who will get it."""
    to, body = to.strip(), body.strip()
    if not 0 < len(body) <= MAX_MESSAGE:
        raise Refused(f"A message is 1 to {MAX_MESSAGE:,} characters. Put anything longer in a note, and send its id.")
    if OPERATOR not in (sender, to.lower()) and not store.settings.sharing.messages:
        raise Refused("Messages between agents are switched off in this run. You can write only to operator.")
    if sender != OPERATOR:
        store.rate_limits.count_write(sender, store.agents.get(sender).task)
    with store.transaction():
        if to.lower() in (OPERATOR, "all"):
            to = to.lower()
            names = [
                each.name
                for each in store.agents.all()
                if each.name != sender and each.state != "removed" and to == "all"
            ]
        else:
            agent = store.agents.get(to)
            if agent.state == "removed":
                raise Refused(f"{agent.name} was removed from the run, so it cannot get a message. Nothing was sent.")
            names = [to := agent.name]
        reachable = [name for name in names if sender == OPERATOR or _unread(store, name, sender) < MAX_UNREAD]
        if names and not reachable:
            raise Refused(f"{MAX_UNREAD} of your messages to {to} are still unread, which is the limit. Write a note.")
        store.notices.add_message(sender, to, body)
        for name in reachable:
            store.notices.add(name, "message", sender, body)
        store.events.add("message", f"to {to}: {text.one_line(body, 300)}", sender)
    return [OPERATOR] if to == OPERATOR else reachable


def _unread(store: Store, agent: str, sender: str) -> int:
    return sum(notice.kind == "message" and notice.name == sender for notice in store.notices.waiting(agent))
