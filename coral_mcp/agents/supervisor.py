"""Keeps a minder on every spawned agent that the database says should work."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import anyio

from coral_mcp.agents.context import RunContext
from coral_mcp.agents.images import AgentImage
from coral_mcp.agents.runner import AgentRunner, ImageCache
from coral_mcp.agents.status import INACTIVE, AgentStatus
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.store.store import Store


@dataclass(frozen=True)
class _Post:
    orders: int
    scope: anyio.CancelScope


async def supervise(site: RunContext, ready: Mapping[str, AgentImage]) -> None:
    """Never returns. Cancelling it ends the agents' sandboxes."""
    kits = ImageCache(site, ready)
    posts: dict[str, _Post] = {}
    homes: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    async def mind(roll: AgentStatus, scope: anyio.CancelScope) -> None:
        with scope:
            async with homes[roll.name]:  # Its last sandbox must be gone first.
                await AgentRunner(site, kits, roll).mind()

    async with task_group() as tasks:
        with site.store.changes.watch("orders") as watch:
            while True:
                for roll, on_duty in await in_thread(_rolls, site.store):
                    if post := posts.get(roll.name):
                        if post.orders == roll.orders:
                            continue
                        post.scope.cancel()
                    post = posts[roll.name] = _Post(roll.orders, anyio.CancelScope())
                    if on_duty:
                        tasks.start_soon(mind, roll, post.scope)
                await watch.changed()


def _rolls(store: Store) -> list[tuple[AgentStatus, bool]]:
    with store.transaction():  # A state and its count of orders must belong together.
        return [
            (AgentStatus(store, agent, store.supervision.of(agent.name).orders), agent.state not in INACTIVE)
            for agent in store.agents.all()
            if agent.spawned
        ]
