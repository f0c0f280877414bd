"""Keeps every spawned agent at work."""

from coral_mcp.agents.preparation import Prepared, prepare
from coral_mcp.agents.site import Site

__all__ = ["Prepared", "Site", "prepare", "supervise"]


async def supervise(site: Site, prepared: Prepared) -> None:
    raise NotImplementedError
