"""Decides when a heartbeat has waited long enough to be worth an interrupt."""

import math
import time

import anyio
from anyio import to_thread

from coral_mcp.agents.site import Site


async def until_overdue(site: Site, name: str, since: float, grace: float) -> None:
    """Return at an instant when a heartbeat has waited `grace` seconds in which the agent made no call."""
    with site.store.changes.watch(f"notices:{name}", f"calls:{name}") as watch:
        while True:
            last_call = site.presence.last_call(name)
            notices = await to_thread.run_sync(site.store.notices.waiting, name)
            due = [notice.created for notice in notices if notice.kind == "heartbeat"]
            wait = math.inf
            # A call that came while the notices were read may have taken them. It also wakes the watch.
            if due and not site.presence.in_call(name) and site.presence.last_call(name) == last_call:
                wait = max(min(due), since, last_call or 0) + grace - time.time()
            if wait <= 0:
                return
            with anyio.move_on_after(wait):
                await watch.changed()
