"""Messages, stopping and unpausing. Each writes to the database, so it works from any process."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from coral_mcp.analysis.status import run_state
from coral_mcp.errors import CoralError
from coral_mcp.run.address import notify_server
from coral_mcp.store.notices import OPERATOR
from coral_mcp.store.store import Store

if TYPE_CHECKING:
    from coral_mcp.run.config import RunConfig


def say(store: Store, to: str, body: str) -> str:
    """Returns who will get it and when, in words."""
    from coral_mcp.run.inbox import send_message  # Slow to import, and every command imports this module.

    if to.strip().lower() == OPERATOR or not store.agents.all():
        raise CoralError("There is no such agent. 'coral-mcp agents' lists them.")
    with store.transaction():
        if not (names := send_message(store, OPERATOR, to, body)):
            raise CoralError("Every agent was removed, so nothing was sent. 'coral-mcp agents add' adds one.")
    notify_server(store)
    sent = f"Sent to {', '.join(names)}."
    if run_state(store)[0] == "stopped":
        return f"{sent} It is delivered once the run is resumed."
    agents = (store.agents.get(name) for name in names)
    idle = [each for each in agents if each.spawned and each.state in ("paused", "parked", "finished")]
    return " ".join([sent, *(f"{each.name} is {each.state}, and gets it once it is resumed." for each in idle)])


def request_stop(store: Store) -> bool:
    """Returns False if no server was running."""
    if not store.folder.has_server():
        return False
    store.settings.stop_requested = time.time()
    notify_server(store)
    return True


def stop(store: Store) -> bool:
    """End the server and wait until it has gone. Returns False if none was running."""
    if running := request_stop(store):
        store.folder.wait_until_free()
    return running


def unpause(store: Store, config: "RunConfig | None" = None) -> bool:
    """Returns False if the run is not paused on a live server."""
    with store.transaction():
        if store.settings.state != "paused" or not store.folder.has_server():
            return False
        if config and config.model_dump(exclude_defaults=True).keys() - config.budget_changes().keys():
            raise CoralError("A paused run can change only its limits. For the rest, use 'coral-mcp stop' first.")
        store.settings.budget = replace(store.settings.budget, **(config.budget_changes() if config else {}))
        store.settings.grader_errors = 0
        store.settings.running_since = time.time()
        store.settings.set_state("running")
        store.events.add("run", "Resumed by the operator.")
    notify_server(store)
    return True
