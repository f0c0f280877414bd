"""Keeps every spawned agent at work."""

import anyio
from anyio import to_thread

from coral_mcp.agents.minder import Minder
from coral_mcp.agents.preparation import Prepared, prepare
from coral_mcp.agents.site import Site

__all__ = ["Prepared", "Site", "prepare", "supervise"]


async def supervise(site: Site, prepared: Prepared) -> None:
    """Returns when every agent is parked or finished. Cancelling it ends their sandboxes."""
    agents = await to_thread.run_sync(site.store.agents.all)
    async with anyio.create_task_group() as group:
        for agent in agents:
            if agent.spawned and agent.state != "removed":
                group.start_soon(Minder(site, prepared, agent).mind)
